"""What a row of a machines file says that a machine has: cores, memory, GPUs, labels and kind."""

import re
from typing import Any

from raise_client import bodies
from raise_client._files import values
from raise_client._files.amounts import BYTE_UNITS, byte_size, whole_number
from raise_client._files.errors import broken

MEMORY, GPU = "memory", "gpu"
_MEMORY_NAMES = ("memory", "mem", "ram")
# The columns of memory, each with the unit that its heading gives.
_MEMORY_UNITS = {"memory": None, **{f"memory in {unit}": unit for unit in BYTE_UNITS}}


def _memory_headings(unit: str | None) -> list[str]:
    endings = [f" {unit}", f" in {unit}", unit] if unit else [""]
    return [f"{name}{ending}".lower() for name in _MEMORY_NAMES for ending in endings]


EQUIPMENT_COLUMNS = {
    "slots": ["slots"],
    "cores": ["cores", "core count", "cpu cores", "cpus", "vcpus", "vcpu"],
    **{column: _memory_headings(unit) for column, unit in _MEMORY_UNITS.items()},
    "gpu": ["gpu", "gpus", "gpu count"],
    "labels": ["labels", "label"],
    "kind": ["kind"],
    "resources": ["resources"],
}
_BETWEEN_ITEMS = re.compile(r"\s*[,;|]\s*")


def equipped(name: str, row: dict[str, Any], place: str) -> bodies.Machine:
    """Return a machine with what the row gives it. Its slots are its cores, unless given."""

    def where(column: str) -> str:
        return f"{place}: the {column} of {name!r}"

    slots = whole_number(row.get("slots"), where("slots"), least=1)
    slots = slots or whole_number(row.get("cores"), where("cores"), least=1)
    amounts = [
        *((MEMORY, byte_size(row.get(c), where("memory"), u)) for c, u in _MEMORY_UNITS.items()),
        (GPU, whole_number(row.get("gpu"), where("gpu count"))),
        *_named_amounts(row.get("resources"), where("resources")),
    ]
    given: dict[str, float] = {}
    for resource, amount in amounts:
        if amount is not None and given.setdefault(resource, amount) != amount:
            raise broken(f"{where(resource)} is given twice, with two values; keep one")
    labels = _labels(row.get("labels"), where("labels"))
    kind = values.optional_name(row.get("kind"), where("kind"))
    return {"id": name, "slots": slots or 1, "resources": given, "labels": labels, "kind": kind}


def _named_amounts(value: object, place: str) -> list[tuple[str, float | None]]:
    """Read a mapping as the API takes it, or a cell such as `licence=2; scratch=500`."""
    if isinstance(value, str):
        items = [item.partition("=") for item in _BETWEEN_ITEMS.split(value.strip()) if item]
        if not all(name and amount for name, _, amount in items):
            raise broken(f"{place} are {value!r}; write them as licence=2; scratch=0.5")
        pairs = [(values.clean(name), amount) for name, _, amount in items]
    else:
        values.refuse_split_numbers(mapping := values.fields(value, place), place)
        pairs = list(mapping.items())
    return [
        (MEMORY, byte_size(amount, f"{place}: memory", "bytes"))
        if name.casefold() == MEMORY
        else (GPU if name.casefold() == GPU else name, values.number(amount, f"{place}: {name}"))
        for name, amount in pairs
    ]


def _labels(value: object, place: str) -> tuple[str, ...]:
    if isinstance(value, str):
        # A list that a script wrote into a cell keeps its brackets and quotes.
        value = [item.strip("'\"") for item in _BETWEEN_ITEMS.split(value.strip().strip("[]"))]
    labels = (values.optional_name(each, f"one of {place}") for each in values.items(value, place))
    return tuple(dict.fromkeys(filter(None, labels)))
