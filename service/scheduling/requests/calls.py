"""One call of `/dispatch`, and the checks that all of it passes before any of it is applied."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from service.core import commands, reports
from service.core.clocks import RequestClock
from service.core.commands import Submission
from service.core.errors import ConflictError
from service.core.events import Clock, MachinesDeclared, TasksAdded, WorkflowSubmitted
from service.core.pool import Pool
from service.core.preview import Preview
from service.core.reports import Report
from service.core.specs import MachineSpec, TaskSpec
from service.scheduling.requests.asks import Ask, describing_events
from service.scheduling.requests.reporting import DatedReport, dated_reports
from service.scheduling.transaction import Transaction


class Addition(NamedTuple):
    """Tasks for an open workflow."""

    workflow_id: str
    specs: Sequence[TaskSpec]
    time: float | None = None


class Call(Struct, frozen=True):
    """All that has happened to one engine. The lists are applied in this order."""

    # An engine that gives no name is "".
    engine: str = ""
    # The cursor of the last answer that the engine acted on.
    after: int | None = None
    clock: Clock | None = None
    machines: Sequence[MachineSpec] = ()
    workflows: Sequence[Submission] = ()
    tasks: Sequence[Addition] = ()
    events: Sequence[Report] = ()
    ready: Sequence[Ask] = ()
    lookahead: float = 0.0
    explain: bool = False
    # When it was sent. It also dates the parts that have no time.
    time: float | None = None


class CheckedCall(NamedTuple):
    first_events: list[MachinesDeclared | WorkflowSubmitted | TasksAdded]
    # One for each of the call's events. None is for a task that came after its workflow's cancel.
    reports: list[DatedReport | None]


def check_call(transaction: Transaction, call: Call, clock: RequestClock) -> CheckedCall:
    """Refuse the call, or return what its machines, workflows, tasks and events amount to."""
    pool, preview = transaction.pool, Preview(transaction.pool)
    require_known_cursor(pool, call)

    def time_of(given: float | None) -> float:
        return clock.time_of(call.time if given is None else given)

    declared = _declaration(pool, call, time_of(None))
    growth: list[WorkflowSubmitted | TasksAdded] = []
    commands.refuse_duplicates((each.id for each in call.workflows), "workflow")
    for submission in call.workflows:
        event = submission.event(time_of(submission.time), call.engine)
        if known := pool.find(submission.id):
            commands.require_engine(known, call.engine)
            commands.require_a_repeat(known, event)
        else:
            growth.append(event)
            preview.show(event)
    for workflow_id, specs, time in call.tasks:
        commands.require_engine(workflow := preview.workflow(workflow_id), call.engine)
        # A refusal would keep the engine from ever hearing of an operator's cancel.
        if workflow.ended != "cancelled" and (
            added := commands.add_tasks(workflow, specs, time_of(time))
        ):
            growth.append(added)
            preview.show(added)
    dated = _checked_reports(pool, preview, call, clock)
    for ask in call.ready:
        if outline := preview.find(ask.workflow_id or ask.task_id):
            commands.require_engine(outline, call.engine)
    asks = [ask for ask in call.ready if not came_after_cancel(preview, ask)]
    transaction.require_room_for([*growth, *describing_events(preview, asks, 0.0)])
    return CheckedCall([declared, *growth] if declared else [*growth], dated)


def require_known_cursor(pool: Pool, call: Call) -> None:
    if call.after is not None and call.after > pool.notices.count:
        raise ConflictError(
            "unknown_cursor",
            f"after is {call.after}, but this pool's cursor is only {pool.notices.count}, so it is "
            "another pool or has lost its state; POST /sync, and then call without after",
        )


def came_after_cancel(workflows: Pool | Preview, about: Ask | Report) -> bool:
    """Say whether it is about a task that its workflow never got, having been cancelled."""
    if about.task_id is None:
        return False
    workflow = workflows.find(about.workflow_id or about.task_id)
    return bool(workflow and workflow.ended == "cancelled" and about.task_id not in workflow.by_id)


def _declaration(pool: Pool, call: Call, time: float) -> MachinesDeclared | None:
    if call.machines:
        return commands.declare_machines(
            pool, call.machines, call.clock, time, call.time is not None
        )
    commands.require_clock(pool, call.clock)
    return MachinesDeclared(call.clock, ()) if call.clock and not pool.clock else None


def _checked_reports(
    pool: Pool, preview: Preview, call: Call, clock: RequestClock
) -> list[DatedReport | None]:
    declared_ids = {machine.id for machine in call.machines}
    checked: list[DatedReport | None] = []
    for report, time in dated_reports(call.events, clock, call.time):
        if came_after_cancel(preview, report):
            checked.append(None)
            continue
        if report.machine_id not in declared_ids:
            reports.check_machine(pool, report, time)
        if report.workflow_id is not None:
            reports.check_work(workflow := preview.workflow(report.workflow_id), report, time)
            if report.type == "workflow_closed":
                workflow.open = workflow.lapsed = False
            elif report.type == "workflow_cancelled":
                workflow.ended = "cancelled"
        checked.append(DatedReport(report, time))
    return checked
