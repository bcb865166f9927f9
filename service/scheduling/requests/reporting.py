"""Applying an engine's reports."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from service.core import reports
from service.core.clocks import RequestClock
from service.core.reports import IgnoredReason, Report
from service.core.skew import Reading
from service.core.task import Task
from service.scheduling.requests.timing import read_clock
from service.scheduling.transaction import Transaction

# The reports that flowtimes and estimates are taken from.
_TIMED = ("task_started", "task_finished", "task_failed")


class DatedReport(NamedTuple):
    """A report on the pool's clock, with its own time or else that of its receipt."""

    report: Report
    time: float


class Receipt(NamedTuple):
    # For each report in turn, why it changed nothing. None where it was applied.
    ignored: list[IgnoredReason | None]
    place_again: list[Task]


def apply_reports(
    transaction: Transaction,
    batch: Sequence[Report],
    wall_time: float,
    sent_at: float | None = None,
) -> Receipt:
    """Check and apply reports. `sent_at` is the request's time, and that of undated reports."""
    pool = transaction.pool
    clock = RequestClock(pool.now)
    if pool.clock != "virtual":
        clock = read_clock(transaction, wall_time, reading_of(transaction, batch, sent_at))
    dated = dated_reports(batch, clock, sent_at)
    for report, time in dated:
        reports.check(pool, report, time)
    ignored = [apply_report(transaction, each) for each in dated]
    if batch and batch[-1].workflow_id is None:
        # The answer needs nothing of the last report, unless that is about a machine.
        transaction.apply_staged()
    # A repeat lists them too, since the first answer may not have arrived.
    displaced = dict.fromkeys(
        task
        for report in batch
        if report.type in ("machine_restarted", "machine_lost")
        for task in pool.displaced_from(report.machine_id or "")
        if not pool.running[task.workflow_id].ended
    )
    return Receipt(ignored, list(displaced))


def dated_reports(
    batch: Sequence[Report], clock: RequestClock, sent_at: float | None
) -> list[DatedReport]:
    times = [clock.time_of(sent_at if each.time is None else each.time) for each in batch]
    if clock.offsets.engine:
        batch = [_on_pool_clock(report, clock) for report in batch]
    return list(map(DatedReport, batch, times))


def apply_report(
    transaction: Transaction, dated: DatedReport, engine: str | None = None
) -> IgnoredReason | None:
    """Stage the event that a checked report amounts to, or return why it is ignored."""
    transaction.apply_staged()
    if stops := reports.stops_in_a_finished_workflow(transaction.pool, *dated, engine):
        for event in stops:
            transaction.stage(event)
        return None
    verdict = reports.interpret(transaction.pool, *dated, engine)
    if isinstance(verdict, str):
        return verdict
    transaction.stage(verdict)
    return None


def reading_of(transaction: Transaction, batch: Sequence[Report], sent_at: float | None) -> Reading:
    pool, offset = transaction.pool, transaction.engine_offset
    times = [time for report in batch if (time := report.time or report.started_at)]
    timed = [report for report in batch if report.type in _TIMED]
    is_dated = sent_at is not None or all(report.time is not None for report in timed)
    return Reading(
        sent_at or max(times, default=None),
        {"report": is_dated} if timed else {},
        max((reports.seconds_before_cause(pool, each, offset) for each in timed), default=0.0),
        is_sending_time=sent_at is not None,
    )


def _on_pool_clock(report: Report, clock: RequestClock) -> Report:
    return structs.replace(
        report, time=clock.converted(report.time), started_at=clock.converted(report.started_at)
    )
