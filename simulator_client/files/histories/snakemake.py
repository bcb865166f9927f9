"""Reads the history in a working folder of Snakemake: metadata, logs and benchmark files.

Each log is a run, the type is the rule, and edges come from files. A group or a pipe is one task.
The size is from `--benchmark-extended`, or else the inputs' sizes now. A remote job records no host
and no start, so without a benchmark its time in the queue counts as running, and is not taught.
Without logs, failures cannot be seen.
"""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from raise_client._engines.snakemake_jobs import amounts_in
from service.core.resources import GPU, MAX_AMOUNT, MAX_GPUS, MEMORY, resources_from
from service.core.specs import MAX_SLOTS, MachineSpec
from simulator_client.files.errors import broken
from simulator_client.files.histories.history import History, Run, require_few_enough
from simulator_client.files.histories.snakemake_benchmarks import add_benchmarks
from simulator_client.files.histories.snakemake_invocations import join
from simulator_client.files.histories.snakemake_jobs import Invocation
from simulator_client.files.histories.snakemake_logs import SUFFIX, read_log
from simulator_client.files.histories.snakemake_metadata import DATABASE, Metadata
from simulator_client.files.histories.snakemake_tasks import tasks_of
from simulator_client.files.histories.tallies import add_notes

_FOLDER = ".snakemake"


def workdir_of(path: Path) -> Path | None:
    """Return the working folder that `path` is, or whose `.snakemake` or metadata it is."""
    if path.name in ("", ".."):
        path = Path(os.path.abspath(path))
    if path.name in ("metadata", DATABASE) and path.absolute().parent.name == _FOLDER:
        path = path.absolute().parent if path.parent.name == "" else path.parent
    if path.name == _FOLDER:
        path = path.parent
    folder = os.path.join(path, _FOLDER)
    if not os.path.isdir(folder):
        return None
    # With a database elsewhere, or with `--drop-metadata`, the logs are all that there is.
    has_record = any(os.path.exists(f"{folder}/{name}") for name in ("metadata", DATABASE, "log"))
    return path if has_record else None


def read_snakemake(workdir: Path) -> History:
    """Return a run for each invocation in which a job ended."""
    metadata, logged = Metadata(workdir / _FOLDER), []
    attempts = 0
    for path in sorted((workdir / _FOLDER / "log").glob(f"[!.]*{SUFFIX}")):
        if path.is_file():
            logged.append(read_log(path))
            require_few_enough(attempts := attempts + len(logged[-1].jobs))
    invocations = join(logged, metadata.jobs)
    metadata.jobs.clear()
    counts, jobs = metadata.damaged.copy(), [job for each in invocations for job in each.jobs]
    require_few_enough(len(jobs))
    add_benchmarks(workdir, jobs, counts)
    unfinished = [job for job in jobs if job.end is None]
    unlogged = metadata.incomplete - {output for job in unfinished for output in job.outputs}
    counts["job that never ended left out"] += len(unfinished)
    counts["output of a job that never ended left out"] += len(unlogged)
    history, sizes = History("Snakemake", []), _Sizes(workdir)
    for each in invocations:
        if tasks := tasks_of(each, sizes):
            name = f"{Path(os.path.abspath(workdir)).name}/{each.name}"
            history.runs.append(Run(name, tasks, each.arrival, each.user))
            counts["run without a log, told from others by pauses"] += each.arrival is None
    if not history.runs:
        damage = "; some metadata is damaged" if metadata.damaged else ""
        raise broken(f"{_FOLDER} records no job that has ended{damage}")
    _describe_machines(history, invocations)
    _count_unknown_times(history, counts)
    add_notes(history, counts)
    return history


class _Sizes(dict[str, int | None]):
    """The sizes that files have now. One that is gone has None."""

    def __init__(self, workdir: Path) -> None:
        self._workdir = os.fspath(workdir)

    def __missing__(self, name: str) -> int | None:
        try:
            self[name] = os.path.getsize(os.path.join(self._workdir, name))
        except (OSError, ValueError):
            self[name] = None
        return self[name]


def _describe_machines(history: History, invocations: Sequence[Invocation]) -> None:
    """Set what placed the jobs. If all ran locally, the machines are the hosts at their limits."""
    executors = {each.executor for each in invocations}
    lacks_starts = any(task.start is None for run in history.runs for task in run.tasks)
    if "kubernetes" in executors:
        history.placer = "kubernetes"
    elif executors - {"local", None} or (None in executors and lacks_starts):
        history.placer = "batch"
    if executors != {"local"}:
        return
    hosts: dict[str, Invocation] = {}
    for each in invocations:
        widest = hosts.setdefault(each.host or "local", each)
        if (each.cores or 0) >= (widest.cores or 0):
            hosts[each.host or "local"] = each
    for host, each in hosts.items():
        amounts = amounts_in(each.resources)
        limits = {MEMORY: MAX_AMOUNT, GPU: MAX_GPUS}
        has = {name: min(amounts.get(name, 0), limit) for name, limit in limits.items()}
        slots = min(each.cores or 1, MAX_SLOTS)
        history.machines.append(MachineSpec(host, slots=slots, resources=resources_from(has)))


def _count_unknown_times(history: History, counts: Counter[str]) -> None:
    for run in history.runs:
        for task in run.tasks:
            if task.start is None and task.runtime is None:
                counts[
                    "job without a benchmark, whose run time and queue time cannot be told apart"
                ] += 1
            elif task.start is None:
                counts[
                    "job timed by a benchmark, which leaves out Snakemake's start on the node"
                ] += 1
