"""A cycle takes a bounded number of turns, and fewer in a large pool."""

import pytest

from service.policies.rules import EFT
from service.scheduling.depths import LARGE_POOL
from service.scheduling.requests.dispatching import dry_run
from support.dispatching import Site, machine, placed, task


def with_one_slow_machine_free(machines, waiting):
    fast = [machine(f"fast{n}", speed=1e6) for n in range(machines - 1)]
    site = Site(*fast, machine("slow", labels=("slow",)), validates=False)
    site.submit("w", [task(f"t{n}", 1e6 + n) for n in range(machines - 1 + waiting)])
    return site


@pytest.mark.parametrize(("machines", "depth"), [(LARGE_POOL, 32), (LARGE_POOL + 1, 8)])
def test_so_many_tasks_reserve_and_as_many_more_are_tried(machines, depth):
    site = with_one_slow_machine_free(machines, 500)
    step, permit = dry_run(site.pool, EFT, site.presence, 0.0)
    # The last is the shortest task, which might still have backfilled.
    assert (len(permit.reserved), len(step.deferred)) == (depth, 2 * depth + 1)


def test_a_wide_task_far_down_a_large_pools_line_is_not_starved():
    site = Site(*(machine(f"m{n}", 2) for n in range(LARGE_POOL + 1)), validates=False)
    lengths = {f"t{n}": 100.0 + n % 97 for n in range(1500)}
    running = {
        name: lengths[name]
        for name in placed(
            site.submit("narrow", [task(name, seconds) for name, seconds in lengths.items()])
        )
    }
    site.submit("wide", [task("wide", 100, slots=2)])
    while "wide" not in running:
        first = min(running, key=running.get)
        started = placed(site.finish("narrow", first, time=running.pop(first)))
        running |= {name: site.now + lengths.get(name, 100) for name in started}
    assert site.now <= max(lengths.values())


def test_a_large_pool_tries_an_idle_machine_that_is_in_doubt(monkeypatch):
    def first_placement():
        site = Site(*(machine(f"m{n}", speed=100.0 - n) for n in range(60)))
        site.pool.estimates.speeds.in_doubt.update(f"m{n}" for n in range(10, 60))
        site.pool.assignment_count = 1000
        return placed(site.submit("w", [task("a", 1), task("b", 1)]))

    by_the_table = first_placement()
    monkeypatch.setattr("service.scheduling.trials._DOUBTED_AT_ONCE", 100)
    assert by_the_table == first_placement() == {"a": "m10", "b": "m11"}
