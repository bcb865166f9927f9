import numpy as np
import pytest

from service.core.errors import InvalidInputError
from service.policies.rules import EFT, RULES
from service.simulation.in_process import simulate
from service.simulation.scenario import Arrival, Scenario
from simulator_client.bench.flowtime import reference
from simulator_client.workloads.arrivals import NamedDag, poisson_arrivals
from simulator_client.workloads.shapes import SHAPES, generate
from support.builders import context_for, dag, finish, machines, place, pool_with


def test_a_schedule_worked_out_by_hand():
    # a: fast 0-2. b: fast 2-6. c: slow 2-4. d: fast 6-7. e arrives at 3: slow 4-6.
    diamond = dag(a=4, b=(8, "a"), c=(2, "a"), d=(2, "b", "c"))
    arrivals = [Arrival(0, "one", diamond), Arrival(3, "two", dag(e=2))]
    outcome = simulate(Scenario(machines(slow=1, fast=2), arrivals), EFT)
    assert outcome.placements == [1, 1, 0, 0, 1]
    assert outcome.flowtimes == [7, 3]


def test_an_arrival_goes_before_a_finish_at_the_same_time():
    arrivals = [Arrival(0, "one", dag(a=1, b=(5, "a"))), Arrival(1, "two", dag(c=2))]
    assert simulate(Scenario(machines(m=1), arrivals), EFT).flowtimes == [8, 2]


def test_ranked_eft_gives_the_fast_machine_to_the_longest_path():
    scenario = Scenario(machines(slow=1, fast=4), [Arrival(0, "w", dag(short=4, long=16))])
    assert simulate(scenario, EFT).flowtimes == [5]
    assert simulate(scenario, RULES["eft-ranked"]).flowtimes == [4]


@pytest.mark.parametrize(
    ("rule", "expected"), [("eft", "fast"), ("heft", "middle"), ("peft", "fast"), ("est", "slow")]
)
def test_each_rule_has_its_own_value(rule, expected):
    pool = pool_with(dag(x=2, y=24, a=8, after=(16, "a")), slow=1, middle=2, fast=4)
    place(pool, "x", "middle")
    place(pool, "y", "fast")
    finish(pool, "x", 1)
    finish(pool, "y", 6)
    assert RULES[rule].decide(context_for(pool, "a", now=10)).option.machine.id == expected


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_come_in_every_size(shape):
    smallest = SHAPES[shape][1]
    stages = {spec.type for spec in generate(shape, 100, np.random.default_rng(0)).specs}
    for size in [*range(smallest, 130), 5000]:
        workflow = generate(shape, size, np.random.default_rng(size))
        assert len(workflow) == size
        assert {spec.type for spec in workflow.specs} == stages
    with pytest.raises(InvalidInputError, match=str(smallest)):
        generate(shape, smallest - 1, np.random.default_rng(0))


def test_each_rate_covers_its_share_of_the_stream():
    arrivals = poisson_arrivals([NamedDag("w", dag(a=1))], 4001, [1, 100], seed=1)
    gaps = np.diff([arrival.time for arrival in arrivals])
    assert [gaps[:2000].mean(), gaps[2000:].mean()] == pytest.approx([3600, 36], rel=0.1)


def test_all_200_reference_flowtimes(shared):
    rows = reference.read_rows(shared, "eft_6x4_200.csv")
    flowtimes = simulate(reference.scenario(shared, "6x4", "9", 200), EFT).flowtimes
    assert flowtimes == pytest.approx([float(row["flowtime"]) for row in rows], abs=1e-9)


def test_the_first_published_scenario_has_the_published_workflows(shared):
    """`bench --suite reference` simulates all 20,000 of them, which takes minutes."""
    row = reference.read_rows(shared, "scenarios.csv")[0]
    scenario = reference.scenario(shared, row["machines"], row["rates_per_hour"], 20_000)
    assert scenario.lower_bound == pytest.approx(float(row["lower_bound"]), abs=0.01)
