"""Reads this service's own JSON: bodies that declare workflows, and answers that describe one.

It reads the body of `POST /workflows`, a list of those, the body of `/dispatch` or `/sync`, and the
answer of `GET /workflows/{id}`. Workloads count as they are, whatever `--reference-speed` is.
Resources beside memory and GPUs, candidates, transfers, plans, priorities and deadlines are
ignored, with a remark.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from sys import intern

from msgspec.structs import replace

from service.core.errors import InvalidInputError
from service.core.resources import GPU, MEMORY, resources_from
from service.core.specs import MachineSpec
from simulator_client.files.errors import broken
from simulator_client.files.histories.api_bodies import (
    Call,
    Machine,
    Task,
    Workflow,
    WorkflowAnswer,
)
from simulator_client.files.histories.history import History, Run, TaskRecord, require_few_enough
from simulator_client.files.histories.shapes import convert
from simulator_client.files.histories.tallies import add_notes


def is_api_json(document: object) -> bool:
    if isinstance(document, dict) and "workflows" in document:
        document = document["workflows"]
    first = document[0] if isinstance(document, list) and document else document
    if not isinstance(first, dict):
        return False
    if "id" in first:
        return "tasks" in first or "submitted_at" in first
    tasks = first.get("tasks")
    return bool(
        isinstance(tasks, list) and tasks and isinstance(tasks[0], dict) and "id" in tasks[0]
    )


def read_api_json(document: object, name: str) -> History:
    """Return a run for each workflow. One without an id is called `name`."""
    call, listed = _parts(document)
    history = History("API JSON", [], machines=_machines(call.machines or []))
    counts: Counter[str] = Counter(
        {"event ignored; only /sync gives times": len(call.events or ())}
    )
    additions: dict[str | None, list[Task]] = {}
    for addition in call.tasks or ():
        additions.setdefault(addition.workflow_id, []).extend(addition.tasks)
    names: set[str] = set()
    attempts = 0
    for place, item in listed:
        workflow = _workflow(item, place)
        run = Run(
            workflow.id or f"{name}{place.removeprefix('workflows')}", [], owner=workflow.owner
        )
        if run.id in names:
            raise broken(f"{place}: the workflow {run.id!r} is listed twice; keep one")
        names.add(run.id)
        if isinstance(workflow, WorkflowAnswer):
            run.arrival = workflow.submitted_at
            counts["task missing from a filtered answer"] += max(
                0, workflow.task_count - len(workflow.tasks)
            )
        else:
            run.arrival = call.time if workflow.time is None else workflow.time
            counts["workflow with a plan, which is ignored"] += bool(workflow.plan)
        has_terms = bool(workflow.priority) or workflow.deadline is not None
        counts["workflow with a priority or a deadline, which is ignored"] += has_terms
        try:
            run.tasks = _records([*workflow.tasks, *additions.pop(workflow.id, ())], counts)
        except InvalidInputError as error:
            raise broken(f"workflow {run.id!r}: {error.detail}") from error
        if isinstance(workflow, WorkflowAnswer) and all(task.end is None for task in run.tasks):
            run.flowtime = workflow.flowtime
        require_few_enough(attempts := attempts + len(run.tasks))
        if run.tasks:
            history.runs.append(run)
        else:
            counts["workflow without tasks left out"] += 1
    counts["task of a workflow that is not listed left out"] = sum(map(len, additions.values()))
    if not history.runs:
        raise broken("its workflows have no tasks, or only cancelled ones")
    add_notes(history, counts)
    return history


def _parts(document: object) -> tuple[Call, list[tuple[str, object]]]:
    """Return what a document has beside its workflows, and each workflow after its place."""
    call, place = Call(), ""
    if isinstance(document, dict) and "workflows" in document:
        call, place = convert(document, Call), "workflows"
        document = convert(document[place], list[object], place)
    if isinstance(document, list):
        return call, [(f"{place}[{index}]", item) for index, item in enumerate(document)]
    return call, [("", document)]


def _workflow(item: object, place: str) -> Workflow | WorkflowAnswer:
    if not (isinstance(item, dict) and "submitted_at" in item):
        return convert(item, Workflow, place)
    if "tasks" not in item:
        raise broken("a listing of workflows has no tasks; save GET /workflows/{id} for each")
    return convert(item, WorkflowAnswer, place)


def _machines(machines: Sequence[Machine]) -> list[MachineSpec]:
    specs: dict[str, MachineSpec] = {}
    for index, each in enumerate(machines):
        if each.id in specs:
            raise broken(f"machines[{index}]: the machine {each.id!r} is listed twice; keep one")
        specs[each.id] = MachineSpec(
            each.id,
            each.speed,
            each.slots,
            tuple(sorted({*(each.labels or ())})),
            each.bandwidth,
            each.available_until,
            resources_from(each.resources or {}, f"machine {each.id!r}"),
            each.kind,
        )
    return [*specs.values()]


def _records(tasks: Sequence[Task], counts: Counter[str]) -> list[TaskRecord]:
    attempts: dict[str, list[TaskRecord]] = {}
    for task in tasks:
        if task.id in attempts:
            raise broken(f"the task {task.id!r} is listed twice; give each its own id")
        declared = _declared(task, counts)
        attempts[task.id] = [*_attempts(task, declared)]
        if task.status == "cancelled":
            counts["task that was cancelled left out"] += not attempts[task.id]
        elif not attempts[task.id] or (attempts[task.id][-1].failed and task.workload is not None):
            attempts[task.id].append(declared)
            counts["task with neither a workload nor times"] += task.workload is None
    graph = {task.id: task.parents or () for task in tasks}
    unknown = sum(parent not in graph for parents in graph.values() for parent in parents)
    counts["edge from an unknown parent dropped"] += unknown
    # A task that is left out passes its parents on to its children.
    stands_for: dict[str, tuple[str, ...]] = {}
    for task_id in _parents_first(graph):
        ids = (each for parent in graph.get(task_id, ()) for each in stands_for[parent])
        parents = tuple(dict.fromkeys(ids))
        stands_for[task_id] = (task_id,) if attempts.get(task_id) else parents
        for attempt in attempts.get(task_id, ()):
            attempt.parents = parents
    return [attempt for each in attempts.values() for attempt in each]


def _parents_first(graph: Mapping[str, Sequence[str]]) -> list[str]:
    try:
        return [*TopologicalSorter(graph).static_order()]
    except CycleError as error:
        cycle = " -> ".join(map(repr, error.args[1]))
        raise broken(f"tasks form a cycle: {cycle}; remove one of these dependencies") from None


def _declared(task: Task, counts: Counter[str]) -> TaskRecord:
    """Return what a task declares, and count what a history cannot hold. No type becomes ""."""
    record = TaskRecord(task.id, intern(task.type or ""), cores=task.slots, workload=task.workload)
    record.labels, record.size = tuple(map(intern, task.labels or ())), task.size
    if task.resources:
        amounts = dict(resources_from(task.resources, f"the task {task.id!r}"))
        record.memory, record.gpus = amounts.pop(MEMORY, None), int(amounts.pop(GPU, 0))
        counts["task with resources beside memory and GPUs, which are ignored"] += bool(amounts)
    if task.inputs:
        counts["task with inputs, whose transfers are ignored"] += 1
        if task.size is None:
            record.size = sum(each.size for each in task.inputs)
    if task.candidates:
        counts["task with candidates, which are ignored"] += 1
    return record


def _attempts(task: Task, declared: TaskRecord) -> Iterator[TaskRecord]:
    """Yield the attempts that have ended: from its history, or else from its own two times."""
    submit = start = None
    for entry in task.history:
        if entry.event in ("offered", "assigned", "queued") and submit is None:
            submit = entry.time
        elif entry.event == "started":
            start = entry.time
        elif entry.event in ("finished", "failed", "cancelled", "reset", "withdrawn"):
            if start is not None and entry.event != "cancelled":
                yield replace(
                    declared,
                    submit=submit if submit is None else min(submit, start),
                    start=start,
                    end=max(start, entry.time),
                    failed=entry.event != "finished",
                    machine=_interned(entry.machine_id or task.machine_id),
                )
            submit = start = None
    if task.history or task.finished_at is None or task.status == "cancelled":
        return
    if task.started_at is not None and task.finished_at < task.started_at:
        raise broken(f"the task {task.id!r} has a finished_at before its started_at")
    machine = _interned(task.machine_id)
    yield replace(declared, start=task.started_at, end=task.finished_at, machine=machine)


def _interned(name: str | None) -> str | None:
    return intern(name) if name else None
