"""Reads a cloud's price list as it is downloaded: a CSV with a row for each instance type.

A name that is listed twice, as for several regions, gets its lowest price. Burstable and shared
cores count as whole ones at full speed. Without a `speed` column, every core is as fast as the one
that the workflow was recorded on. The processor's architecture and the GPU's model are not read.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from msgspec import structs

from raise_client._files import values
from raise_client._files.amounts import byte_size, whole_number
from raise_client._files.machines import BASIC_COLUMNS
from raise_client._files.tables import Table, parse_table
from raise_client._files.text import read_text
from service.core.errors import InvalidInputError
from service.core.resources import GPU, MEMORY, resources_from
from service.core.specs import MachineSpec
from service.planning.request import MAX_MACHINES, Rental
from simulator_client.files import price_cells
from simulator_client.files.catalogue import PRICE_HEADINGS, require_file
from simulator_client.files.errors import Remark, broken, naming

MAX_TYPES = 5000
_MAX_LINES = 100_000
_NAMES_SHOWN = 3
# Every machines file in YAML or JSON has this key, and may have a line that looks like a heading.
# After another word, as in `clock speed: 3 GHz`, it is a cell's text.
_SPEED_FIELD = re.compile(r"(?<!\w )speed[\"']?\s*:", re.IGNORECASE)
_TOTALS = ("total", "totals", "sum", "grand total", "average")
# Types have more MiB than this for each core, and fewer GiB.
_LEAST_MIB_PER_CORE = 128


def _headings(*listed: str) -> list[str]:
    """Return each heading also without its spaces, which is how `InstanceType` reads."""
    names = [name.strip() for name in ",".join(listed).split(",")]
    return list(dict.fromkeys([*names, *(name.replace(" ", "") for name in names)]))


def _memory_headings(*endings: str) -> list[str]:
    names = ("instance memory", "memory", "memory size", "mem", "ram")
    return _headings(*(f"{name} {ending}" for name in names for ending in endings))


_MEMORY_UNITS = {f"memory in {unit}": unit for unit in ("GiB", "GB", "MiB", "MB")}
_PRICE_ENDINGS = [
    f"{currency} {period}".strip()
    for currency in ("", "usd", "eur", "gbp")
    for period in ("", "hourly", "per hour", "hour", "hr", "h")
]
_PRICE_NAMES = _headings(
    "on demand, linux on demand cost, linux on demand, on demand linux pricing, on demand price",
    "on demand cost, on demand hourly rate, linux price, pay as you go, hourly price, hourly cost",
    "hourly rate, price, cost",
)
# Of a column's headings, the first that a file has is read.
_COLUMNS = {
    "id": _headings(
        "api name, instance type, machine type, vm size, vm name, instance name, arm sku name",
        *BASIC_COLUMNS["id"],
        "instance, size, sku, type",
    ),
    "price": _headings(
        *(f"{name} {ending}" for name in _PRICE_NAMES for ending in _PRICE_ENDINGS),
        "usd per hour, usd hour, usd hr, hourly, hour, hr",
    ),
    "cores": _headings(
        "slots, vcpus, vcpu, vcpu s, v cpus, virtual cpus, guest cpus, number of cores",
        "cpus, cpu, cores, core s, core count, cpu cores",
    ),
    MEMORY: _memory_headings(""),
    **{
        column: _memory_headings(unit.lower(), f"in {unit.lower()}")
        for column, unit in _MEMORY_UNITS.items()
    },
    GPU: _headings("gpus, gpu count, number of gpus, accelerator count, gpu"),
    "network": _headings("network performance, network bandwidth, network"),
    **{column: BASIC_COLUMNS[column] for column in ("speed", "count", "bandwidth")},
}


class PriceList(NamedTuple):
    # One machine of each type, under the type's name.
    types: list[Rental]
    # How many may be leased, for the types whose row says.
    counts: Mapping[str, int]

    def count_of(self, kind: Rental, default: int) -> int:
        return self.counts.get(kind.machine.id, default)

    def rentals(self, types: list[Rental], instances: int) -> list[Rental]:
        """Return the machines of the given types: fewer of each if they would pass the limit."""
        counts = [self.count_of(each, instances) for each in types]
        most = MAX_MACHINES
        while most > 1 and sum(min(count, most) for count in counts) > MAX_MACHINES:
            most -= 1
        return [
            Rental(structs.replace(each.machine, id=f"{each.machine.id}-{n}"), each.price_per_hour)
            if count > 1
            else each
            for each, count in zip(types, counts, strict=True)
            for n in range(1, min(count, most) + 1)
        ]


def read_price_list(path: Path, default_speed: float, remark: Remark) -> PriceList | None:
    """Return the types that have a price, or None if the file is a plain machines file."""
    require_file(path)
    with naming(path):
        table = _table(read_text(path))
        if table is None:
            return None
        reader = _Reader(table.rows, default_speed)
        for place, row in table.rows:
            reader.add(place, row)
        types = reader.types()
    if table.ignored_headings:
        remark(f"{path}: ignored {_some(table.ignored_headings)}")
    for note, names in reader.notes.items():
        remark(f"{path}: {note}: {_some(list(names))}" if names else f"{path}: {note}")
    return PriceList(types, reader.counts)


def _table(text: str) -> Table | None:
    if _SPEED_FIELD.search(text):
        return None
    if text.count("\n") > _MAX_LINES:
        raise broken(f"it has over {_MAX_LINES:,} lines, which is the limit; keep one region's")
    own = parse_table(text, {"speed": ("speed",), "price": PRICE_HEADINGS}, "speed")
    if own and len(own.rows) <= MAX_MACHINES and all("price" in row for _, row in own.rows):
        return None
    table = parse_table(text, _COLUMNS, "cores")
    if table is None and own is None and parse_table(text, _COLUMNS, "price"):
        raise broken("no column is headed 'vCPUs' or 'speed'; export the list with its vCPUs")
    if table and not table.rows:
        raise broken("there are no machines; give at least one")
    for column, example in (("price", "On Demand"), ("id", "API Name")):
        if table and column not in table.rows[0][1]:
            raise broken(
                f"no column gives each type's {column}; head one {example!r} or {column!r}"
            )
    return table


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + f" and {more:,} more" * (more > 0)


class _Reader:
    """Gathers the types of a list's rows, and notes on what was assumed or left out."""

    def __init__(self, rows: list[values.Record], default_speed: float) -> None:
        self.counts: dict[str, int] = {}
        # Each note, with the types that it is about.
        self.notes: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._types: dict[str, Rental] = {}
        self._currencies: set[str] = set()
        self._default_speed = default_speed
        first = rows[0][1]
        self._has_speeds = "speed" in first
        if not self._has_speeds:
            self.notes["every core is taken to be as fast as the recorded one"] = {}
        self._has_networks = any(row.get("network") for _, row in rows)
        self._memory_column = next((c for c in (MEMORY, *_MEMORY_UNITS) if c in first), MEMORY)
        self._memory_unit = self._unit_of_memory(rows)

    def add(self, place: str, row: dict[str, Any]) -> None:
        cells = defaultdict(str, {column: price_cells.text_of(row[column]) for column in row})
        name = cells["id"]
        if values.heading(name) in _TOTALS:
            self.notes["left out, as a row of totals"][name] = None
            return
        price = None
        if any(map(str.isdigit, cells["price"])):
            price = price_cells.price_per_hour(row["price"], place, self._currencies)
        # Lists write 0, or words such as `Contact sales`, for a type that is not on offer.
        if not (price and name and cells["cores"]):
            lacks = "price" if not price else "cores" if name else "name"
            self.notes[f"left out, with no {lacks}"][name or place] = None
            return
        count = whole_number(cells["count"], f"{place}: the count of {name!r}")
        if count == 0:
            return
        try:
            rental = Rental(self._machine(name, cells, place), price)
        except InvalidInputError as error:
            detail = error.detail.removeprefix(f"{place}: ")
            raise InvalidInputError(error.code, f"{place}: {detail}") from error
        if known := self._types.get(name):
            if known.price_per_hour != price:
                self.notes["listed at several prices, of which the lowest is taken"][name] = None
            if known.price_per_hour <= price:
                return
        self._types[name] = rental
        self.counts.pop(name, None)
        if count:
            self.counts[name] = count
        if len(self._types) > MAX_TYPES:
            raise broken(f"it has over {MAX_TYPES:,} types, which is the limit; remove some")

    def types(self) -> list[Rental]:
        if not self._types:
            raise broken("no row has a name, cores and a price; give at least one that does")
        rates = [rate for each in self._types.values() if (rate := each.machine.bandwidth)]
        if self._has_networks and not rates:
            self.notes["transfers take no time, as no network reads like '10 Gigabit'"] = {}
        # No bandwidth would mean no limit, and favour the very types that are called slow.
        for name, each in self._types.items():
            if rates and not each.machine.bandwidth:
                self.notes["given the list's lowest bandwidth, for lack of one"][name] = None
                machine = structs.replace(each.machine, bandwidth=min(rates))
                self._types[name] = Rental(machine, each.price_per_hour)
        return list(self._types.values())

    def _machine(self, name: str, cells: Mapping[str, str], place: str) -> MachineSpec:
        def where(column: str) -> str:
            return f"{place}: the {column} of {name!r}"

        slots, is_limited = price_cells.cores(cells["cores"], where("cores"))
        if is_limited:
            self.notes["taken to run at full speed, though burstable or shared"][name] = None
        memory = price_cells.without_thousands(cells[self._memory_column])
        amounts = {
            MEMORY: byte_size(memory, where("memory"), self._memory_unit) or 0,
            GPU: price_cells.gpus(cells[GPU], where("GPUs")),
        }
        speed = values.number(cells["speed"], where("speed"))
        if speed is None:
            speed = self._default_speed
            if self._has_speeds:
                self.notes["taken to be as fast as the recorded core, with no speed"][name] = None
        bandwidth = price_cells.bandwidth(cells["network"] or cells["bandwidth"])
        bandwidth = bandwidth or values.number(cells["bandwidth"], where("bandwidth"))
        resources = resources_from(amounts, f"machine {name!r}")
        return MachineSpec(name, speed, slots, bandwidth=bandwidth, resources=resources)

    def _unit_of_memory(self, rows: list[values.Record]) -> str | None:
        """Return the unit of a bare number. Some lists give GiB under a heading that says MB."""
        unit = _MEMORY_UNITS.get(self._memory_column)
        pairs = [(row.get(self._memory_column, ""), row["cores"].split(" ")[0]) for _, row in rows]
        per_core = [
            float(memory) / float(cores)
            for memory, cores in pairs
            if values.is_number(memory) and values.is_number(cores) and float(cores)
        ]
        if unit not in ("GiB", "GB") and per_core and median(per_core) < _LEAST_MIB_PER_CORE:
            self.notes["its memory is taken to be in GiB"] = {}
            return "GiB"
        return unit
