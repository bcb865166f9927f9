"""Converts between histories, which record runs, and traces, which describe one workflow."""

from collections.abc import Iterator
from dataclasses import replace

from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.resources import GPU, MEMORY, SLOTS
from service.core.specs import TaskSpec
from simulator_client.files.histories.edges import infer_parents
from simulator_client.files.histories.history import History, Run, TaskRecord
from simulator_client.files.traces.trace import Needs, Trace


def as_traces(history: History, as_one: bool = False) -> Iterator[Trace]:
    """Yield each run as a workflow of its tasks' last attempts, or all the runs `as_one`.

    The first has the history's notes.
    """
    runs = [run for run in history.runs if run.tasks]
    if not runs:
        why = f" ({'; '.join(history.notes)})" if history.notes else ""
        raise InvalidInputError("no_workflows", f"no task in it ran{why}")
    history.fill_in_starts()
    noted = replace(history, notes=[*history.notes])
    noted.note(sum(map(infer_parents, runs)), "edge", "inferred from times and tags")
    retried = sum(len(run.tasks) - len({task.id for task in run.tasks}) for run in runs)
    noted.note(retried, "failed attempt", "left out, being retried")
    labelled = sum(bool(task.labels) for run in runs for task in run.tasks)
    noted.note(labelled, "task", "taken to run anywhere, whatever the partition, queue or label")
    for number, group in enumerate([runs] if as_one else ([run] for run in runs)):
        name = group[0].id if len(runs) > 1 else None
        yield _trace(history, group, [] if number else noted.notes, name)


def _trace(history: History, runs: list[Run], notes: list[str], name: str | None) -> Trace:
    specs, needs, sizes = [], {}, {}
    # Most tasks ask for the same few amounts.
    shared: dict[object, Needs] = {}
    is_declared = any(task.workload is not None for run in runs for task in run.tasks)
    for number, run in enumerate(runs, 1):
        prefix = f"{number}/" if len(runs) > 1 else ""
        last = {task.id: task for task in run.tasks}
        for task in last.values():
            task_id = prefix + task.id
            parents = tuple(prefix + each for each in task.parents or () if each in last)
            seconds = task.workload if is_declared else _runtime(task)
            specs.append(TaskSpec(task_id, seconds, task.type or None, parents))
            if any(amounts := (task.cores, task.memory, task.gpus)):
                named = zip((SLOTS, MEMORY, GPU), amounts, strict=True)
                needs[task_id] = shared.setdefault(amounts, {k: round(n) for k, n in named if n})
            if task.size:
                sizes[task_id] = task.size
    return Trace(
        history.format,
        Dag(specs),
        {},
        notes,
        needs,
        sizes,
        history.machines,
        name=name,
        runs=len(runs),
        has_workloads=is_declared,
    )


def _runtime(task: TaskRecord) -> float | None:
    if task.runtime is not None:
        return task.runtime
    return None if task.start is None else task.seconds


def as_history(trace: Trace, name: str) -> History:
    """Return a workflow file as a history of one run, without times of tasks."""
    if not trace.has_runtimes:
        raise InvalidInputError("no_runtimes", "it has no runtimes, so it is no record of a run")
    tasks = [
        TaskRecord(
            spec.id,
            spec.type or "",
            runtime=spec.workload,
            machine=trace.ran_on.get(spec.id),
            cores=int(needs[SLOTS]) if SLOTS in needs else None,
            memory=needs.get(MEMORY),
            gpus=int(needs.get(GPU, 0)),
            parents=spec.parents,
            size=trace.input_bytes.get(spec.id),
        )
        for spec in trace.dag.specs
        for needs in [trace.needs.get(spec.id, {})]
    ]
    run = Run(name, tasks, flowtime=trace.makespan)
    return History(trace.format, [run], "queue", trace.machines, [*trace.repairs])
