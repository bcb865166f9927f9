"""Reads a plain CSV with a row for each task, for engines that have no reader of their own."""

import re
from collections import Counter, defaultdict
from collections.abc import Container
from sys import intern

from raise_client._files.amounts import BYTE_UNITS
from raise_client._files.errors import FileError
from raise_client._files.machines import TOTALS
from service.core.errors import InvalidInputError
from simulator_client.files.errors import broken
from simulator_client.files.histories import cells
from simulator_client.files.histories.history import History, Run, TaskRecord, require_few_enough
from simulator_client.files.histories.rows import Row, Table, at_line
from simulator_client.files.times import Dates, duration, may_be_spreadsheet_days

# The units that a heading may end in.
_SECONDS_IN = {"": 1.0, "s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 0.001}
_SECONDS_IN |= {"min": 60.0, "minutes": 60.0, "h": 3600.0, "hours": 3600.0}
_BYTE_UNITS = {"": None, **{unit.lower(): unit for unit in BYTE_UNITS}}


def _with_units(
    names: tuple[str, ...], units: dict[str, float] | dict[str, str | None]
) -> list[str]:
    return [f"{name} {unit}".strip() for name in names for unit in units]


def _moments(*names: str) -> list[str]:
    return [f"{name}{end}" for name in names for end in ("", " time", " at", " date", " s")]


_COLUMNS = {
    "workflow": ("workflow", "workflow id", "run", "run id", "pipeline"),
    "task": ("task", "task id", "id", "job id", "job", "task name", "name"),
    "type": ("type", "task type", "process", "rule", "step"),
    "parents": ("parents", "parent", "depends on", "dependencies"),
    "owner": ("owner", "team", "account", "user"),
    "submit": _moments("submit", "submitted", "queued"),
    "start": _moments("start", "started"),
    "end": _moments("end", "ended", "finish", "finished", "complete", "completed"),
    "runtime": _with_units(("runtime", "run time", "duration", "elapsed"), _SECONDS_IN),
    "status": ("status", "state"),
    "machine": ("machine", "machine id", "node", "host", "hostname", "worker"),
    "cores": ("cores", "cpus", "slots", "threads"),
    "memory": _with_units(("memory", "mem"), _BYTE_UNITS),
    "gpus": ("gpus", "gpu"),
    "used cores": ("used cores", "cores used"),
    "used memory": _with_units(("used memory", "memory used", "peak memory"), _BYTE_UNITS),
    "size": ("size", "input bytes"),
    "tag": ("tag", "sample"),
}
_TIMES = ("submit", "start", "end")
_FAILURE = re.compile(
    r"fail|err|abort|kill|cancel|time.?out|timed|oom|out.of|lost|preempt|retr|^-?[1-9]\d*$",
    re.IGNORECASE,
)
_NEVER_ENDED = ("cached", "skipped", "pending", "queued", "running")
_BETWEEN_PARENTS = re.compile(r"\s*[,;|]\s*")
_NUMBERING = re.compile(r"(?<=.)[_ .-]?\d{1,20}$")


def is_task_csv(table: Table) -> bool:
    def has(column: str) -> bool:
        return bool(table.has(_COLUMNS[column]))

    return (has("task") or has("type")) and (has("runtime") or (has("start") and has("end")))


def read_task_csv(table: Table, name: str) -> History:
    """Return a run for each workflow. Without that column, the file is one workflow."""
    headings = {column: table.headings[i] for column, i in table.positions(_COLUMNS).items()}
    # The last word of each column's heading, as this module spells it.
    units = {
        column: next(name for name in _COLUMNS[column] if table.has([name])).rpartition(" ")[2]
        for column in headings
    }
    dates = Dates(lambda: table.cells(_COLUMNS, _TIMES))
    runs: dict[str, Run] = {}
    # By workflow, the tasks that did not run, with their parents.
    left_out: defaultdict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)
    counts: Counter[str] = Counter()
    for line, row in table.rows(_COLUMNS, blank=("-", "NA", "N/A", "n/a", "NaN", "null", "NULL")):
        if row is None:
            continue
        workflow = row.get("workflow", name)
        if row.get("status", "").lower() in _NEVER_ENDED:
            left_out[workflow][row.get("task", "")] = _parents(row)
            counts["never ended"] += 1
            continue
        try:
            task = _task(row, units, dates, line)
        except (FileError, InvalidInputError) as error:
            raise at_line(line, error) from error
        if workflow not in runs:
            runs[workflow] = Run(workflow, [], owner=row.get("owner"))
        runs[workflow].tasks.append(task)
        counts["tasks"] += 1
        counts["days"] += may_be_spreadsheet_days(task.start or 0.0)
        require_few_enough(counts["tasks"])
    history = History("CSV of tasks", [*runs.values()])
    for run in history.runs:
        _check(run, left_out.get(run.id, {}))
    history.note(counts["never ended"], "task", "that did not run to an end left out")
    if counts["days"] and counts["days"] == counts["tasks"]:
        raise broken(
            "its times are ambiguous: they may be seconds, or a spreadsheet's count of days; "
            "write dates such as 2026-01-31 14:05:00, or seconds from 0"
        )
    if ignored := [each for each in table.headings if each and each not in headings.values()]:
        history.notes.append(f"ignored the columns {', '.join(map(repr, ignored))}")
    return history


def _task(row: Row, units: dict[str, str], dates: Dates, line: int) -> TaskRecord:
    submit, start, end = (
        cells.moment(row[name], f"the {name}", dates, may_count_from_zero=True)
        if name in row
        else None
        for name in _TIMES
    )
    runtime = None
    if text := row.get("runtime"):
        runtime = duration(text, "the runtime")
        if text.count(":") == 1 and _SECONDS_IN.get(units["runtime"]) == 3600:
            raise broken(f"the runtime {text} is ambiguous; write hours as 1.5 or as 1:30:00")
        if text[-1].isdigit() and ":" not in text:
            runtime *= _SECONDS_IN.get(units["runtime"], 1.0)
        if start is not None and end is None:
            end = start + runtime
        elif start is None and end is not None:
            start = end - runtime
    elif start is None or end is None:
        raise broken("the task has no runtime, and not both a start and an end")
    if start is not None and end is not None and end < start:
        raise broken(f"the task ends at {row.get('end')}, before its start at {row.get('start')}")
    if submit is not None and end is not None and end < submit:
        raise broken(f"the task ends before its submission at {row['submit']}")
    task_id = row.get("task") or f"line {line}"
    label = row.get("task") or row.get("workflow") or row.get("type", "")
    if label.lower() in TOTALS and start is None and "parents" not in row:
        raise broken(f"{label!r} looks like a row of totals; remove it or rename it")
    memory, used_memory = (
        cells.size(row[name], f"the {name}", _BYTE_UNITS.get(units[name]), is_binary=False)
        if name in row
        else None
        for name in ("memory", "used memory")
    )
    return TaskRecord(
        task_id,
        intern(row.get("type") or _NUMBERING.sub("", task_id)),
        submit,
        start,
        end,
        runtime,
        failed=_FAILURE.search(row.get("status", "")) is not None,
        machine=intern(row["machine"]) if "machine" in row else None,
        cores=cells.count(row["cores"], "the cores") if "cores" in row else None,
        memory=memory,
        gpus=cells.count(row.get("gpus", "0"), "the gpus"),
        used_cores=cells.number(row["used cores"], "used cores") if "used cores" in row else None,
        used_memory=used_memory,
        parents=_parents(row) if "parents" in units else None,
        tag=intern(row["tag"]) if "tag" in row else None,
        size=cells.number(row["size"], "the size") if "size" in row else None,
    )


def _parents(row: Row) -> tuple[str, ...]:
    listed = _BETWEEN_PARENTS.split(row.get("parents", "").strip("[]"))
    return tuple(filter(None, (each.strip("'\"") for each in listed)))


def _check(run: Run, left_out: dict[str, tuple[str, ...]]) -> None:
    """Put the attempts in order, and refuse a task that ran twice or has an unknown parent."""
    if all(task.start is not None for task in run.tasks):
        run.tasks.sort(key=lambda task: task.start or 0.0)
    latest: dict[str, TaskRecord] = {}
    for task in run.tasks:
        if task.id in latest and not latest[task.id].failed:
            raise broken(
                f"the task {task.id!r} is in the workflow {run.id!r} twice; give each task its own "
                "id, each run its own workflow, and a failed attempt the status failed"
            )
        latest[task.id] = task
    for task in run.tasks:
        if task.parents and not all(parent in latest for parent in task.parents):
            task.parents = _parents_that_ran(task, latest, left_out, run.id)


def _parents_that_ran(
    task: TaskRecord, ran: Container[str], left_out: dict[str, tuple[str, ...]], workflow: str
) -> tuple[str, ...]:
    """Return a task's parents, with one that was left out replaced by its own."""
    names, seen, found = list(task.parents or ()), set(), []
    for name in names:
        if name in seen:
            continue
        seen.add(name)
        if name in ran:
            found.append(name)
        elif name in left_out:
            names += left_out[name]
        elif " " in name:  # Ids may hold spaces, so those only separate ids that are unknown.
            names += name.split()
        else:
            raise broken(
                f"the task {task.id!r} has the parent {name!r}, which did not run in the "
                f"workflow {workflow!r}; add that task or remove the dependency"
            )
    return tuple(found)
