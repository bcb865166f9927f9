"""Applying an engine's reports."""

from collections.abc import Sequence
from typing import NamedTuple

from service.core import reports
from service.core.commands import event_time
from service.core.reports import IgnoredReason, Report
from service.core.task import Task
from service.dispatch.ledger import Ledger


class Receipt(NamedTuple):
    # For each report in turn, why it changed nothing. None where it was applied.
    ignored: list[IgnoredReason | None]
    place_again: list[Task]


def apply_reports(ledger: Ledger, batch: Sequence[Report], wall_time: float) -> Receipt:
    pool = ledger.pool
    times = [event_time(pool, report.time, wall_time) for report in batch]
    for report, time in zip(batch, times, strict=True):
        reports.check(pool, report, time)
    ignored: list[IgnoredReason | None] = []
    for report, time in zip(batch, times, strict=True):
        verdict = reports.interpret(ledger.pool, report, time)
        if isinstance(verdict, str):
            ignored.append(verdict)
        else:
            ignored.append(None)
            is_last = len(ignored) == len(batch) and report.workflow_id is not None
            (ledger.add_last if is_last else ledger.add)(verdict)
    # A repeat lists them too, since the first answer may not have arrived.
    displaced = dict.fromkeys(
        task
        for report in batch
        if report.type in ("machine_restarted", "machine_lost")
        and (machine := ledger.pool.fleet.by_id.get(report.machine_id or ""))
        for task in machine.displaced
        if not task.placed and not task.workflow.ended
    )
    return Receipt(ignored, list(displaced))
