"""Resources in the simulated cluster, and the engine that calls `/dispatch`."""

import random
from collections import Counter
from dataclasses import replace
from itertools import chain

import pytest

from service.core.dag import Dag
from service.core.errors import SchedulerError
from service.core.reports import Report
from service.core.specs import MachineSpec, TaskSpec
from service.models.loading import Model
from service.policies.rules import EFT
from service.simulation import engine
from service.simulation.baselines import BASELINES, run_baseline
from service.simulation.hindsight import Hindsight
from service.simulation.in_process import InProcessScheduler, simulate
from service.simulation.scenario import Arrival, Scenario
from support.clusters import GPU_NODE, assert_sound, eventful, gpu_tasks


class Recording(InProcessScheduler):
    """Keeps each call, and passes each answer through `change`."""

    def __init__(self, change=lambda orders: orders):
        super().__init__(EFT)
        self.calls, self.cursors, self._change = [], [], change

    def dispatch(self, call):
        orders = super().dispatch(call)
        self.pool.validate()
        self.calls.append(call)
        self.cursors.append(orders.cursor)
        return self._change(orders)


@pytest.mark.parametrize("asking", ["single", "batch", "defer", "inline", "dispatch"])
@pytest.mark.parametrize(("needs", "at_once"), [({"gpu": 1}, 3), ({"gpu": 1, "memory": 5}, 2)])
def test_a_task_waits_for_its_resources_and_its_own_gpu(asking, needs, at_once):
    scenario = Scenario([GPU_NODE], [Arrival(0, "w", gpu_tasks(6, **needs))], asking=asking)
    outcome = simulate(scenario, EFT)
    assert outcome.flowtimes == [10 * 6 / at_once]
    assert_sound(scenario, outcome)


def test_one_call_tells_all_of_an_instant_and_offers_each_task_once():
    arrivals = [Arrival(0, name, gpu_tasks(3, gpu=1)) for name in "ab"]
    engine.run(Scenario([GPU_NODE], arrivals, asking="dispatch"), scheduler := Recording())
    told = [(c.time, len(c.workflows), len(c.ready), len(c.events)) for c in scheduler.calls]
    assert told == [(0, 2, 6, 0), (10, 0, 0, 3), (20, 0, 0, 3)]
    assert [call.after for call in scheduler.calls] == [None, *scheduler.cursors[:-1]]


def test_the_engine_calls_again_by_the_time_that_it_is_told():
    times = iter([4.0])
    scheduler = Recording(lambda orders: orders._replace(ask_again_by=next(times, None)))
    engine.run(Scenario([GPU_NODE], [Arrival(0, "w", gpu_tasks(1))], asking="dispatch"), scheduler)
    assert [call.time for call in scheduler.calls] == [0, 4, 10]


def each_placement(**changes):
    return lambda o: o._replace(placements=[p._replace(**changes) for p in o.placements])


@pytest.mark.parametrize(
    ("needs", "change", "words"),
    [
        ({"gpu": 1}, each_placement(gpus=(0,)), "are not free"),
        ({"gpu": 1}, each_placement(gpus=(3,)), r"with the GPUs \[3\]"),
        ({"gpu": 1}, each_placement(machine_id="plain"), "may not run it"),
        ({"memory": 6}, each_placement(machine_id="plain"), "are not free"),
        ({}, lambda o: o._replace(placements=o.placements * 2), "not on offer"),
        ({}, lambda o: o._replace(placements=[]), "waiting for ever"),
        ({}, lambda o: o._replace(ask_again_by=0.0), "asked again by"),
    ],
)
def test_an_answer_that_breaks_a_promise_is_an_error(needs, change, words):
    pool = [GPU_NODE, MachineSpec("plain", 1, 8, resources=(("memory", 10),))]
    scenario = Scenario(pool, [Arrival(0, "w", gpu_tasks(2, **needs))], asking="dispatch")
    with pytest.raises(SchedulerError, match=words):
        engine.run(scenario, Recording(change))


def test_the_engine_stops_a_workflow_that_an_operator_cancels():
    def cancel_once(orders):
        if len(scheduler.calls) == 1:
            scheduler.report(Report("workflow_cancelled", 0.0, "doomed"))
        return orders

    arrivals = [Arrival(0, "doomed", gpu_tasks(6, gpu=1)), Arrival(1, "next", gpu_tasks(1, gpu=1))]
    scheduler = Recording(cancel_once)
    outcome = engine.run(Scenario([GPU_NODE], arrivals, asking="dispatch"), scheduler)
    assert (outcome.flowtimes, len(outcome.attempts)) == ([None, 19], 4)
    assert not scheduler.pool.running


@pytest.mark.parametrize("seed", [*range(10), 15])
def test_every_incident_leaves_a_sound_schedule_and_an_empty_pool(seed):
    scenario = eventful(random.Random(seed))
    assert_sound(scenario, engine.run(scenario, scheduler := Recording()))
    assert not scheduler.pool.running
    assert_sound(scenario, run_baseline(scenario, [*BASELINES][seed % len(BASELINES)]))
    if seed < 3:
        asking = ("single", "batch", "defer")[seed]
        assert_sound(scenario, simulate(replace(scenario, asking=asking), EFT))


def test_a_failed_task_is_offered_again_and_no_other_is():
    scenario = replace(eventful(random.Random(0)), incidents=())
    outcome = engine.run(scenario, scheduler := Recording())
    offers = Counter(ask[:2] for ask in chain(*(call.ready for call in scheduler.calls)))
    assert offers == Counter(attempt[:2] for attempt in outcome.attempts)
    assert max(offers.values()) > 1


@pytest.mark.parametrize("asking", ["defer", "dispatch"])
def test_hindsight_keeps_resources_and_terms_and_leaves_out_a_cordoned_machine(asking):
    pool = [GPU_NODE, MachineSpec("odd", 1, resources=(("licence", 1),))]
    arrivals = [
        Arrival(100, "long", gpu_tasks(9, gpu=1), owner="a"),
        Arrival(105, "urgent", gpu_tasks(3, gpu=1), owner="a", priority=1, deadline=130),
        Arrival(200, "licensed", Dag([TaskSpec("t", 5, resources=(("licence", 1),))]), owner="b"),
    ]
    scheduler = InProcessScheduler(EFT)
    engine.run(Scenario(pool, arrivals, asking=asking, shares={"a": 2}), scheduler)
    scheduler.report(Report("machine_cordoned", 300, machine_id="odd"))
    past = Hindsight.of(scheduler.pool)
    assert (past.scenario.machines, past.scenario.shares) == ([GPU_NODE], {"a": 2})
    terms = [(a.time, a.owner, a.priority, a.deadline) for a in past.scenario.arrivals]
    assert terms == [(0, "a", 0, None), (5, "a", 1, 30)]
    # The urgent one passed the long one's last six tasks, which a queue does not allow.
    assert (past.observed, past.predicted_eft()) == ((40 + 15) / 2, (30 + 35) / 2)
    expected = past.observed if asking == "dispatch" else past.predicted_eft()
    assert past.predicted(Model.load().ensemble()) == expected
