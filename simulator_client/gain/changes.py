"""Changes to a scenario: chance variation, more load, another machine, and smaller requests."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from service.core.dag import Dag
from service.core.resources import MEMORY
from service.core.specs import MAX_WORKLOAD, MachineSpec, TaskSpec
from service.simulation.scenario import Outcome, Scenario
from simulator_client.gain.model import Model
from simulator_client.gain.oversized import Oversized

# The deviation of the logarithm of each run time, from one trial to the next.
VARIATION = 0.15


def in_another_order(scenario: Scenario, trial: int) -> Scenario:
    """Shuffle the machines. Their order breaks ties, and is an accident of the record."""
    order = np.random.default_rng(trial).permutation(len(scenario.machines))
    return replace(scenario, machines=[scenario.machines[index] for index in order])


def varied(scenario: Scenario, trial: int) -> Scenario:
    """Return the scenario as it might have gone on another day."""
    arrivals = []
    for arrival in scenario.arrivals:
        # Seeded by workflow, so that a changed scenario varies as the unchanged one does.
        random = np.random.default_rng([trial, *map(int, arrival.workflow_id.split("+"))])
        specs = arrival.true_dag.specs
        factors = random.lognormal(-(VARIATION**2) / 2, VARIATION, len(specs)).tolist()
        truth = Dag(
            structs.replace(spec, workload=min((spec.workload or 0.0) * factor, MAX_WORKLOAD))
            for spec, factor in zip(specs, factors, strict=True)
        )
        arrivals.append(arrival._replace(truth=truth))
    return in_another_order(replace(scenario, arrivals=arrivals), trial)


def with_more_load(model: Model, replay: Outcome, copies: int) -> Scenario:
    """Add copies of so many workflows. Each arrives while one of the period's own is running."""
    random, arrivals = np.random.default_rng(0), model.scenario.arrivals
    measured = [n for n, workflow in enumerate(model.period.workflows) if workflow.is_measured]
    added = []
    for original, beside in zip(
        *(random.permutation(measured)[:copies] for _ in "ab"), strict=True
    ):
        time = arrivals[beside].time + random.uniform(0, (replay.flowtimes[beside] or 0.0) / 2)
        added.append(arrivals[original]._replace(time=time, workflow_id=f"{original}+1"))
    return replace(model.scenario, arrivals=sorted([*arrivals, *added], key=lambda a: a.time))


def busiest_machine(scenario: Scenario, replay: Outcome) -> MachineSpec:
    """Return a machine of the size that ran tasks for longest, and of those the median speed."""
    by_id = {machine.id: machine for machine in scenario.machines}
    seconds: defaultdict[MachineSpec, float] = defaultdict(float)
    for attempt in replay.attempts:
        seconds[structs.replace(by_id[attempt.machine_id], id="")] += attempt.end - attempt.start
    size = max(seconds, key=seconds.__getitem__)
    alike = [machine for machine in scenario.machines if structs.replace(machine, id="") == size]
    return sorted(alike, key=scenario.true_speed)[len(alike) // 2]


def with_another(scenario: Scenario, machine: MachineSpec) -> Scenario:
    added = structs.replace(machine, id=f"{machine.id}\nagain")
    speeds = {**scenario.true_speeds, added.id: scenario.true_speed(machine)}
    return replace(scenario, machines=[*scenario.machines, added], true_speeds=speeds)


def with_smaller_requests(scenario: Scenario, types: Sequence[Oversized]) -> Scenario:
    by_type = {each.type: each for each in types}

    def smaller(spec: TaskSpec) -> TaskSpec:
        if (found := by_type.get(spec.type or "")) is None:
            return spec
        slots = min(spec.slots, int(found.cores.enough)) if found.cores else spec.slots
        resources = tuple(
            (name, min(amount, found.memory.enough) if found.memory and name == MEMORY else amount)
            for name, amount in spec.resources
        )
        return structs.replace(spec, slots=slots, resources=resources)

    return _with_tasks(scenario, smaller)


def _with_tasks(scenario: Scenario, change: Callable[[TaskSpec], TaskSpec]) -> Scenario:
    arrivals = [
        each._replace(
            dag=Dag(map(change, each.dag.specs)), truth=Dag(map(change, each.true_dag.specs))
        )
        for each in scenario.arrivals
    ]
    return replace(scenario, arrivals=arrivals)
