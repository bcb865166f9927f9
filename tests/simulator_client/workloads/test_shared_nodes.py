from collections import Counter
from typing import get_args, get_type_hints

import pytest

from raise_cli.scenario_flags import ScenarioFlags
from service.scheduling.filters import can_run
from service.simulation.baselines import times_alone
from simulator_client.workloads.shared_nodes import SITES, shared_nodes, urgent_mix


@pytest.mark.parametrize("name", SITES)
def test_a_stream_offers_its_load_and_every_task_has_a_machine(name):
    scenario = shared_nodes(1000, 0.8, SITES[name], runs=400)
    work, capacity = Counter(), Counter()
    specs = [spec for arrival in scenario.arrivals for spec in arrival.dag.specs]
    for spec in specs:
        work.update({r: n * spec.workload for r, n in (("slots", spec.slots), *spec.resources)})
    for m in scenario.machines:
        capacity.update({r: n * m.speed for r, n in (("slots", m.slots), *m.resources)})
    busiest = max(work[r] / capacity[r] for r in capacity)
    assert busiest / scenario.arrivals[-1].time == pytest.approx(0.8, rel=0.15)
    for spec in {spec.need: spec for spec in specs}.values():
        assert any(can_run(spec, machine) for machine in scenario.machines)
    assert name in get_args(get_args(get_type_hints(ScenarioFlags)["site"])[0])


def test_a_task_follows_its_own_sample_or_else_the_whole_stage():
    for arrival in shared_nodes(1001, 0.4, runs=30).arrivals:
        stages = {}
        for spec in arrival.dag.specs:
            stages.setdefault(spec.type, []).append(spec)
        first, *later = stages.values()
        assert (4 <= len(stages) <= 7, len(first) in (1, 2, 3, 4, 8, 16)) == (True, True)
        for before, stage in zip(stages.values(), later, strict=False):
            ids = [spec.id for spec in before]
            assert len(stage) in (1, len(first))
            expected = [(i,) for i in ids] if len(stage) == len(ids) else [(*ids,)] * len(stage)
            assert [spec.parents for spec in stage] == expected


def test_the_urgent_mix_has_a_tenth_urgent_and_another_fifth_due_at_twice_the_time_alone():
    scenario = urgent_mix(1002, runs=20)
    kinds = Counter((bool(a.priority), bool(a.deadline)) for a in scenario.arrivals)
    assert kinds == {(False, False): 14, (True, False): 2, (False, True): 4}
    [alone], dated = times_alone(scenario, [2]), scenario.arrivals[2]
    assert dated.deadline == dated.time + 2 * alone
