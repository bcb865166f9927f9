"""`/dispatch`: takes in all that has happened, and runs a cycle over the waiting line."""

from collections import defaultdict
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from msgspec import structs

from service.core.clocks import RequestClock
from service.core.errors import ConflictError
from service.core.events import CancelsConfirmed, EngineHeard, TasksOffered
from service.core.placement import PlacementContext
from service.core.pool import Pool
from service.core.reports import IgnoredReason
from service.core.task import Task, TaskKey
from service.policies.base import Policy
from service.policies.dispatch_rule import DISPATCHING
from service.scheduling.cycle import Placed, Step, run_cycle
from service.scheduling.filters import NoMachineFitsError, apply_filters, suitable_machines
from service.scheduling.permit.line import LinePermit
from service.scheduling.presence import Presence
from service.scheduling.requests.asks import Ask, describing_events, look_up, revision
from service.scheduling.requests.calls import Call, came_after_cancel, check_call
from service.scheduling.requests.reporting import DatedReport, apply_report, reading_of
from service.scheduling.requests.timing import read_clock, standing_clock
from service.scheduling.shortlist import line_in_order
from service.scheduling.transaction import Transaction

_OF_AN_ATTEMPT = ("task_queued", "task_started", "task_failed")


class Answer(NamedTuple):
    """What an engine is told. Only the assignments that this call made have a `decision`."""

    assignments: list[Placed]
    cursor: int
    ask_again_by: float | None
    unplaceable: list[tuple[Task, ConflictError]]
    place_again: list[TaskKey]
    cancel: list[TaskKey]
    # For each of the call's events, why it changed nothing. None where it was applied.
    ignored: Sequence[IgnoredReason | None] = ()

    @property
    def is_empty(self) -> bool:
        return not (self.assignments or self.unplaceable or self.place_again or self.cancel)


def dispatch(transaction: Transaction, policy: Policy, call: Call, wall_time: float) -> Answer:
    """Apply the whole call or none of it, and answer with all that the engine must do."""
    clock = _read_clock(transaction, call, wall_time)
    checked = check_call(transaction, call, clock)
    for event in checked.first_events:
        transaction.apply(event)
    ignored = [_apply(transaction, call, each) if each else "stale" for each in checked.reports]
    transaction.apply_staged()
    now = max(transaction.pool.now, clock.decision_time(call.time))
    refused, cancelled = _offer(transaction, call, now)
    _confirm_cancels(transaction, call)
    answer = _answer(transaction, policy, call, now)
    cancel = list(dict.fromkeys(answer.cancel + cancelled))
    return answer._replace(unplaceable=refused, cancel=cancel, ignored=ignored)


def poll(transaction: Transaction, policy: Policy, call: Call, wall_time: float) -> Answer:
    """Answer a call again, as of now. `dispatch` has applied it already."""
    clock = standing_clock(transaction.pool, wall_time)
    now = clock.decision_time(call.time if clock.wall_time is None else None)
    return _answer(transaction, policy, call, now)


def dry_run(pool: Pool, policy: Policy, presence: Presence, now: float) -> tuple[Step, LinePermit]:
    """Run a cycle over the line in no engine's call. It places nothing, and changes nothing."""
    permit = LinePermit(pool, now, presence, None)
    return _run_line(Transaction(pool), policy, permit), permit


def _run_line(
    transaction: Transaction, policy: Policy, permit: LinePermit, explain: bool = False
) -> Step:
    policy = policy.for_waiting(DISPATCHING, transaction.pool, permit.now)
    turns = line_in_order(transaction.pool, policy, permit)
    return run_cycle(transaction, policy, turns, permit, explain)


def _read_clock(transaction: Transaction, call: Call, wall_time: float) -> RequestClock:
    pool = transaction.pool
    if (pool.clock or call.clock) == "virtual":
        return RequestClock(pool.now)
    reading = reading_of(transaction, call.events, call.time)
    dated = {**reading.dated, "ask": call.time is not None}
    if call.workflows:
        dated["submit"] = call.time is not None or all(w.time is not None for w in call.workflows)
    kind = call.clock or ("wall" if call.machines else None)
    return read_clock(transaction, wall_time, reading._replace(dated=dated), kind)


def _apply(transaction: Transaction, call: Call, dated: DatedReport) -> IgnoredReason | None:
    """Apply a report, and where it could be about either of two attempts, go by the cursor.

    That is so if it names no assignment, and has the very time at which the last attempt ended.
    It is also so if it has no time of its own, since a call that is sent again dates it anew.
    """
    transaction.apply_staged()
    pool, (report, time) = transaction.pool, dated
    workflow = pool.running.get(report.workflow_id or "")
    task = workflow.by_id.get(report.task_id or "") if workflow else None
    is_unnamed = report.type in _OF_AN_ATTEMPT and report.assignment_id is None
    if task and is_unnamed and task.voided_at > -inf and call.after is not None:
        latest = task.assignment if task.machine_id else None
        is_unheard, is_tied = pool.notices.is_unheard(task.key, call.after), time == task.voided_at
        if (is_tied and task.offer) or (is_unheard and (is_tied or report.time is None)):
            return "repeat"
        if is_tied and latest and latest.dispatched:
            dated = DatedReport(structs.replace(report, assignment_id=latest.assignment_id), time)
    return apply_report(transaction, dated, call.engine)


def _offer(
    transaction: Transaction, call: Call, now: float
) -> tuple[list[tuple[Task, ConflictError]], list[TaskKey]]:
    """Put the ready tasks in the line. Return those that are refused, and those cancelled."""
    pool = transaction.pool
    distinct = {(ask.workflow_id or ask.task_id, ask.task_id): ask for ask in call.ready}
    cancelled = [key for key, ask in distinct.items() if came_after_cancel(pool, ask)]
    for key in cancelled:
        del distinct[key]
    for event in describing_events(pool, list(distinct.values()), now):
        transaction.apply(event)
    offers: defaultdict[tuple[str, float], list[str]] = defaultdict(list)
    refused: list[tuple[Task, ConflictError]] = []
    waiting: list[Ask] = []
    for ask in distinct.values():
        task = look_up(pool, ask).task
        if task.outcome == "cancelled":
            cancelled.append(task.key)
        elif not task.placed:
            waiting.append(ask)
            if revised := revision(task, ask, now):
                transaction.apply(revised)
            if task.offer is None or task.offer.priority != ask.priority:
                offers[task.workflow_id, ask.priority].append(task.id)
        elif not (task.assignment and task.assignment.dispatched):
            # Otherwise this is a call that was sent again, and the cursor lists the assignment.
            refused.append((task, _placed_already(task)))
    for (workflow_id, priority), ids in offers.items():
        transaction.apply(TasksOffered(now, workflow_id, call.engine, tuple(ids), priority))
    return refused + _unplaceable(pool, waiting, now), cancelled


def _placed_already(task: Task) -> ConflictError:
    return ConflictError(
        f"task_{task.outcome or 'running'}",
        f"task {task.id!r} of workflow {task.workflow_id!r} is {task.status} already, and does not "
        "join the line; to run it again, first send a task_reset event",
    )


def _unplaceable(pool: Pool, asks: list[Ask], now: float) -> list[tuple[Task, ConflictError]]:
    refused: list[tuple[Task, ConflictError]] = []
    for ask in asks:
        table, (workflow, task, _) = pool.forecast.table(now), look_up(pool, ask)
        if table.available_until is not None or not suitable_machines(table, task.spec.need).any():
            try:
                apply_filters(PlacementContext(pool, workflow, task, now))
            except NoMachineFitsError as refusal:
                refused.append((task, refusal.with_traceback(None)))
    return refused


def _confirm_cancels(transaction: Transaction, call: Call) -> None:
    """Drop the cancels that the engine has seen, of tasks that hold no machine."""
    pool = transaction.pool
    if not (standing := pool.notices.standing(call.engine, "cancel")):
        return
    reported = {(e.workflow_id, e.task_id) for e in call.events if e.type.endswith("_cancelled")}
    confirmed = [
        key
        for key, number in standing.items()
        if number <= (call.after or 0) or key in reported or (key[0], None) in reported
        if key[0] not in pool.running or not pool.running[key[0]].by_id[key[1]].machine_id
    ]
    if confirmed:
        transaction.apply(CancelsConfirmed(tuple(confirmed)))


def _answer(transaction: Transaction, policy: Policy, call: Call, now: float) -> Answer:
    pool, engine, presence = transaction.pool, call.engine, transaction.presence
    presence.note_call(engine, now)
    if presence.is_renewal_due(engine, now):
        half_gone = now - presence.abandon_after / 2
        if any(each.quiet_until < half_gone for each in pool.line.workflows_of(engine)):
            transaction.apply(EngineHeard(now, engine))
    new: dict[TaskKey, Placed] = {}
    ask_again_by = None
    if engine in pool.line.engines:
        permit = LinePermit(pool, now, presence, engine, call.lookahead)
        step = _run_line(transaction, policy, permit, call.explain)
        new = {(each.assignment.workflow_id, each.assignment.task_id): each for each in step.placed}
        ask_again_by = permit.ask_again_by(step.deferred)
    notices, after = pool.notices, call.after or 0
    assignments = [
        new.get(key) or _repeated(pool, key) for key in notices.since(engine, "assignment", after)
    ]
    place_again = notices.since(engine, "place_again", after)
    cancel = notices.since(engine, "cancel", after)
    return Answer(assignments, notices.count, ask_again_by, [], place_again, cancel)


def _repeated(pool: Pool, key: TaskKey) -> Placed:
    assignment = pool.running[key[0]].by_id[key[1]].assignment
    assert assignment
    return Placed(assignment)
