"""Reads a machines file in CSV, YAML or JSON, as docs/reference/files.md describes it."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raise_client import bodies
from raise_client._files import values
from raise_client._files.documents import parse_json, parse_yaml
from raise_client._files.equipment import EQUIPMENT_COLUMNS, MEMORY, equipped
from raise_client._files.errors import FileError, Remark, broken
from raise_client._files.tables import Columns, Table, column_named, parse_table
from raise_client._files.text import read_text

BASIC_COLUMNS = {
    "id": ("id", "machine id", "machine", "name", "machine name", "host", "hostname"),
    "speed": ("speed",),
    "count": ("count", "quantity"),
    "bandwidth": ("bandwidth",),
}
MACHINE_COLUMNS = {**BASIC_COLUMNS, **EQUIPMENT_COLUMNS}
# Beside `machines`, the fields that a YAML or JSON file may list its machines under.
_LIST_NAMES = ("nodes", "hosts", "resources")
_MOST_MACHINES = 10_000
TOTALS = ("total", "totals", "sum", "grand total")
_JSON_START = re.compile(r'\s*(//|(\[\s*)?\{\s*"|\[\s*\])')
_YAML_START = re.compile(r"^\s*-\s+(\{|\w+\s*:)", re.MULTILINE)


def read_machines(path: Path, remark: Remark) -> list[bodies.Machine]:
    """Return a real cluster's machines. They need no speeds, since the service learns those."""
    machines: list[bodies.Machine] = []
    try:
        rows = read_rows(path, MACHINE_COLUMNS, remark, needs_speeds=False)
        for number, (place, row) in enumerate(rows, 1):
            room = _MOST_MACHINES - len(machines)
            if not values.optional_name(row.get("id"), f"{place}: the id"):
                raise broken(f"{place} has no id; give each machine its name in the cluster")
            machines += machines_in(row, place, number, room, needs_speed=False)
        if not machines:
            raise broken("there are no machines; give at least one")
        [(name, times)] = Counter(machine["id"] for machine in machines).most_common(1)
        if times > 1:
            raise broken(f"the machine {name!r} is listed twice; keep one")
    except FileError as error:
        raise FileError(error.code, f"{path}: {error.detail}") from error
    remark_on_surprises(path, rows, machines, remark)
    return machines


def remark_on_surprises(
    path: Path, rows: Sequence[values.Record], machines: Sequence[bodies.Machine], remark: Remark
) -> None:
    if any(
        row.get("slots") and row.get("cores") not in (None, "", row["slots"]) for _, row in rows
    ):
        remark(f"{path}: where a machine has both slots and cores, its slots count")
    bare = [machine["id"] for machine in machines if not machine["resources"].get(MEMORY)]
    if 0 < len(bare) < len(machines):
        others = f" and {len(bare) - 1:,} more" * (len(bare) > 1)
        remark(
            f"{path}: no memory is given for {bare[0]!r}{others}; no task that needs any runs there"
        )


def read_rows(
    path: Path, columns: Columns, remark: Remark, needs_speeds: bool = True
) -> list[values.Record]:
    """Return each row of a machines file, with its values under the names of `columns`."""
    table = _parse(read_text(path), columns, needs_speeds)
    table.remark_on_ignored(path, columns, remark)
    return table.rows


def _parse(text: str, columns: Columns, needs_speeds: bool) -> Table:
    is_json = bool(_JSON_START.match(text))
    if not (is_json or _YAML_START.search(text)):
        for required in ("speed",) if needs_speeds else ("speed", "id"):
            if table := parse_table(text, columns, required):
                return table
        if ":" not in text:
            raise broken(f"no column is headed {required!r}; start with a row such as: id,speed")
    document = parse_json(text) if is_json else parse_yaml(text)
    if isinstance(document, dict):
        document = _listed_in(document)
    if isinstance(document, dict):
        own_fields = ("speed",) if needs_speeds else ("speed", "id", "name")
        if any(values.heading(key) in own_fields for key in document):
            document = [document]
        else:
            document = [_named(name, value) for name, value in document.items()]
    rows = []
    ignored: dict[str, None] = {}
    for place, record in values.records(document, "machines"):
        values.refuse_split_numbers(record, place)
        row: dict[str, Any] = {}
        for key, value in record.items():
            if (column := column_named(key, columns)) is None:
                ignored[key] = None
            elif column in row:
                raise broken(f"{place} gives its {column} twice; keep one")
            else:
                row[column] = value
        rows.append((place, row))
    return Table(rows, list(ignored))


def _listed_in(document: dict[str, Any]) -> Any:
    """Return the machines that the document lists under one field, or else the document."""
    fields = {values.heading(key): value for key, value in reversed(document.items())}
    if "machines" in fields:
        return fields["machines"]
    # The other names may also be a machine's own, or stand for a lone machine's resources.
    for value in map(fields.get, _LIST_NAMES):
        is_by_name = isinstance(value, dict) and {*map(type, value.values())} == {dict}
        if is_by_name or isinstance(value, list):
            return value
    return document


def _named(name: str, value: Any) -> dict[str, Any]:
    """Return the row that `gpu: 96` or `gpu: {speed: 96}` stands for."""
    values.refuse_split_numbers({name: value}, "machines")
    return {"id": name, **(value if isinstance(value, dict) else {"speed": value})}


def machines_in(
    row: dict[str, Any],
    place: str,
    row_number: int,
    room: int,
    default_count: int = 1,
    needs_speed: bool = True,
) -> list[bodies.Machine]:
    """Return the machines that one row stands for. More than `room` of them is an error."""
    name = values.optional_name(row.get("id"), f"{place}: the id") or f"m{row_number}"
    if values.heading(name) in TOTALS:
        raise broken(f"{place}: {name!r} looks like a row of totals; remove it or rename it")

    def number(column: str) -> float | None:
        return values.number(row.get(column), f"{place}: the {column} of {name!r}")

    speed, count = number("speed"), number("count")
    count = float(default_count) if count is None else count
    if needs_speed if speed is None else speed <= 0:
        raise broken(f"{place}: machine {name!r} needs a speed above 0")
    if not (count.is_integer() and 0 <= count <= room):
        raise broken(
            f"{place}: the count of {name!r} is {count:g}; "
            f"give a whole number, for at most {room:,} more machines"
        )
    machine = equipped(name, row, place) | {"speed": speed, "bandwidth": number("bandwidth")}
    ids = [name] if count == 1 else [f"{name}-{n}" for n in range(1, int(count) + 1)]
    return [machine | {"id": each} for each in ids]
