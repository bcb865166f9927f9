"""Forecasts when a pool's workflows will finish, from three runs of the pool forward in time.

The first run gives each task its mean run time, and is the expected finish. The other two give the
range: one with short run times, and one with long ones, in which new workflows keep arriving.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import cycle
from math import exp
from typing import NamedTuple

from msgspec import structs

from service.core.finishes import ExpectedRun, Finish, Finishes, terms_of
from service.core.forecast.estimates import deviations_for
from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.base import Policy
from service.simulation.forward import ForwardRun, RunTimes
from service.simulation.scenario import Arrival

# A pool with more unfinished tasks gets only the first run, with fewer cycles: see `RunTimes`.
MOST_TASKS_FOR_THREE_RUNS = 5000
_LARGE_POOLS_REPORT_DELAY = 0.02
# The quantiles of the tasks' workloads at the two ends of the range.
_SHORT, _LONG = 0.1, 0.9
# As a deviation of logarithms, the doubt about a run time that nothing tells.
_UNKNOWN_SPREAD = 1.5
# Fewer arrivals than this say nothing of a rate.
_ARRIVALS_FOR_A_RATE = 5
# New arrivals bring at most as many tasks as the pool has, and these.
_MORE_TASKS = 100
# A larger workflow is not expected to come again.
_LARGEST_REPEATED = 2000


class Result(NamedTuple):
    finishes: Finishes
    # False after the first of three runs, when the ranges are only scaled from the expected times.
    is_final: bool


class _Doubt(NamedTuple):
    """Of a workflow's unfinished tasks: their short and long workloads over their means."""

    short: float
    long: float
    unknown_run_times: int


def recent_submissions(pool: Pool) -> list[Arrival]:
    """Return the latest arrivals, oldest first, as they were submitted."""
    recent = [each for each in pool.arrivals.workflows if not each.open]
    found = (pool.find(each.id) for each in recent if len(recent) >= _ARRIVALS_FOR_A_RATE)
    return [
        Arrival(w.arrival, w.id, w.first_dag, None, w.owner, w.priority, w.deadline)
        for w in found
        if w and not w.ended and w.task_count <= _LARGEST_REPEATED
    ]


def forecast_finishes(
    new_copy: Callable[[], Pool],
    policy: Policy,
    now: float,
    recent: list[Arrival],
    stalled: Collection[str] = (),
) -> Iterator[Result | None]:
    """Yield the forecast as it improves, and None at each point where other work can go between.

    `new_copy` gives the pool's running work as of one moment, and `recent` its latest arrivals.
    """
    pool = new_copy()
    is_large = pool.unfinished_tasks > MOST_TASKS_FOR_THREE_RUNS
    delay = _LARGE_POOLS_REPORT_DELAY if is_large else 0.0
    run = ForwardRun(pool, policy, now, RunTimes(_mean_workload, report_delay=delay))
    now = run.now
    doubts = [_doubt_about(pool, workflow) for workflow in run.workflows]
    arrivals = _arriving_again(pool, recent, now)
    yield from run.steps([], stalled)
    finishes = {
        workflow.id: _finish_of(workflow, doubt, now)
        for workflow, doubt in zip(run.workflows, doubts, strict=True)
    }
    yield Result(finishes, is_final=is_large)
    if is_large:
        return
    ends = {id: [each.expected] for id, each in finishes.items() if each.expected is not None}
    for share, overrun, coming in ((_SHORT, 0.0, []), (_LONG, 1.0, arrivals)):
        run = ForwardRun(new_copy(), policy, now, RunTimes(partial(_workload_at, share), overrun))
        yield from run.steps(coming, stalled)
        for workflow in run.workflows:
            if workflow.id in ends and (end := _end_of(workflow, now)) is not None:
                ends[workflow.id].append(end)
    # Shorter run times can change the order, and so make a workflow later.
    ranged = {
        id: structs.replace(finishes[id], earliest=min(times), latest=max(times))
        for id, times in ends.items()
    }
    yield Result(finishes | ranged, is_final=True)


def _mean_workload(pool: Pool, workflow: Workflow, task: Task) -> float:
    return pool.estimates.workload(task, workflow.runs)


def _workload_at(share: float, pool: Pool, workflow: Workflow, task: Task) -> float:
    if pool.estimates.knows(task.spec):
        return pool.estimates.quantile(task, workflow.runs, share)
    return _mean_workload(pool, workflow, task) * exp(deviations_for(share) * _UNKNOWN_SPREAD)


def _doubt_about(pool: Pool, workflow: Workflow) -> _Doubt:
    tasks = [task for task in workflow.tasks if not task.outcome]
    mean = sum(_mean_workload(pool, workflow, task) for task in tasks)
    short, long = (
        sum(_workload_at(share, pool, workflow, task) for task in tasks) / mean if mean else 1.0
        for share in (_SHORT, _LONG)
    )
    unknown = sum(not pool.estimates.knows(task.spec) for task in tasks)
    return _Doubt(min(short, 1.0), max(long, 1.0), unknown)


def _finish_of(workflow: Workflow, doubt: _Doubt, now: float) -> Finish:
    end = _end_of(workflow, now)
    finish = Finish(terms_of(workflow), end, end, end, doubt.unknown_run_times)
    if end is not None:
        finish.earliest = min(end, now + (end - now) * doubt.short)
        finish.latest = max(end, now + (end - now) * doubt.long)
    else:
        stuck = (t for t in workflow.tasks if not (t.outcome or t.unfinished_parents))
        finish.blocked_at = next(stuck).position
    finish.set_runs(
        [ExpectedRun(t.start, t.finish, t.ran_on) if t.ran_on else None for t in workflow.tasks]
    )
    return finish


def _end_of(workflow: Workflow, now: float) -> float | None:
    return None if workflow.unfinished_tasks else max(workflow.last_finish, now)


def _arriving_again(pool: Pool, recent: list[Arrival], now: float) -> list[Arrival]:
    """Repeat the recent arrivals at their mean rate, but no faster than the pool can run them."""
    if not (recent and pool.arrivals.closed_sizes):
        return []
    mean = pool.arrivals.closed_sizes[0]
    gap = max(1 / pool.arrival_rate(now), pool.fleet.seconds_for(mean.work, mean.extra_use))
    arrivals: list[Arrival] = []
    tasks_left = pool.unfinished_tasks + _MORE_TASKS
    for number, arrival in enumerate(cycle(recent)):
        if (tasks_left := tasks_left - len(arrival.dag)) < 0:
            break
        # No request can give an id with a lone surrogate, so these clash with none.
        moved = arrival.moved_to(now + (number + 0.5) * gap)
        arrivals.append(moved._replace(workflow_id=f"\ud800{number}"))
    return arrivals
