"""Reads Slurm's accounting, as `sacct -P` prints it.

It needs `JobID`, and `Elapsed` or `Start` and `End`. Jobs that never started or still run are left
out, and any state but `COMPLETED` is a failure. A job arrives when it is `Eligible`, or else at
`Submit`. Its owner is `Account` or `User`. Needs come from `AllocTRES`, or else from `AllocCPUS` or
`ReqCPUS`, `ReqMem` and `AllocGRES`. Steps give only `MaxRSS`.
"""

import re
from collections import Counter
from functools import lru_cache
from itertools import product
from math import ceil, prod
from sys import intern
from typing import NoReturn

from msgspec import structs

from raise_client._files.errors import FileError
from service.core.errors import InvalidInputError
from service.core.limits import MAX_MACHINES
from simulator_client.files.errors import broken
from simulator_client.files.histories import cells
from simulator_client.files.histories.history import History, Run, TaskRecord, require_few_enough
from simulator_client.files.histories.rows import Head, Row, Table, at_line
from simulator_client.files.times import Dates, duration

EXPORT = (
    "sacct -P -a -S START -o JobID,JobName,Account,Partition,Submit,Eligible,Start,End,Elapsed,"
    "State,NodeList,AllocTRES,NTasks,MaxRSS,TotalCPU"
)
_COLUMNS = {
    "JobID": ("jobid", "jobidraw"),
    "JobName": ("jobname",),
    "Account": ("account", "user"),
    "Elapsed": ("elapsedraw", "elapsed"),
    "AllocCPUS": ("alloccpus", "ncpus", "reqcpus"),
    "NTasks": ("ntasks",),
    "NNodes": ("nnodes", "allocnodes"),
    "AllocTRES": ("alloctres", "reqtres"),
    "AllocGRES": ("allocgres", "reqgres"),
    **{name: (name.lower(),) for name in ("Partition", "Submit", "Eligible", "Start", "End")},
    **{name: (name.lower(),) for name in ("State", "NodeList", "ReqMem", "MaxRSS", "TotalCPU")},
}
_OWN_HEADINGS = ("nodelist", "alloccpus", "reqcpus", "ncpus", "reqmem", "alloctres", "maxrss")
_OTHERS_HEADINGS = ("workflow", "type", "parents", "runtime", "machine", "host", "node", "cores")
_TIMES = ("Submit", "Eligible", "Start", "End")
_NO_VALUE = ("Unknown", "None", "None assigned", "INVALID", "(null)", "0?", "n/a")
_BLANK = {form for word in _NO_VALUE for form in (word, word.lower(), word.upper())}
_UNFINISHED = ("PENDING", "RUNNING", "SUSPENDED")
_JOB_ID = re.compile(r"(\d+)([_+][^.]*)?(\..+)?")
_GPUS = re.compile(r"(?:^|,)(?:gres/)?gpu(:[^=,]*?)?[=:](\d+)(?=[,(]|$)")
_HOSTS = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")
# Jobs of one kind are often numbered: `align_17`, or `nf-ALIGN_(sample_1)` from Nextflow.
_NUMBERING = re.compile(r"(?<=.)([_. -]?\(.*\)|[_.-]\d+)$")
_ALIGNED = re.compile(r"^ *JobID\w* +\w.*\n *-{5,} -", re.MULTILINE | re.IGNORECASE)


def is_sacct(table: Table) -> bool:
    is_as_printed = {*_COLUMNS["JobID"]} & {*table.headings} and not table.has(_OTHERS_HEADINGS)
    return bool(table.has(_COLUMNS["JobID"]) and (is_as_printed or table.has(_OWN_HEADINGS)))


def is_aligned(head: Head) -> bool:
    """Say whether the file has the columns that sacct prints for people."""
    return _ALIGNED.search(head.text) is not None


def refuse_aligned() -> NoReturn:
    raise broken(f"sacct cuts its cells short unless it is given -P; export with: {EXPORT}")


def read_sacct(table: Table) -> History:
    """Return a run for each job, or for each array of jobs."""
    found = table.positions(_COLUMNS)
    if "Elapsed" not in found and not {"Start", "End"} <= found.keys():
        raise broken(f"it has neither Elapsed, nor Start and End; export with: {EXPORT}")
    reader = _Reader(Dates(lambda: table.cells(_COLUMNS, _TIMES, ("JobName",))))
    for line, row in table.rows(_COLUMNS, _BLANK, free_text=("JobName",)):
        try:
            if row:
                reader.add(row)
        except (FileError, InvalidInputError) as error:
            raise at_line(line, error) from error
    history, counts = History("Slurm sacct", [*reader.runs.values()], "batch"), reader.counts
    history.has_lasting_ids = True
    for run in history.runs:
        if len(run.tasks) > 1:
            run.tasks.sort(key=lambda task: task.start or 0.0)
    history.note(counts["never started"], "job", "that never started left out")
    history.note(counts["unfinished"], "unfinished job", "left out")
    history.note(counts["repeated"], "repeated row", "left out")
    history.note(counts["wide"], "job", "on several nodes split into a task for each node")
    return history


class _Reader:
    def __init__(self, dates: Dates) -> None:
        self.runs: dict[str, Run] = {}
        self.counts: Counter[str] = Counter()
        self._dates = dates
        # Each job's latest attempt, as a record for each of its nodes.
        self._latest: dict[str, tuple[TaskRecord, ...]] = {}
        self._earlier_starts: set[tuple[str, float | None]] = set()

    def add(self, row: Row) -> None:
        match = _JOB_ID.fullmatch(row.get("JobID", ""))
        if match is None:
            raise broken(f"JobID is {row.get('JobID', '')[:40]!r}, which is no job's id")
        array, element, step = match.groups()
        job_id = array + element if element else array
        if not step:
            self._add_job(row, array, job_id)
        if "MaxRSS" in row:
            used = cells.size(row["MaxRSS"], "MaxRSS")
            if step and step[1:2].isdigit():
                # It is the peak of one process, and `srun` starts up to one for each core.
                used *= self._processes_a_node(row, self._latest.get(job_id, ()))
            for task in self._latest.get(job_id, ()):
                task.used_memory = max(task.used_memory or 0.0, used)

    def _processes_a_node(self, step: Row, job: tuple[TaskRecord, ...]) -> int:
        if "NTasks" not in step:
            return (job[0].cores or 1) if job else 1
        return max(1, ceil(cells.count(step["NTasks"], "NTasks") / max(1, len(job))))

    def _add_job(self, row: Row, array: str, job_id: str) -> None:
        submit, eligible, start, end = (
            cells.moment(row[name], name, self._dates) if name in row else None for name in _TIMES
        )
        elapsed = duration(row["Elapsed"], "Elapsed") if "Elapsed" in row else None
        state, nodes = row.get("State", "").upper(), node_names(row.get("NodeList", ""))
        is_dated = start is not None and end is not None
        if state in _UNFINISHED or (elapsed is None and start is not None and end is None):
            self.counts["never started" if state == "PENDING" else "unfinished"] += 1
            return
        # Older versions give a job that was cancelled in the queue its end as its start.
        is_empty = not (elapsed or nodes or state == "COMPLETED" or (is_dated and start != end))
        if is_empty or (elapsed is None and not is_dated):
            self.counts["never started"] += 1
            return
        if start is None and end is not None:
            start = end - (elapsed or 0.0)
        elif start is not None and elapsed is not None:
            # Times are local, so only Elapsed is right when the clocks change.
            end = start + elapsed
        if earlier := self._latest.get(job_id):
            if start == earlier[0].start or (job_id, start) in self._earlier_starts:
                self.counts["repeated"] += 1
                return
            self._earlier_starts.add((job_id, earlier[0].start))
        width = len(nodes) or max(1, cells.count(row.get("NNodes", "1"), "NNodes"))
        cores, memory, gpus = _needs(
            *(row.get(name) for name in ("AllocCPUS", "ReqMem", "AllocTRES", "AllocGRES")), width
        )
        task = TaskRecord(
            job_id,
            _type_of(row.get("JobName", "job")),
            submit if eligible is None else eligible,
            start,
            end,
            max(0.0, (end or 0.0) - (start or 0.0)) if elapsed is None else elapsed,
            failed=state not in ("COMPLETED", "CD", ""),
            machine=nodes[0] if nodes else None,
            cores=cores,
            memory=memory,
            gpus=gpus,
            parents=(),
            labels=_partition(row.get("Partition")),
        )
        if task.seconds and (busy := duration(row.get("TotalCPU", "0"), "TotalCPU")):
            task.used_cores = busy / task.seconds / width
        self.counts["wide"] += width > 1
        self.counts["tasks"] += width
        require_few_enough(self.counts["tasks"])
        parts: tuple[TaskRecord, ...] = (task,)
        if width > 1:
            parts = tuple(
                structs.replace(task, id=f"{job_id}/{number}", machine=node)
                for number, node in enumerate(nodes or [None] * width, 1)
            )
        self._latest[job_id] = parts
        if array not in self.runs:
            self.runs[array] = Run(array, [], owner=intern(row.get("Account", "")) or None)
        self.runs[array].tasks += parts


@lru_cache(4096)
def _type_of(job_name: str) -> str:
    return intern(_NUMBERING.sub("", job_name[:200]))


@lru_cache(1024)
def _partition(name: str | None) -> tuple[str, ...]:
    return () if name is None or "," in name else (name,)


@lru_cache(4096)
def _needs(
    cpus: str | None, requested: str | None, tres: str | None, gres: str | None, nodes: int
) -> tuple[int | None, float | None, int]:
    """Return the cores, memory and GPUs that a job holds on each of its nodes."""
    held = dict(item.partition("=")[::2] for item in (tres or "").lower().split(","))
    cpus = held.get("cpu", cpus)
    cores = None if cpus is None else cells.count(cpus, "AllocCPUS")
    memory = None
    if "mem" in held:
        memory = cells.size(held["mem"], "AllocTRES", "MiB") / nodes
    elif requested:
        # Before Slurm 21.08 it is for each core (c) or each node (n), and since then for the job.
        each = {"c": (cores or 1) / nodes, "n": 1.0}.get(requested[-1].lower(), 1 / nodes)
        memory = cells.size(requested.rstrip("cnCN"), "ReqMem", "MiB") * each
    # AllocTRES counts a GPU twice: once with its model, and once without.
    listed = _GPUS.findall((tres or "").lower())
    gpus = sum(int(n) for model, n in listed if not model) or sum(int(n) for _, n in listed)
    each_node = ceil(gpus / nodes) or sum(int(n) for _, n in _GPUS.findall((gres or "").lower()))
    return cores and ceil(cores / nodes), memory or None, each_node


@lru_cache(2**14)
def node_names(text: str) -> tuple[str, ...]:
    """Return the names in a list of nodes such as `n[01-03,07],gpu1`."""
    names: list[str] = []
    for host in _HOSTS.findall(text):
        parts = re.split(r"\[(.*?)\]", host.strip())
        choices = [_numbers(part, text) if i % 2 else [part] for i, part in enumerate(parts)]
        if len(names) + prod(map(len, choices)) > MAX_MACHINES:
            raise _bad_nodes(text)
        names += (intern("".join(each)) for each in product(*choices))
    return tuple(names)


def _numbers(ranges: str, text: str) -> list[str]:
    numbers: list[str] = []
    for each in ranges.split(","):
        match = _RANGE.fullmatch(each)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not (match and 0 < len(span) <= MAX_MACHINES - len(numbers)):
            raise _bad_nodes(text)
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _bad_nodes(text: str) -> InvalidInputError:
    return broken(
        f"NodeList is {text[:60]!r}; give up to {MAX_MACHINES:,} nodes, as in n[01-03,07],gpu1"
    )
