"""Each workflow's expected finish, from the pool's latest forecast or else from its paths."""

from collections.abc import Iterable
from typing import NamedTuple

from service.api.schemas.answers import DeadlineStatus, ForecastOut
from service.core.archive import Summary
from service.core.finishes import Finish, terms_of
from service.core.workflow import Workflow
from service.runtime.forecaster import NO_FORECAST, Wait
from service.runtime.scheduler import Scheduler
from service.scheduling.filters import suitable_machines
from service.scheduling.stalls import Stalls

# The rough estimate checks that a machine could have this many of a workflow's next tasks.
_NEXT_TASKS_CHECKED = 8


class Expectation(NamedTuple):
    """The fields that a running workflow has in an answer."""

    expected_finish: float | None
    finish_range: tuple[float, float] | None
    deadline_status: DeadlineStatus | None
    forecast: ForecastOut


async def refresh_forecast(
    scheduler: Scheduler, name: str, wanted: Iterable[Workflow], wait: Wait
) -> None:
    """Bring an open pool's forecast up to date if that is quick, and have the pool open again."""
    await scheduler.forecaster.refresh(scheduler.pools.get(name), wanted, wait)
    await scheduler.pools.ensure_open(name)
    scheduler.require_pool(name)


def ended_deadline_status(summary: Summary) -> DeadlineStatus | None:
    if summary.deadline is None or summary.flowtime is None:
        return None
    return "met" if summary.flowtime <= summary.deadline - summary.arrival else "missed"


class ExpectedFinishes:
    """The expectations of one pool, as it is now. Use it only while the pool is yours."""

    def __init__(self, scheduler: Scheduler, name: str, is_simulated: bool = True) -> None:
        journal = scheduler.pools.get(name)
        self._pool, self.now = journal.current(), journal.time_to_show()
        self.stalls = Stalls(self._pool, journal.presence, self.now)
        self._forecast = scheduler.forecaster.latest(journal) if is_simulated else NO_FORECAST
        self._is_current = self._forecast.sequence == journal.state.sequence
        self._has_setup = (
            self._is_current
            or self._forecast is NO_FORECAST
            or self._forecast.has_setup_of(self._pool)
        )

    def simulated(self, workflow: Workflow) -> Finish | None:
        """Return the workflow's part of the latest forecast. It reads nothing that can change."""
        finish = self._forecast.finishes.get(workflow.id)
        if (
            finish is None
            or finish.terms.arrival != workflow.arrival
            or workflow.status != "running"
        ):
            return None
        # The machine that it lacked may have come since.
        return finish if finish.expected is not None or self._has_setup else None

    def of(self, workflow: Workflow) -> Expectation:
        if finish := self.simulated(workflow):
            times, unknown = self._adjusted(workflow, finish), finish.unknown_run_times
            is_outdated = not self._has_setup or finish.terms != terms_of(workflow)
            basis = ForecastOut(
                method="simulation",
                as_of=self._forecast.as_of,
                outdated=is_outdated,
                unknown_run_times=unknown,
            )
        else:
            times = self._by_paths(workflow)
            basis = ForecastOut(
                method="critical_path", as_of=self.now, outdated=False, unknown_run_times=None
            )
        if times is None:
            return Expectation(None, None, self._status(workflow, None), basis)
        earliest, expected, latest = times
        # The other range is too rough to raise an alert by.
        status = self._status(workflow, latest if finish else expected)
        return Expectation(expected, (earliest, latest), status, basis)

    def deadlines(self) -> dict[str, DeadlineStatus | None]:
        """Return the deadline's status for each running workflow that has one."""
        return {
            workflow.id: self.of(workflow).deadline_status
            for workflow in self._pool.running.values()
            if workflow.deadline is not None and workflow.status == "running"
        }

    def _adjusted(self, workflow: Workflow, finish: Finish) -> tuple[float, float, float] | None:
        """Return the forecast's times, less those that the pool has since overtaken."""
        if finish.earliest is None or finish.expected is None or finish.latest is None:
            return None
        least = self.now if self._is_current else self._pool.projected_finish(workflow, self.now)
        expected = max(finish.expected, least, self.now)
        return max(finish.earliest, self.now), expected, max(finish.latest, expected)

    def _by_paths(self, workflow: Workflow) -> tuple[float, float, float] | None:
        """Return the finish if nothing else waited, and at the latest if all else went first."""
        pool, now = self._pool, self.now
        next_tasks = workflow.paths.frontier[:_NEXT_TASKS_CHECKED]
        needs = {workflow.tasks[position].spec.need for _, position in next_tasks}
        if not all(suitable_machines(pool.forecast.table(now), need).any() for need in needs):
            return None
        by_path = max(now, pool.projected_finish(workflow, now))
        expected = max(by_path, now + pool.seconds_of_work_left(workflow))
        backlog = pool.fleet.seconds_for(pool.unplaced_work, pool.unplaced_extras.items())
        return by_path, expected, max(expected, by_path + backlog * bool(workflow.paths.frontier))

    def _status(self, workflow: Workflow, finish: float | None) -> DeadlineStatus | None:
        if (deadline := workflow.deadline) is None:
            return None
        if self.now > deadline:
            return "missed"
        if finish is None or self.stalls.has_lost_its_turn(workflow):
            return "at_risk"
        # An engine that has asked for nothing may take as long again.
        is_late = finish + self.stalls.seconds_unasked(workflow) > deadline
        return "at_risk" if is_late else "on_track"
