"""Of two types with the same mean, the one that scatters is treated as the longer."""

from itertools import count

import pytest

from service.core.reports import Report
from support.dispatching import Site, machine, placed, task


def site_that_knows(run_times, slots):
    site, numbers = Site(machine("m", slots), validates=False), count()
    for seconds in run_times * 20:
        site.submit(name := f"past-{next(numbers)}", [task("t", type="learned")])
        site.call(events=[Report("task_finished", None, name, "t", run_time=seconds)])
    return site


STEADY, SCATTERED = [100, 100, 100], [20, 60, 220]


@pytest.mark.parametrize(("run_times", "backfills"), [(STEADY, True), (SCATTERED, False)])
def test_backfill_goes_by_the_90th_percentile(run_times, backfills):
    site = site_that_knows(run_times, slots=2)
    site.submit("running", [task("r", 170)])
    site.submit("wide", [task("w", 500, slots=2)], priority=1, time=1)
    answer = site.submit("small", [task("s", type="learned")], time=2)
    assert site.pool.workflow("small").total_work == pytest.approx(100, rel=0.3)
    assert bool(placed(answer)) == backfills


@pytest.mark.parametrize(("run_times", "first"), [(STEADY, "short"), (SCATTERED, "due")])
def test_a_deadline_is_at_risk_by_the_90th_percentile(run_times, first):
    site = site_that_knows(run_times, slots=1)
    site.submit("hold", [task("h", 1)])
    site.submit("due", [task("due", type="learned")], deadline=480)
    site.submit("short", [task("short", 10)])
    assert list(placed(site.finish("hold", "h", time=1))) == [first]
