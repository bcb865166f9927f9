"""Check a request against a pool and say which event it amounts to. Nothing here changes state."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from service.core.clocks import check_deadline
from service.core.dag import Dag
from service.core.errors import ConflictError, InvalidInputError
from service.core.events import (
    Clock,
    MachinesDeclared,
    TaskAssigned,
    TasksAdded,
    WorkflowChanged,
    WorkflowSubmitted,
)
from service.core.limits import (
    MAX_EDGES,
    MAX_MACHINES,
    MAX_POOL_SLOTS,
    REFERENCES_A_TASK,
    require_a_small_enough_workflow,
    require_at_most,
)
from service.core.pool import Pool
from service.core.preview import Outline
from service.core.resources import MAX_RESOURCE_NAMES
from service.core.specs import MachineSpec, TaskSpec
from service.core.task import Task
from service.core.workflow import Workflow

_UNIX_TIME_FROM = 1e9


def refuse_duplicates(ids: Iterable[str], kind: str) -> None:
    for repeated, count in Counter(ids).most_common(1):
        if count > 1:
            raise InvalidInputError(
                f"duplicate_{kind}", f"duplicate {kind} id {repeated!r}; list each {kind} once"
            )


def declare_machines(
    pool: Pool,
    machines: Sequence[MachineSpec],
    clock: Clock | None,
    time: float,
    is_dated: bool = False,
    replaces_all: bool = False,
) -> MachinesDeclared | None:
    """Check a declaration, and return its event, or None if it changes nothing.

    `is_dated` says that `time` is the engine's own, and `replaces_all` that the caller will go on
    to lose every other machine.
    """
    if not machines:
        raise InvalidInputError("no_machines", "there are no machines; give at least one")
    refuse_duplicates((machine.id for machine in machines), "machine")
    staying = [] if replaces_all else [machine.spec for machine in pool.fleet.machines]
    specs = {spec.id: spec for spec in (*staying, *machines)}
    advice = "report the machines that are lost, or use several pools"
    require_at_most(len(specs), MAX_MACHINES, "machines in one pool", advice)
    slots = sum(spec.slots for spec in specs.values())
    require_at_most(slots, MAX_POOL_SLOTS, "slots in one pool", advice)
    names = {name for spec in specs.values() for name, _ in spec.resources}
    require_at_most(len(names), MAX_RESOURCE_NAMES, "resources in one pool", "use labels instead")
    require_clock(pool, clock)

    def is_news(spec: MachineSpec) -> bool:
        known = pool.fleet.by_id.get(spec.id)
        if known and is_dated and time != known.state_since:
            # Even if nothing differs, it tells that the machine was up at that time.
            return time > known.state_since
        return not known or (known.spec, known.state) != (spec, "active")

    changed = tuple(filter(is_news, machines))
    # Our own clock's time must not make an engine's reports about a new machine look old.
    since = time if is_dated or any(spec.id in pool.fleet.by_id for spec in changed) else 0.0
    return MachinesDeclared(pool.clock or clock or "wall", changed, since) if changed else None


def require_clock(pool: Pool, clock: Clock | None) -> None:
    if clock and pool.clock and clock != pool.clock:
        raise ConflictError(
            "clock_conflict",
            f"this pool's clock is {pool.clock!r} and cannot change; "
            f"leave clock out, or use another pool for a {clock} clock",
        )
    if clock == "virtual" and pool.clock is None and pool.now > _UNIX_TIME_FROM:
        raise ConflictError(
            "clock_conflict",
            "this pool's workflows already have wall-clock times; for a virtual clock, use another "
            "pool and POST /machines first",
        )


class Submission(NamedTuple):
    """A workflow as it is sent. Its time is on the engine's clock, and its deadline the pool's."""

    id: str
    dag: Dag
    open: bool = False
    # The machine that was planned for each task.
    plan: dict[str, str] | None = None
    time: float | None = None
    owner: str | None = None
    priority: float = 0.0
    deadline: float | None = None

    def event(self, time: float, engine: str | None = None) -> WorkflowSubmitted:
        for task_id in self.plan.keys() - self.dag.positions.keys() if self.plan else ():
            raise InvalidInputError(
                "invalid_plan",
                f"the plan has a task {task_id!r} that the workflow lacks; plan it again",
            )
        check_deadline(self.deadline, time)
        terms = self.owner, self.priority, self.deadline, engine
        return WorkflowSubmitted(time, self.id, self.dag, self.open, self.plan, None, *terms)


def require_engine(workflow: Workflow | Outline, engine: str) -> None:
    if workflow.engine not in (None, engine):
        name = f"the engine {workflow.engine!r}" if workflow.engine else "an engine without a name"
        raise ConflictError(
            "workflow_of_another_engine",
            f"workflow {workflow.id!r} belongs to {name}; send the same engine, or use a new id",
        )


def require_room(pool: Pool, most_tasks: int, tasks: int, references: int = 0) -> None:
    """Refuse to add unfinished tasks, or their references, past the pool's limits."""
    advice = "wait for work to finish, cancel some, or serve with a higher --max-unfinished-tasks"
    if tasks > 0:
        what = "unfinished tasks in one pool"
        if tasks > most_tasks:
            advice = "send fewer, or serve with a higher --max-unfinished-tasks"
        require_at_most(pool.unfinished_tasks + tasks, most_tasks, what, advice)
    if references > 0:
        what = "parents, inputs, labels, candidates and resources in one pool's running workflows"
        limit = max(MAX_EDGES, REFERENCES_A_TASK * most_tasks)
        require_at_most(pool.reference_count + references, limit, what, advice)


def require_a_repeat(known: Workflow, event: WorkflowSubmitted) -> None:
    """Refuse a different workflow under a known id. Any thread may call it."""
    is_alike = (known.plan, known.owner) == (event.plan, event.owner)
    if not is_alike or not known.first_dag.declares_same_tasks(event.dag):
        raise ConflictError(
            "workflow_conflict",
            f"workflow {known.id!r} already exists with other tasks, or another plan or owner; "
            "use a new id, or POST /tasks to add to an open workflow",
        )


def new_tasks(
    workflow: Workflow | Outline, specs: Sequence[TaskSpec], time: float
) -> TasksAdded | None:
    """Return the event that adds the tasks which the workflow lacks, even if it is closed."""
    refuse_duplicates((spec.id for spec in specs), "task")
    for spec in specs:
        known = workflow.by_id.get(spec.id)
        if known and not known.declared.means_the_same(spec):
            raise ConflictError(
                "task_conflict",
                f"workflow {workflow.id!r} already has a different task {spec.id!r}; use a new id",
            )
    added = [spec for spec in specs if spec.id not in workflow.by_id]
    edges = workflow.edge_count + sum(len(spec.parents) for spec in added)
    require_a_small_enough_workflow(workflow.task_count + len(added), edges)
    return TasksAdded(time, workflow.id, Dag(added, workflow.by_id)) if added else None


def add_tasks(
    workflow: Workflow | Outline, specs: Sequence[TaskSpec], time: float
) -> TasksAdded | None:
    event = new_tasks(workflow, specs, time)
    if event and (not (workflow.open or workflow.lapsed) or workflow.ended == "cancelled"):
        raise ConflictError(
            "workflow_closed",
            f"workflow {workflow.id!r} is closed or cancelled, and takes no more tasks; "
            'submit a workflow with "open": true to add to it later',
        )
    return event


def standing_assignment(task: Task) -> TaskAssigned | None:
    """Return the earlier answer to repeat, or None if the task needs a machine."""
    if not task.placed:
        return None
    answer = task.assignment
    has_moved = answer and task.machine_id not in (None, answer.machine_id)
    if answer and task.outcome != "cancelled" and not has_moved:
        return answer
    raise ConflictError(
        f"task_{task.outcome or 'running'}",
        f"task {task.id!r} of workflow {task.workflow_id!r} was reported {task.status}, "
        "so it needs no machine; to run it again, first send a task_reset event",
    )


def end_abandoned(pool: Pool, now: float, patience: float) -> list[WorkflowChanged]:
    """Return the events that end long-silent workflows. An idle open one only lapses.

    What `/dispatch` has placed may still run, and keeps its room until someone says otherwise.
    """
    return [
        WorkflowChanged(now, w.id, "abandoned" if w.unfinished_tasks or w.on_machines else "lapsed")
        for w in pool.running.values()
        if now > w.quiet_until + patience and (w.engine is None or not w.on_machines)
    ]
