"""Making a pool match an engine's whole state, as after an outage. The engine is right."""

from collections.abc import Collection, Sequence
from math import inf

from msgspec import Struct

from service.core import commands, events
from service.core.commands import Submission
from service.core.dag import Dag
from service.core.errors import ConflictError, InvalidInputError
from service.core.pool import Pool
from service.core.reports import Report, check_gpus, seconds_before_cause
from service.core.skew import Reading
from service.core.specs import MachineSpec
from service.core.task import Task
from service.core.workflow import Workflow
from service.scheduling.requests.task_states import TaskState, differences
from service.scheduling.requests.timing import read_clock
from service.scheduling.transaction import Transaction


class WorkflowState(Struct, omit_defaults=True):
    id: str
    tasks: Sequence[TaskState]
    open: bool = False
    time: float | None = None
    # These count only for a workflow that the pool lacks, so that an operator's changes hold.
    owner: str | None = None
    priority: float = 0.0
    deadline: float | None = None


class EngineState(Struct):
    # None leaves the machines as they are.
    machines: Sequence[MachineSpec] | None
    workflows: Sequence[WorkflowState]
    draining: Collection[str] = ()
    # With a name, other engines' workflows are left as they are.
    engine: str | None = None
    # The same for other owners' workflows. It comes from a team's key.
    owner: str | None = None

    def covers(self, workflow: Workflow) -> bool:
        return self.engine in (None, workflow.engine) and self.owner in (None, workflow.owner)


def put_on_pool_clock(
    transaction: Transaction,
    state: EngineState,
    kind: events.Clock | None,
    given: float | None,
    wall_time: float,
) -> float:
    """Convert the state's times in place, and return the request's own."""
    times = [workflow.time for workflow in state.workflows]
    times += [t.finished_at or t.started_at for w in state.workflows for t in w.tasks]
    latest = given or max(filter(None, times), default=None)
    finishes = (
        Report("task_finished", t.finished_at, w.id, t.spec.id, started_at=t.started_at)
        for w in state.workflows
        for t in w.tasks
        if t.finished_at
    )
    too_early_by = max(
        (
            seconds_before_cause(transaction.pool, each, transaction.engine_offset)
            for each in finishes
        ),
        default=0.0,
    )
    reading = Reading(latest, {"ask": True} if given else {}, too_early_by)
    clock = read_clock(transaction, wall_time, reading, kind or "wall")
    for workflow in state.workflows if clock.offsets.engine else ():
        workflow.time = clock.converted(workflow.time)
        for task in workflow.tasks:
            task.started_at = clock.converted(task.started_at)
            task.finished_at = clock.converted(task.finished_at)
    now = clock.decision_time(given)
    # The skew is known only roughly, so a time that has just passed can seem to lie ahead.
    return now if clock.wall_time is None else max(now, clock.time_of(latest))


def sync(
    transaction: Transaction,
    state: EngineState,
    clock: events.Clock | None,
    now: float,
    abandon_after: float = inf,
) -> list[Task]:
    """Make the pool match the state, and return the ready tasks that have no machine.

    Unlisted machines are lost, and unlisted work is cancelled. A listed workflow counts as heard
    of, and so is not abandoned for a silence of `abandon_after`.
    """
    pool = transaction.pool
    declared = None
    if state.machines is None:
        commands.require_clock(pool, clock)
        machine_ids = {machine.id for machine in pool.fleet.machines}
    else:
        machine_ids = {machine.id for machine in state.machines}
        if state.machines or not pool.clock:
            declared = commands.declare_machines(
                pool, state.machines, clock, now, replaces_all=True
            )
    # A machine that is listed as draining and is so already must not be made active on the way.
    if declared and all(_drains_as_listed(pool, spec, state) for spec in declared.machines):
        declared = None
    commands.refuse_duplicates((workflow.id for workflow in state.workflows), "workflow")
    covered = list(filter(state.covers, pool.running.values()))
    tasks = (task for workflow in state.workflows for task in workflow.tasks)
    unfinished = sum(task.status not in ("finished", "cancelled") for task in tasks)
    transaction.require_room(unfinished - sum(each.unfinished_tasks for each in covered))
    additions = [
        event
        for listed in state.workflows
        if (event := _submission_or_additions(pool, listed, state.engine, now))
    ]
    _check_tasks(state, machine_ids, now)
    listed_ids = {workflow.id for workflow in state.workflows}
    unlisted = [each for each in covered if each.id not in listed_ids]
    added = sum(event.dag.reference_count for event in additions)
    transaction.require_room(0, added - sum(each.reference_count for each in unlisted))

    if declared:
        transaction.apply(declared)
    for event in additions:
        transaction.apply(event)
    for workflow in unlisted:
        # Another engine has yet to stop its tasks, and must be told.
        is_foreign = workflow.engine not in (None, state.engine or "")
        if not (is_foreign and workflow.ended):
            transaction.apply(
                events.WorkflowChanged(now, workflow.id, "cancelled", is_foreign, is_foreign)
            )
    for listed in state.workflows:
        _match_tasks(transaction, listed, now, abandon_after)
        known = pool.running.get(listed.id)
        if known and known.engine is None and state.engine is not None:
            transaction.apply(events.TasksOffered(now, listed.id, state.engine, ()))
    for machine in list(pool.fleet.machines):
        if machine.id not in machine_ids:
            transaction.apply(events.MachineChanged(now, machine.id, "lost"))
        elif machine.id in state.draining and machine.state != "draining":
            transaction.apply(events.MachineChanged(now, machine.id, "draining"))
    running = filter(state.covers, pool.running.values())
    return [
        task
        for workflow in running
        for task in workflow.tasks
        if not task.placed and all(each.outcome == "finished" for each in workflow.parents_of(task))
    ]


def _drains_as_listed(pool: Pool, spec: MachineSpec, state: EngineState) -> bool:
    machine = pool.fleet.by_id.get(spec.id)
    return spec.id in state.draining and bool(
        machine and (machine.spec, machine.state) == (spec, "draining")
    )


def _submission_or_additions(
    pool: Pool, listed: WorkflowState, engine: str | None, now: float
) -> events.WorkflowSubmitted | events.TasksAdded | None:
    specs = [task.spec for task in listed.tasks]
    known = pool.find(listed.id)
    if known is None:
        time = now if listed.time is None else listed.time
        terms = listed.owner, listed.priority, listed.deadline
        return Submission(listed.id, Dag(specs), listed.open, None, None, *terms).event(
            time, engine
        )
    if engine is not None:
        commands.require_engine(known, engine)
    if known.ended == "cancelled" and known.engine is not None:
        # `/dispatch` tells the engine. Its new tasks are added only to hold their machines.
        return commands.new_tasks(known, specs, now)
    if known.ended == "cancelled" and any(
        task.status not in ("finished", "cancelled") or task.spec.id not in known.by_id
        for task in listed.tasks
    ):
        raise ConflictError(
            "workflow_cancelled", f"workflow {listed.id!r} was cancelled; use a new id to run it"
        )
    return commands.new_tasks(known, specs, now)


def _check_tasks(state: EngineState, machine_ids: Collection[str], now: float) -> None:
    for workflow in state.workflows:
        for task in workflow.tasks:
            name = f"task {task.spec.id!r} of workflow {workflow.id!r}"
            if task.status in ("assigned", "running") and task.machine_id not in machine_ids:
                raise InvalidInputError(
                    "unknown_machine",
                    f"{name} is {task.status} on {task.machine_id!r}; give a listed machine's id, "
                    "or without machines one of the pool's",
                )
            check_gpus(task.spec, task.gpus)
            finish = now if task.finished_at is None else task.finished_at
            if not max(workflow.time or 0, task.started_at or 0) <= finish <= now:
                raise InvalidInputError(
                    "invalid_time", f"{name} has times out of order, or after the request's {now}"
                )


def _match_tasks(
    transaction: Transaction, listed: WorkflowState, now: float, abandon_after: float
) -> None:
    pool, states = transaction.pool, {task.spec.id: task for task in listed.tasks}
    workflow = pool.find(listed.id)
    if workflow is None:  # It had ended, and the others' ends have made the pool forget it.
        return
    tasks = [workflow.by_id[task_id] for task_id in states]
    # Running tasks go before queued ones, which keep the order in which they are listed.
    tasks.sort(key=lambda task: states[task.id].status != "running")
    for task in tasks:
        for event in differences(pool, workflow, task, states[task.id], now):
            transaction.apply(event)
    for task in pool.workflow(listed.id).tasks:
        if task.id not in states and (task.machine_id or not task.outcome):
            transaction.apply(events.TaskStopped(now, listed.id, task.id, "cancelled"))
    # Either event also revives an abandoned workflow.
    is_overdue = workflow.id in pool.running and now > workflow.quiet_until + abandon_after
    is_news = workflow.open != listed.open and not workflow.ended
    if workflow.ended == "abandoned" or is_overdue or is_news:
        transaction.apply(
            events.WorkflowChanged(now, listed.id, "opened" if listed.open else "closed")
        )
