"""Turns the jobs of one invocation into tasks, under the names that the plugin gives them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from sys import intern

from raise_client._engines.snakemake_jobs import amounts_in, numbers_in
from service.core.resources import GPU, MAX_AMOUNT, MAX_GPUS, MEMORY
from simulator_client.files.histories.history import TaskRecord
from simulator_client.files.histories.snakemake_jobs import Invocation, Job

# A time that a log has rounded down is this much too early, on average.
_HALF_SECOND = 0.5


def tasks_of(invocation: Invocation, sizes: Mapping[str, int | None]) -> list[TaskRecord]:
    """Return a record for each attempt that ended. A group of jobs counts as one job."""
    producers: dict[str, TaskRecord] = {}
    # The first attempt of each logged job, by its number.
    firsts: dict[int, TaskRecord] = {}
    latest: dict[str, TaskRecord] = {}
    tasks: list[TaskRecord] = []
    for jobs in _units(invocation.jobs):
        task = _task(jobs, invocation)
        number = min((job.number for job in jobs if job.number is not None), default=None)
        products = {name for job in jobs for name in (*job.outputs, *job.logs)}
        inputs = dict.fromkeys(name for job in jobs for name in job.inputs if name not in products)
        if number is not None and number in firsts:
            task.id, task.parents = firsts[number].id, firsts[number].parents
        else:
            task.id += f"#{len(tasks)}" if task.id in latest else ""
            found = filter(None, (_producer(name, producers) for name in inputs))
            # One that still ran when this task began wrote to a pipe.
            began = (task.start or task.end or 0.0) + _HALF_SECOND
            ids = (each.id for each in found if task.submit or (each.end or 0.0) <= began)
            task.parents = tuple(dict.fromkeys(ids))
            if number is not None:
                firsts[number] = task
        before = [latest[name] for name in (task.id, *(task.parents or ())) if name in latest]
        _settle_times(task, jobs, before, invocation.arrival)
        if task.size is None and all(job.has_metadata for job in jobs):
            known = [sizes[name] for name in inputs]
            task.size = None if None in known else float(sum(filter(None, known)))
        latest[task.id] = task
        producers.update(dict.fromkeys(products, task))
        tasks.append(task)
    return tasks


def _units(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Yield each job, or each group, that ended and did more than name targets."""
    units: dict[object, list[Job]] = {}
    for job in jobs:
        units.setdefault(job if job.group is None else job.group, []).append(job)
    for unit in units.values():
        if all(job.end is not None for job in unit) and not all(map(_names_targets, unit)):
            yield unit


def _names_targets(job: Job) -> bool:
    """Say whether a job did nothing, as `rule all` does."""
    if job.outputs or job.logs or job.benchmark or job.failed or not job.is_local:
        return False
    return (job.end or 0.0) - (job.submit or 0.0) <= 1


def _producer(path: str, producers: Mapping[str, TaskRecord]) -> TaskRecord | None:
    """Return the task that wrote a file, or a directory that the file is in."""
    while path and path not in producers:
        path = path.rpartition("/")[0]
    return producers.get(path)


def _task(jobs: Sequence[Job], invocation: Invocation) -> TaskRecord:
    first = min(jobs, key=lambda job: (job.rule, job.wildcards or ""))
    # Without its wildcards, an output tells a job from the others of its rule.
    detail = first.wildcards or (first.outputs[0] if first.outputs and not first.number else None)
    name = f"{first.rule}[{detail}]" if detail else first.rule
    task = TaskRecord(
        name if first.group is None else f"group:{name}",
        intern("+".join(sorted({job.rule for job in jobs}))),
        first.submit,
        min((job.start for job in jobs if job.start), default=None),
        max(job.end or 0.0 for job in jobs),
        failed=any(job.failed for job in jobs),
        machine=invocation.host if invocation.executor == "local" else None,
        tag=first.wildcards or None,
        size=first.size if len(jobs) == 1 else None,
    )
    # A group runs level by level, and asks for what its widest level needs.
    levels = _levels(jobs)
    if all(job.runtime is not None for job in jobs):
        task.runtime = sum(max(job.runtime or 0.0 for job in level) for level in levels)
    for level in levels:
        needs = [_needs(job, invocation.executor == "slurm") for job in level]
        cores, memory, gpus = map(sum, zip(*needs, strict=True))
        task.cores = max(int(cores), task.cores or 0) or None
        task.memory = max(min(memory, MAX_AMOUNT), task.memory or 0) or None
        task.gpus = max(int(min(gpus, MAX_GPUS)), task.gpus)
    if len(jobs) == 1:
        task.used_cores, task.used_memory = first.used_cores, first.used_memory
    return task


def _levels(jobs: Sequence[Job]) -> list[list[Job]]:
    if len(jobs) == 1:
        return [[*jobs]]
    producers = {name: job for job in jobs for name in job.outputs}
    graph = {job: {producers[name] for name in producers.keys() & job.inputs} for job in jobs}
    depths: dict[Job, int] = {}
    levels: defaultdict[int, list[Job]] = defaultdict(list)
    try:
        for job in TopologicalSorter(graph).static_order():
            # The two ends of a pipe run together.
            steps = (depths[each] + {*each.pipes}.isdisjoint(job.inputs) for each in graph[job])
            depths[job] = max(steps, default=0)
            levels[depths[job]].append(job)
    except CycleError:
        return [[job] for job in jobs]
    return [*levels.values()]


def _needs(job: Job, is_slurm: bool) -> tuple[float, float, float]:
    """Return the cores, memory and GPUs that a job asked for. Slurm's megabyte is a MiB."""
    cores: float = job.threads or 0
    if not job.resources:
        return cores, 0.0, 0.0
    amounts = amounts_in(job.resources, 2**20 if is_slurm else 1e6)
    if is_slurm:
        numbers = numbers_in(job.resources)
        cores = numbers.get("cpus_per_task", cores) * numbers.get("tasks", 1)
        if "mem_mb_per_cpu" in numbers:
            amounts[MEMORY] = numbers["mem_mb_per_cpu"] * 2**20 * cores
    return min(cores, MAX_AMOUNT), amounts.get(MEMORY, 0.0), amounts.get(GPU, 0.0)


def _settle_times(
    task: TaskRecord, jobs: Sequence[Job], before: Sequence[TaskRecord], arrival: float | None
) -> None:
    """Replace a log's whole seconds with the likeliest times that follow those `before` it."""
    end = (task.end or 0.0) + (0.0 if any(job.has_metadata for job in jobs) else _HALF_SECOND)
    if task.start is not None:
        task.submit = task.start
    elif task.submit is not None:
        ready = max([arrival or 0.0, *(each.end or 0.0 for each in before)])
        task.submit = ready if ready >= task.submit else task.submit + _HALF_SECOND
        task.submit = min(task.submit, end - (task.runtime or 0.0))
        if all(job.is_local for job in jobs):
            task.start = task.submit
    task.end = end
    if task.submit is not None:
        for each in before:
            each.end = min(each.end or 0.0, task.submit)
            each.start = each.start and min(each.start, each.end)
            each.submit = each.submit and min(each.submit, each.end)
