"""Small cases with a known best schedule, which the service reaches only by learning."""

from dataclasses import replace

import pytest

from service.core.dag import Dag
from service.core.specs import Input, MachineSpec, TaskSpec
from service.policies.rules import EFT
from service.simulation.in_process import simulate
from service.simulation.scenario import Arrival, Scenario
from simulator_client.workloads.distortions import without_speeds, without_workloads

WAITING = ["dispatch", "defer"]


def one_after_another(machines, specs, runs, asking, gap=2000.0, **truth):
    dag = Dag(specs)
    arrivals = [Arrival(gap * n, f"run-{n}", dag) for n in range(runs)]
    return Scenario(machines, arrivals, asking=asking, **truth)


def two_kinds(common, count, special, declared_by):
    """The special machine differs by a kind, by a label, or by nothing that it declares."""
    by_kind = declared_by == "kind"
    plain = [
        MachineSpec(f"{common}-{n}", 1, kind=common if by_kind else None) for n in range(count)
    ]
    labels = (special,) * (declared_by == "label")
    return [*plain, MachineSpec(special, 1, labels=labels, kind=special if by_kind else None)]


@pytest.mark.parametrize("asking", [*WAITING, "single"])
@pytest.mark.parametrize("declared_by", ["kind", "label", "nothing"])
@pytest.mark.parametrize("has_hints", [True, False])
def test_a_type_that_fails_on_small_machines_goes_to_the_large_one(asking, declared_by, has_hints):
    machines = two_kinds("small", 5, "large", declared_by)
    specs = [TaskSpec("merge", 200, "merge")]
    specs += [TaskSpec(f"t{n}", 5, "index", ("merge",)) for n in range(6)]
    fails = {("merge", machine.id): 30.0 for machine in machines[:5]}
    scenario = one_after_another(machines, specs, 12, asking, fails_after=fails)
    flowtimes = simulate(scenario if has_hints else without_workloads(scenario), EFT).flowtimes
    assert flowtimes[0] > 230
    assert flowtimes[3:] == pytest.approx([205] * 9)


def gpu_case(asking, declared_by, runs=20):
    specs = [TaskSpec(f"h{n}", 100, "heavy") for n in range(6)]
    specs += [TaskSpec(f"l{n}", 20, "light") for n in range(12)]
    machines = two_kinds("cpu", 4, "gpu", declared_by)
    return one_after_another(machines, specs, runs, asking, speedups={("heavy", "gpu"): 10.0})


@pytest.mark.parametrize("asking", WAITING)
@pytest.mark.parametrize("declared_by", ["kind", "label", "nothing"])
@pytest.mark.parametrize("variant", ["plain", "light first", "gpu first", "no speeds"])
def test_a_type_that_a_gpu_speeds_up_goes_there(asking, declared_by, variant):
    scenario = gpu_case(asking, declared_by)
    if variant == "light first":
        dag = Dag(scenario.arrivals[0].dag.specs[::-1])
        scenario = replace(scenario, arrivals=[a._replace(dag=dag) for a in scenario.arrivals])
    elif variant == "gpu first":
        scenario = replace(scenario, machines=scenario.machines[::-1])
    elif variant == "no speeds":
        scenario = without_speeds(scenario)
    assert simulate(without_workloads(scenario), EFT).flowtimes[-10:] == pytest.approx([60] * 10)


@pytest.mark.parametrize("asking", [*WAITING, "batch"])
def test_the_largest_input_starts_first(asking):
    gigabytes = [1, 3, 2, 5, 1, 4, 8, 2, 1, 6, 3, 9, 2, 4, 1, 20]
    specs = [TaskSpec(f"t{n}", 30 * gb, "align", size=gb * 1e9) for n, gb in enumerate(gigabytes)]
    machines = [MachineSpec(f"m{n}", 1) for n in range(4)]
    flowtimes = simulate(
        without_workloads(one_after_another(machines, specs, 10, asking)), EFT
    ).flowtimes
    assert flowtimes[1:] == pytest.approx([600] * 9)


def shared_input(asking, readers, size, has_hints=True):
    file = Input(size, "write", id="index")
    specs = [TaskSpec("write", 10, "write")]
    specs += [TaskSpec(f"r{n}", 5, "read", ("write",), inputs=(file,)) for n in range(readers)]
    machines = [MachineSpec(f"m{n}", 1, bandwidth=1e8) for n in range(4)]
    scenario = one_after_another(machines, specs, 3, asking, gap=10_000.0)
    return simulate(scenario if has_hints else without_workloads(scenario), EFT).flowtimes[-1]


@pytest.mark.parametrize("asking", [*WAITING, "single"])
@pytest.mark.parametrize("has_hints", [True, False])
def test_readers_of_a_shared_input_spread_out(asking, has_hints):
    assert shared_input(asking, 60, 12e9, has_hints) == pytest.approx(175)


@pytest.mark.parametrize("asking", WAITING)
def test_readers_stay_with_a_file_that_takes_longer_to_fetch_than_they_all_do(asking):
    assert shared_input(asking, 20, 12e9) == pytest.approx(110)


def test_readers_spread_out_when_only_a_long_line_of_them_makes_that_pay():
    # The fetch takes 600 s, and 400 readers take 2,000 s. The best is 10 + (2000 + 3 * 600) / 4.
    assert shared_input("dispatch", 400, 60e9) == pytest.approx(960, rel=0.03)
