"""Pins the `decisions_sha256` of a spread of scenarios, so that a refactoring moves no task.

After a change that is meant to alter decisions, record them again, from tests/:
`PYTHONPATH=..:. ../.venv/bin/python simulation/test_recorded_decisions.py`.
"""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from service.core.dag import Dag
from service.core.specs import Input, MachineSpec, TaskSpec
from service.models.loading import load_policy
from service.simulation.in_process import simulate
from service.simulation.scenario import (
    Cancellation,
    Join,
    LostResult,
    MachineIncident,
    Outage,
    SpeedChange,
)
from simulator_client.files.machines import paper_machines
from simulator_client.replay.runs import decisions_sha256
from simulator_client.workloads import distortions
from support.builders import stream

RECORDED = Path(__file__).with_name("recorded_decisions.json")


def exact():
    return stream(12, rate=40, pool=paper_machines(4, 2))


def several_slots():
    """With wide tasks, labels, candidates and inputs to fetch."""
    machines = [
        MachineSpec(f"m{n}", 8 * 1.3**n, 1 + n % 4, ("gpu",) * (n % 2), 1e6 * (n % 3) or None)
        for n in range(10)
    ]

    def choosy(place, spec):
        inputs = (*(Input(3e6, parent) for parent in spec.parents), Input(1e6, None, "m8"))
        among = ("m3", "m5", "m7") if place % 11 == 0 else None
        labels, slots = ("gpu",) * (place % 5 == 0), 1 + 2 * (place % 7 == 0)
        return TaskSpec(
            spec.id, spec.workload, spec.type, spec.parents, slots, labels, among, inputs
        )

    plain = stream(12, rate=60, pool=machines)
    arrivals = [
        each._replace(dag=Dag(choosy(*numbered) for numbered in enumerate(each.dag.specs)))
        for each in plain.arrivals
    ]
    return distortions.with_noise(replace(plain, arrivals=arrivals), 0.4, 1)


def hidden_hints():
    return distortions.without_speeds(
        distortions.without_workloads(distortions.with_noise(exact(), 0.3, 2))
    )


def failures():
    """Failing tasks, and every kind of incident."""
    plain = distortions.with_noise(stream(16, rate=20, pool=paper_machines(4, 2)), 0.2, 3)
    times, ids = [a.time for a in plain.arrivals], [a.workflow_id for a in plain.arrivals]
    incidents = [
        MachineIncident(times[1], "s48-1", "broken"),
        SpeedChange(times[2], "s48-2", 6.0),
        Cancellation(times[3] + 30, ids[3]),
        MachineIncident(times[4] + 5, "s32-1", "restarted"),
        Join(times[5], MachineSpec("late", None, 3)),
        MachineIncident(times[6] + 5, "s32-2", "lost"),
        MachineIncident(times[7], "s16-1", "draining"),
        MachineIncident(times[8], "s48-1", "repaired"),
        LostResult(times[9] + 200, ids[9], plain.arrivals[9].dag.specs[0].id),
        Outage(times[11] + 1, times[12] + 20),
    ]
    return replace(plain, incidents=incidents, failure_rate=0.08, echoes_failures=True, seed=4)


def deep_queues():
    plain = stream(2, rate=60, pool=paper_machines(6, 1), shapes=["montage:400"])
    return distortions.with_noise(plain, 0.4, 5)


SCENARIOS = {s.__name__: s for s in (exact, several_slots, hidden_hints, failures, deep_queues)}
OTHER_POLICIES = ("eft-ranked", "heft", "peft", "est", "teacher", "gphh", "erl-dws", "raise-paper")
CASES = [
    *(
        f"{scenario} {asking} {policy}"
        for scenario in SCENARIOS
        for asking in ("single", "batch", "inline")
        for policy in ("eft", "raise")
    ),
    *(f"{scenario} defer eft" for scenario in SCENARIOS),
    *(f"{scenario} dispatch raise" for scenario in ("exact", "several_slots", "hidden_hints")),
    *(f"several_slots single {policy}" for policy in OTHER_POLICIES),
]


def hash_of(case):
    scenario, asking, policy = case.split()
    outcome = simulate(replace(SCENARIOS[scenario](), asking=asking), load_policy(policy))
    return decisions_sha256(outcome)


@pytest.mark.parametrize("case", CASES)
def test_every_task_goes_where_it_was_recorded_to(case):
    assert hash_of(case) == json.loads(RECORDED.read_text())[case]


if __name__ == "__main__":
    hashes = {case: hash_of(case) for case in CASES}
    RECORDED.write_text(json.dumps(hashes, indent=2) + "\n")
