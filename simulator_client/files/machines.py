"""Pools of machines to simulate: the paper's, or a user's own from a file."""

import re
from pathlib import Path
from typing import Any

from msgspec import structs

from service.core.commands import declare_machines
from service.core.errors import InvalidInputError
from service.core.limits import MAX_MACHINES
from service.core.pool import Pool
from service.core.resources import MEMORY, amount_of
from service.core.specs import MachineSpec
from simulator_client.files import values
from simulator_client.files.documents import parse_json, parse_yaml
from simulator_client.files.equipment import EQUIPMENT_COLUMNS, equipped, without_unreadable
from simulator_client.files.errors import Remark, broken, naming
from simulator_client.files.tables import Columns, Table, column_named, parse_table
from simulator_client.files.text import read_text

PAPER_SPEEDS = (8.0, 16.0, 32.0, 48.0, 64.0, 96.0)

BASIC_COLUMNS = {
    "id": ("id", "machine id", "machine", "name", "machine name", "host", "hostname"),
    "speed": ("speed",),
    "count": ("count", "quantity"),
    "bandwidth": ("bandwidth",),
}
_MACHINE_COLUMNS = {**BASIC_COLUMNS, **EQUIPMENT_COLUMNS}
# Beside `machines`, the fields that a YAML or JSON file may list its machines under.
_LIST_NAMES = ("nodes", "hosts", "resources")
_MOST_PAPER_MACHINES = 100_000
_TOTALS = ("total", "totals", "sum", "grand total")
_JSON_START = re.compile(r'\s*(//|(\[\s*)?\{\s*"|\[\s*\])')
_YAML_START = re.compile(r"^\s*-\s+(\{|\w+\s*:)", re.MULTILINE)


def paper_machines(types: int, each: int) -> list[MachineSpec]:
    """Return `each` machines of each of the paper's first `types` speeds, slowest first."""
    if not (1 <= types <= len(PAPER_SPEEDS) and 1 <= types * each <= _MOST_PAPER_MACHINES):
        raise InvalidInputError(
            "invalid_machines",
            f"there is no pool {types}x{each}; AxB is B machines of each of A speeds, with A from "
            f"1 to {len(PAPER_SPEEDS)} and 1 to {_MOST_PAPER_MACHINES:,} machines in all",
        )
    return [
        MachineSpec(f"s{speed:g}-{number}", speed)
        for speed in PAPER_SPEEDS[:types]
        for number in range(1, each + 1)
    ]


def load_machines(source: str, remark: Remark, tasks_have_needs: bool = True) -> list[MachineSpec]:
    """Return the machines that `AxB` stands for, or that a YAML, JSON or CSV file lists.

    Where tasks have no needs, a column of equipment that cannot be read is left out with a remark.
    """
    if match := re.fullmatch(r"\s*(\d{1,9})\s*[xX\N{MULTIPLICATION SIGN}]\s*(\d{1,9})\s*", source):
        return paper_machines(int(match[1]), int(match[2]))
    path = Path(source)
    if not path.exists():
        raise InvalidInputError(
            "invalid_machines", f"--machines {source!r} is neither a file nor AxB, such as 6x4"
        )
    machines: list[MachineSpec] = []
    with naming(path):
        rows = read_rows(path, _MACHINE_COLUMNS, remark)
        if not tasks_have_needs:
            rows = without_unreadable(rows, lambda problem: remark(f"{path}: {problem}"))
        for number, (place, row) in enumerate(rows, 1):
            machines += machines_in(row, place, number, MAX_MACHINES - len(machines))
        check_pool(machines)
    if any(
        row.get("slots") and row.get("cores") not in (None, "", row["slots"]) for _, row in rows
    ):
        remark(f"{path}: where a machine has both slots and cores, its slots count")
    bare = [machine.id for machine in machines if not amount_of(machine.resources, MEMORY)]
    if 0 < len(bare) < len(machines):
        others = f" and {len(bare) - 1:,} more" * (len(bare) > 1)
        remark(
            f"{path}: no memory is given for {bare[0]!r}{others}; no task that needs any runs there"
        )
    return machines


def read_rows(path: Path, columns: Columns, remark: Remark) -> list[values.Record]:
    """Return each row of a machines file, with its values under the names of `columns`."""
    table = _parse(read_text(path), columns)
    table.remark_on_ignored(path, columns, remark)
    return table.rows


def _parse(text: str, columns: Columns) -> Table:
    is_json = bool(_JSON_START.match(text))
    if not (is_json or _YAML_START.search(text)):
        if table := parse_table(text, columns, required="speed"):
            return table
        if ":" not in text:
            raise broken("no column is headed 'speed'; start with a row such as: id,speed")
    document = parse_json(text) if is_json else parse_yaml(text)
    if isinstance(document, dict):
        document = _listed_in(document)
    if isinstance(document, dict):
        if any(values.heading(key) == "speed" for key in document):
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
    row: dict[str, Any], place: str, row_number: int, room: int, default_count: int = 1
) -> list[MachineSpec]:
    """Return the machines that one row stands for. More than `room` of them is an error."""
    name = values.optional_name(row.get("id"), f"{place}: the id") or f"m{row_number}"
    if values.heading(name) in _TOTALS:
        raise broken(f"{place}: {name!r} looks like a row of totals; remove it or rename it")

    def number(column: str) -> float | None:
        return values.number(row.get(column), f"{place}: the {column} of {name!r}")

    speed, count = number("speed"), number("count")
    count = float(default_count) if count is None else count
    if speed is None or speed <= 0:
        raise broken(f"{place}: machine {name!r} needs a speed above 0")
    if not (count.is_integer() and 0 <= count <= room):
        raise broken(
            f"{place}: the count of {name!r} is {count:g}; "
            f"give a whole number, for at most {room:,} more machines"
        )
    machine = equipped(MachineSpec(name, speed, bandwidth=number("bandwidth")), row, place)
    ids = [name] if count == 1 else [f"{name}-{n}" for n in range(1, int(count) + 1)]
    return [structs.replace(machine, id=each) for each in ids]


def check_pool(machines: list[MachineSpec]) -> None:
    """Raise the error that the service would give for these machines, if any."""
    declare_machines(Pool(), machines, None, 0.0)
