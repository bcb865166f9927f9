from dataclasses import replace
from functools import partial

import pytest

from service.core.dag import Dag
from service.core.reports import Report
from service.models.loading import load_policy
from service.policies.rules import EFT
from service.scheduling.requests.asks import Ask
from service.scheduling.requests.reporting import apply_reports
from service.simulation import engine, finish_forecast
from service.simulation.finish_forecast import forecast_finishes, recent_submissions
from service.simulation.in_process import InProcessScheduler
from service.simulation.scenario import Arrival
from service.storage.formats.snapshots import decode_snapshot, encode_snapshot
from simulator_client.workloads.shared_nodes import urgent_mix
from support.dispatching import Site, machine, task


def results_of(pool, policy=EFT, now=0.0, stalled=()):
    new_copy = partial(decode_snapshot, encode_snapshot(pool, with_ended=False))
    steps = forecast_finishes(new_copy, policy, now, recent_submissions(pool), stalled)
    return list(filter(None, steps))


def expected(site, **options):
    finishes = results_of(site.pool, **options)[-1].finishes
    return {id: each.expected for id, each in finishes.items()}


@pytest.mark.parametrize(("asking", "policy"), [("dispatch", "raise"), ("batch", "eft")])
def test_with_no_more_arrivals_the_forecast_is_what_then_happens(asking, policy):
    scenario = replace(urgent_mix(1000, runs=10), asking=asking)
    arrivals = [
        a.moved_to(a.time / 8)._replace(owner=f"o{n % 2}") for n, a in enumerate(scenario.arrivals)
    ]
    scenario, found = replace(scenario, arrivals=arrivals, shares={"o1": 3}), {}

    class Forecasting(InProcessScheduler):
        def _noting(self, answer):
            if not found and arrivals[-1].workflow_id in self.pool.running:
                found.update(results_of(self.pool, load_policy(policy))[-1].finishes)
            return answer

        def dispatch(self, call):
            return self._noting(super().dispatch(call))

        def assign_batch(self, *arguments, **options):
            return self._noting(super().assign_batch(*arguments, **options))

    outcome = engine.run(scenario, Forecasting(load_policy(policy)))
    assert len(found) >= 5
    for arrival, flowtime in zip(arrivals, outcome.flowtimes, strict=True):
        if finish := found.get(arrival.workflow_id):
            assert finish.expected == pytest.approx(arrival.time + flowtime)
            assert finish.earliest <= finish.expected <= finish.latest > finish.earliest
    last = arrivals[-1]
    runs = map(found[last.workflow_id].run_of, range(len(last.dag)))
    assert {
        s.id: (run.machine_id, round(run.start, 6))
        for s, run in zip(last.dag.specs, runs, strict=True)
    } == {
        a.task_id: (a.machine_id, round(a.start, 6))
        for a in outcome.attempts
        if a.workflow_id == last.workflow_id
    }


def test_every_engines_work_takes_its_turn():
    site = Site(machine("m"))
    site.submit("first", [task("a", 10)], engine="one")
    site.submit("long", [task("a", 50)], engine="two")
    site.submit("short", [task("a", 1), task("b", 2, parents=("a",))], engine="three")
    assert expected(site) == {"first": 10, "short": 13, "long": 63}


def test_a_stalled_workflow_starts_nothing_before_the_others_are_done():
    site = Site(machine("m"))
    tasks = [task("a", 10), task("b", 1000), task("c", 1000, parents=("a",))]
    site.submit("dead", tasks[:1] + tasks[2:], engine="gone", priority=1)
    site.submit("dead too", tasks[1:2], engine="gone", priority=1)
    site.submit("live", [task("a", 5)])
    finishes = expected(site, stalled={"dead", "dead too"})
    assert (finishes.pop("live"), sorted(finishes.values())) == (15, [1015, 2015])


def test_a_task_that_has_overrun_is_still_expected_to_take_a_while():
    site = Site(machine("m"))
    site.submit("w", [task("a", 10), task("b", 5, parents=("a",))])
    finish = results_of(site.pool, now=100)[-1].finishes["w"]
    assert 100 < finish.earliest < 105 < finish.expected < 200 < finish.latest


def test_a_workflow_with_a_task_that_no_machine_can_have_has_no_finish():
    site = Site(machine("m"))
    site.submit("stuck", [task("a", 10), task("b", 1, parents=("a",), gpu=1)])
    site.submit("fine", [task("a", 20)])
    assert expected(site) == {"stuck": None, "fine": 30}


def test_an_operators_cancel_frees_the_room_in_the_forecast():
    site = Site(machine("m"))
    site.submit("doomed", [task("a", 1000)])
    site.submit("next", [task("a", 5)])
    with site.transaction() as transaction:
        apply_reports(transaction, [Report("workflow_cancelled", 2.0, "doomed")], 0.0)
    assert site.pool.running["doomed"].on_machines
    assert expected(site) == {"next": 7}


def test_an_unknown_run_time_is_counted_and_widens_the_range():
    site = Site(machine("m", 2))
    site.submit("told", [task("a", 1)])
    site.submit("blind", [task("a", type="new")])
    told, blind = map(results_of(site.pool)[-1].finishes.get, ("told", "blind"))
    assert (told.unknown_run_times, blind.unknown_run_times) == (0, 1)
    assert blind.latest / blind.earliest > 10 > told.latest / told.earliest


def test_the_end_of_the_range_allows_for_work_that_keeps_arriving():
    def latest(earlier):
        site = Site(machine("m"))
        for number in range(earlier):
            site.submit(f"w{number}", [task("a", 5)], time=10 * number)
            site.finish(f"w{number}", "a", time=10 * number + 5)
        chain = [task(f"t{n}", 10, parents=(f"t{n - 1}",) * (n > 0)) for n in range(10)]
        site.submit("long", chain, time=10 * earlier, priority=-1)
        finish = results_of(site.pool)[-1].finishes["long"]
        assert finish.expected == site.now + 100
        return finish.latest - site.now

    assert latest(earlier=8) > 1.2 * latest(earlier=2)


def test_a_large_pool_gets_one_run_and_a_scaled_range(monkeypatch):
    site = Site(machine("m"))
    site.submit("w", [task("a", 10), task("b", 10)])
    assert [result.is_final for result in results_of(site.pool)] == [False, True]
    monkeypatch.setattr(finish_forecast, "MOST_TASKS_FOR_THREE_RUNS", 1)
    [(finishes, is_final)] = results_of(site.pool)
    assert is_final
    assert finishes["w"].earliest < finishes["w"].expected == 20 < finishes["w"].latest


def test_in_a_large_pool_close_ends_share_a_cycle_but_a_short_task_is_hardly_delayed(monkeypatch):
    monkeypatch.setattr(finish_forecast, "MOST_TASKS_FOR_THREE_RUNS", 1)
    site = Site(machine("m", 4))
    site.submit("early", [task("a", 100), task("b", 10, parents=("a",))])
    site.submit("close", [task("a", 101)])
    site.submit("far", [task("a", 104)])
    site.submit("short", [task("a", 1), task("b", 1, parents=("a",))])
    assert expected(site) == {"early": 111, "close": 101, "far": 104, "short": 2}


def test_in_a_large_pool_a_queued_task_still_takes_its_own_time(monkeypatch):
    monkeypatch.setattr(finish_forecast, "MOST_TASKS_FOR_THREE_RUNS", 1)
    scheduler = InProcessScheduler(EFT)
    scheduler.declare([machine(name, labels=(name,)) for name in "mn"], 0)
    for name, workload, label in (("long", 1000, "m"), ("short", 1, "m"), ("other", 1015, "n")):
        scheduler.submit(Arrival(0, name, Dag([task("a", workload, labels=(label,))])))
        scheduler.assign_batch([Ask(name, "a")], 0, defer=False)
    assert expected(scheduler) == {"long": 1000, "short": 1001, "other": 1015}
