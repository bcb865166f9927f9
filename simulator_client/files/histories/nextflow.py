"""Reads Nextflow's trace files, in the default form and the raw one.

A trace needs `name` or `process`, and `realtime` or `start` and `complete`. It may have any other
fields but `script` and `env`. The type is the process. Cached and unfinished tasks are left out.
Without `cpus`, a process asks for the most cores that it used. `GB` means GiB.
"""

import re
from collections import Counter, defaultdict, deque
from math import ceil
from sys import intern

from raise_client._files import values
from raise_client._files.errors import FileError
from service.core.errors import InvalidInputError
from simulator_client.files.errors import broken
from simulator_client.files.histories import cells
from simulator_client.files.histories.history import History, Run, TaskRecord, require_few_enough
from simulator_client.files.histories.rows import Row, Table, at_line
from simulator_client.files.times import Dates, duration

_OWN_HEADINGS = ("task id", "hash", "native id", "process", "realtime", "peak rss", "exit", "tag")
_COLUMNS = {
    **{name: (name.replace("_", " "),) for name in ("native_id", "peak_rss")},
    **{name: (name,) for name in ("name", "process", "tag", "status", "hostname", "queue")},
    **{name: (name,) for name in ("submit", "start", "complete", "duration", "realtime")},
    **{name: (name,) for name in ("cpus", "memory", "accelerator")},
    "%cpu": ("cpu", "pcpu"),
}
_TIMES = ("submit", "start", "complete")
# The tag is in both, and cells are never quoted.
_FREE_TEXT = ("tag", "name")
_STATUSES = ("COMPLETED", "FAILED", "ABORTED", "CACHED", "NEW", "SUBMITTED", "RUNNING")
_ENDED = _STATUSES[:3]
_NAME = re.compile(r"(.*?) \((.*)\)", re.DOTALL)
# On Kubernetes, starts and ends are rounded to whole seconds.
_ROUNDING = 1.0


def is_nextflow(table: Table) -> bool:
    has_times = table.has(("realtime", "complete")) or table.has(("hash", "duration")) == 2
    is_other = table.has(("workflow", "parents", "type", "machine", "cores"))
    return bool(table.has(_OWN_HEADINGS) >= 2 and has_times and not is_other)


def read_nextflow(table: Table, name: str) -> History:
    """Return the file's runs. Where files were joined, each header starts another."""
    if table.has(("script", "env")):
        raise broken("the fields script and env break its rows; leave them out of trace.fields")
    dates = Dates(lambda: table.cells(_COLUMNS, _TIMES, _FREE_TEXT))
    default_status = "" if table.has(("status",)) else "COMPLETED"
    runs: list[list[TaskRecord]] = [[]]
    counts: Counter[str] = Counter()
    for line, row in table.rows(_COLUMNS, blank=("-",), free_text=_FREE_TEXT):
        if row is None:
            runs.append([])
            continue
        try:
            status = _status(row.get("status", default_status))
            task = _task(row, status, dates) if status in _ENDED else None
        except (FileError, InvalidInputError) as error:
            raise at_line(line, error) from error
        if task is None:
            counts["cached" if status == "CACHED" else "unfinished"] += 1
            continue
        runs[-1].append(task)
        counts["ran"] += 1
        counts["pods"] += row.get("native_id", "").startswith("nf-")
        counts["queued"] += "queue" in row
        require_few_enough(counts["ran"])
    history = History("Nextflow trace", [])
    history.placer = "kubernetes" if counts["pods"] else "batch" if counts["queued"] else "queue"
    runs = [tasks for tasks in runs if tasks]
    for number, tasks in enumerate(runs, 1):
        _tell_retries_from_namesakes(tasks)
        history.runs.append(Run(f"{name}-{number}" if len(runs) > 1 else name, tasks))
    history.note(counts["cached"], "cached task", "left out")
    history.note(counts["unfinished"], "unfinished task", "left out")
    if not table.has(("cpus",)) and _take_cores_from_use([task for run in runs for task in run]):
        history.notes.append("no cpus column, so each process asks for the most cores that it used")
    return history


def _status(text: str) -> str:
    status = text.upper()
    if status not in _STATUSES:
        raise broken(
            f"the status is {status[:40]!r}, and not one of {', '.join(_STATUSES)}; "
            "the row may be cut short, or have a stray separator"
        )
    return status


def _task(row: Row, status: str, dates: Dates) -> TaskRecord | None:
    """Return the attempt, or None if it never ran."""
    submit, start, end = (
        cells.moment(row[column], column, dates) if column in row else None for column in _TIMES
    )
    runtime, whole = _seconds(row, "realtime"), _seconds(row, "duration")
    if end is None and submit is not None and whole is not None:
        end = submit + whole
    elif submit is None and end is not None and whole is not None:
        submit = end - whole
    if runtime is None and (start is None or end is None):
        if status == "COMPLETED" and whole is None:
            raise broken("a completed task has no realtime; the row may be cut short")
        if status != "COMPLETED":
            return None
        runtime = whole
    if end is None and start is not None:
        end = start + (runtime or 0.0)
    if start is None and end is not None:
        start = max(end - (runtime or 0.0), submit or 0.0)
    name = row.get("name") or row.get("process") or ""
    parts = None if "process" in row and "tag" in row else _NAME.fullmatch(name)
    tag = row.get("tag") or (parts and parts[2])
    if not name:
        raise broken("the task has no name; trace.fields must have name or process")
    get = row.get
    return TaskRecord(
        name if "name" in row or not tag else f"{name} ({tag})",
        intern(get("process") or (parts[1] if parts else name)),
        submit,
        start,
        end,
        runtime,
        failed=status != "COMPLETED",
        machine=intern(row["hostname"]) if "hostname" in row else None,
        cores=cells.count(row["cpus"], "cpus") if "cpus" in row else None,
        memory=cells.size(row["memory"], "memory") if "memory" in row else None,
        gpus=cells.count(get("accelerator", "0"), "accelerator"),
        used_cores=cells.number(get("%cpu", "").rstrip("% "), "%cpu") / 100
        if "%cpu" in row
        else None,
        used_memory=cells.size(row["peak_rss"], "peak_rss") if "peak_rss" in row else None,
        tag=intern(tag) if tag else None,
        labels=(intern(row["queue"]),) if "queue" in row else (),
    )


def _seconds(row: Row, column: str) -> float | None:
    """Read a duration. A bare number is in milliseconds."""
    text = row.get(column)
    if text is None:
        return None
    is_bare = text.isdecimal() or values.is_number(text)
    return cells.number(text, column) / 1000 if is_bare else duration(text, column)


def _tell_retries_from_namesakes(tasks: list[TaskRecord]) -> None:
    """Sort the attempts, and give each task its own id. A retry has its failed attempt's name."""
    tasks.sort(key=lambda task: task.submit or task.start or 0.0)
    uses: Counter[str] = Counter()
    failed: defaultdict[str, deque[TaskRecord]] = defaultdict(deque)
    for task in tasks:
        name = task.id
        earlier = failed.get(name)
        if earlier and (task.submit is None or (earlier[0].end or 0.0) <= task.submit + _ROUNDING):
            task.id = earlier.popleft().id
        else:
            uses[name] += 1
            task.id = name if uses[name] == 1 else f"{name} #{uses[name]}"
        if task.failed:
            failed[name].append(task)


def _take_cores_from_use(tasks: list[TaskRecord]) -> bool:
    most: defaultdict[str, float] = defaultdict(float)
    for task in tasks:
        if task.used_cores is not None:
            most[task.type] = max(most[task.type], task.used_cores)
    for task in tasks:
        if task.type in most:
            # A process of one thread often shows a little over 100%.
            task.cores = max(1, ceil(most[task.type] - 0.25))
    return bool(most)
