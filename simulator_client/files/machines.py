"""Pools of machines to simulate: the paper's, or a user's own from a file."""

import re
from pathlib import Path

from msgspec import structs

from raise_client import bodies
from raise_client._files import values
from raise_client._files.equipment import EQUIPMENT_COLUMNS, equipped
from raise_client._files.machines import (
    MACHINE_COLUMNS,
    machines_in,
    read_rows,
    remark_on_surprises,
)
from service.core.commands import declare_machines
from service.core.errors import InvalidInputError
from service.core.limits import MAX_MACHINES
from service.core.pool import Pool
from service.core.resources import resources_from
from service.core.specs import MachineSpec
from simulator_client.files.errors import Remark, naming

PAPER_SPEEDS = (8.0, 16.0, 32.0, 48.0, 64.0, 96.0)

_MOST_PAPER_MACHINES = 100_000
_PAPER_POOL = re.compile(r"\s*(\d{1,9})\s*[xX\N{MULTIPLICATION SIGN}]\s*(\d{1,9})\s*")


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


def is_paper_pool(source: str) -> bool:
    """Say whether `--machines` is AxB, and not a file."""
    return _PAPER_POOL.fullmatch(source) is not None


def load_machines(
    source: str, remark: Remark, tasks_have_needs: bool = True, needs_speeds: bool = True
) -> list[MachineSpec]:
    """Return the machines that `AxB` stands for, or that a YAML, JSON or CSV file lists.

    Where tasks have no needs, a column of equipment that cannot be read is left out with a remark.
    """
    if match := _PAPER_POOL.fullmatch(source):
        return paper_machines(int(match[1]), int(match[2]))
    path = Path(source)
    if not path.exists():
        raise InvalidInputError(
            "invalid_machines", f"--machines {source!r} is neither a file nor AxB, such as 6x4"
        )
    machines: list[bodies.Machine] = []
    specs: list[MachineSpec] = []
    with naming(path):
        rows = read_rows(path, MACHINE_COLUMNS, remark, needs_speeds)
        if not tasks_have_needs:
            rows = without_unreadable(rows, lambda problem: remark(f"{path}: {problem}"))
        for number, (place, row) in enumerate(rows, 1):
            room = MAX_MACHINES - len(machines)
            listed = machines_in(row, place, number, room, needs_speed=needs_speeds)
            machines += listed
            specs += [as_spec(each, place) for each in listed]
        check_pool(specs)
    remark_on_surprises(path, rows, machines, remark)
    return specs


def as_spec(machine: bodies.Machine, place: str) -> MachineSpec:
    """Check a machine from a file against the service's limits."""
    spec = MachineSpec(machine["id"], machine.get("speed"), bandwidth=machine.get("bandwidth"))
    try:
        return structs.replace(
            spec,
            slots=machine["slots"],
            resources=resources_from(machine["resources"], f"machine {spec.id!r}"),
            labels=tuple(machine["labels"]),
            kind=machine["kind"],
        )
    except InvalidInputError as error:
        raise InvalidInputError(error.code, f"{place}: {error.detail}") from error


def without_unreadable(rows: list[values.Record], remark: Remark) -> list[values.Record]:
    """Return the rows without each column of equipment, but `slots`, that has a wrong value."""
    unreadable: set[str] = set()
    for number, (place, row) in enumerate(rows, 1):
        name = str(row.get("id") or f"m{number}")
        for column in sorted((row.keys() & EQUIPMENT_COLUMNS) - unreadable - {"slots"}):
            try:
                with naming(None):
                    as_spec(equipped(name, {column: row[column]}, place), place)
            except InvalidInputError as error:
                unreadable.add(column)
                remark(f"{error.detail}. No task needs that column, so it is ignored")
    return [(place, {c: row[c] for c in row if c not in unreadable}) for place, row in rows]


def check_pool(machines: list[MachineSpec]) -> None:
    """Raise the error that the service would give for these machines, if any."""
    declare_machines(Pool(), machines, None, 0.0)
