"""Reads real arrival times from a CSV file."""

import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from raise_client._files import values
from raise_client._files.tables import Columns, Table, parse_table
from raise_client._files.text import read_text
from service.simulation.scenario import Arrival
from simulator_client.files.errors import Remark, broken, naming
from simulator_client.files.times import LATEST_SECONDS, Dates, may_be_spreadsheet_days
from simulator_client.files.traces.loading import trace_name
from simulator_client.workloads.arrivals import NamedDag, pick_workflows

_TIME_HEADINGS: tuple[str, ...] = (
    "time",
    "arrival",
    "arrival time",
    "timestamp",
    "submitted",
    "submitted at",
)
_TIME_HEADINGS += ("submit", "submit time", "date")
_COLUMNS = {
    "time": [f"{name}{unit}" for name in _TIME_HEADINGS for unit in ("", " s", " seconds")],
    "workflow": ("workflow", "workflow name", "workflow file", "file", "name"),
    "JobID": ("jobid", "jobidraw"),
}
_TERM_COLUMNS = {
    "owner": ("owner", "user", "team", "account"),
    "priority": ("priority",),
    "deadline": ("deadline", "deadline s", "deadline seconds", "due"),
}
_DATE = re.compile(r"\d[/.-]\w{1,9}[/.-]\d|\d:\d\d|[A-Za-z]{3}.{0,20}\d{4}")


def recorded_arrivals(
    path: Path, dags: Sequence[NamedDag], seed: int | None, remark: Remark, with_terms: bool = False
) -> list[Arrival]:
    """Return the arrivals in order of time. Without a `workflow` column, each is a random pick.

    `with_terms` also reads the columns of owners, priorities and deadlines.
    """
    columns = {**_COLUMNS, **_TERM_COLUMNS} if with_terms else _COLUMNS
    with naming(path):
        table = _table(read_text(path), columns)
        rows = _without_steps(table.rows)
        if not rows:
            raise broken("it lists no arrivals")
        dated = [(place, row["deadline"]) for place, row in rows if row.get("deadline")]
        # Together, so that dates count from one moment.
        seconds = _seconds([*((place, row["time"]) for place, row in rows), *dated])
        times, deadlines = seconds[: len(rows)], iter(seconds[len(rows) :])
        terms = [
            _terms(row, place, time, next(deadlines) if row.get("deadline") else None)
            for (place, row), time in zip(rows, times, strict=True)
        ]
        order = sorted(range(len(rows)), key=times.__getitem__)
        if "workflow" in rows[0][1]:
            by_name: dict[str, set[NamedDag]] = {}
            for named in dags:
                by_name.setdefault(values.clean(named.name).casefold(), set()).add(named)
            picked = [_find(by_name, rows[row][1]["workflow"], rows[row][0]) for row in order]
        else:
            picked = pick_workflows(dags, len(rows), seed)
    table.remark_on_ignored(path, columns, remark)
    if all(map(may_be_spreadsheet_days, times)):
        remark(
            f"{path}: the times are read as seconds, though they look like a spreadsheet's dates"
        )
    return [
        picked[number].arrival(number, times[row])._replace(**terms[row])
        for number, row in enumerate(order)
    ]


def _without_steps(rows: list[values.Record]) -> list[values.Record]:
    """Leave out the steps of sacct's jobs, such as `901.batch` beside `901`."""
    jobs = {row.get("JobID") for _, row in rows}
    parts = [row.get("JobID", "").partition(".") for _, row in rows]
    return [
        each for each, (job, dot, _) in zip(rows, parts, strict=True) if not dot or job not in jobs
    ]


def _terms(row: dict[str, str], place: str, time: float, deadline: float | None) -> dict[str, Any]:
    if deadline is not None and deadline < time:
        raise broken(
            f"{place}: the deadline {row['deadline']} is before the time {row['time']}; "
            "give the moment that it is due, not a duration"
        )
    priority = values.number(row.get("priority"), f"{place}: the priority")
    return {"owner": row.get("owner") or None, "priority": priority or 0.0, "deadline": deadline}


def _table(text: str, columns: Columns) -> Table:
    table = parse_table(text, columns, required="time")
    if table is None:
        lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
        if not all(values.is_number(line) or _DATE.search(line) for _, line in lines):
            raise broken("no column is headed 'time'; start with a row such as: time,workflow")
        table = Table([(f"line {number}", {"time": line}) for number, line in lines], [])
    return table


def _seconds(cells: list[tuple[str, str]]) -> list[float]:
    """Convert the times to seconds. Numbers stay as they are, and dates count from the earliest."""
    are_dates = bool(_DATE.search(cells[0][1]))
    dates = Dates(lambda: (text for _, text in cells))
    seconds = []
    for place, text in cells:
        if not text:
            raise broken(f"{place}: the time is missing")
        if bool(_DATE.search(text)) != are_dates:
            raise broken(
                f"{place}: the time {text!r} is ambiguous beside {cells[0][1]!r}; "
                "write seconds in every row, or in every row a date such as 2026-01-31 14:05:00"
            )
        what = f"{place}: the time"
        seconds.append(dates.seconds(text, what) if are_dates else _number(text, what))
    earliest = min(seconds) if are_dates else 0.0
    return [each - earliest for each in seconds]


def _number(text: str, what: str) -> float:
    seconds = values.number(text, what) or 0.0
    if seconds < 0:
        raise broken(f"{what} is {text}; give seconds from 0 up")
    if seconds > LATEST_SECONDS:
        raise broken(f"{what} is {text}; give seconds, not milliseconds")
    return seconds


def _find(by_name: dict[str, set[NamedDag]], text: str, place: str) -> NamedDag:
    """Return the workflow with this file name, given with or without its folder and endings."""
    file_name = PureWindowsPath(text).name  # It splits at either kind of slash.
    matches = by_name.get(text.casefold()) or by_name.get(file_name.casefold())
    matches = matches or by_name.get(trace_name(Path(file_name)).casefold(), set())
    if len(matches) != 1:
        problem = "several workflows are" if matches else "no workflow is"
        known = ", ".join(sorted(by_name)[:20])
        raise broken(f"{place}: {problem} called {text!r}; the command was given: {known}")
    return next(iter(matches))
