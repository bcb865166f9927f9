"""Machines for rent: the six types of TFP-RL's paper, or a user's own from a file."""

import unicodedata
from pathlib import Path

from raise_client._files import values
from raise_client._files.machines import BASIC_COLUMNS, machines_in, read_rows
from service.core.errors import InvalidInputError
from service.core.specs import MachineSpec
from service.planning.request import MAX_MACHINES, Rental
from simulator_client.files.errors import Remark, broken, naming
from simulator_client.files.machines import as_spec, check_pool
from simulator_client.files.traces.trace import REFERENCE_SPEED

DEFAULT_INSTANCES = 4

# `Price ($/h)` reads as `price h`.
_PRICE_HEADINGS = ("price per hour", "hourly price", "price hour", "price hr", "price h", "price")
_COLUMNS = {**BASIC_COLUMNS, "price_per_hour": _PRICE_HEADINGS}

# MFLOPS and the price of an hour are the paper's Table II. It gives no bandwidths: these are ours.
_PAPER_TYPES = {
    "m1.small": (4400, 0.06, 30e6),
    "m1.medium": (8800, 0.12, 60e6),
    "m1.large": (17600, 0.24, 90e6),
    "m1.xlarge": (35200, 0.48, 120e6),
    "m3.large": (28300, 0.19, 90e6),
    "m3.xlarge": (57200, 0.39, 120e6),
}
# A file's runtimes count as measured on m1.small.
_SPEED_PER_MFLOPS = REFERENCE_SPEED / _PAPER_TYPES["m1.small"][0]


def paper_catalogue(instances: int = DEFAULT_INSTANCES) -> list[Rental]:
    return [
        Rental(MachineSpec(f"{name}-{n}", mflops * _SPEED_PER_MFLOPS, bandwidth=bandwidth), price)
        for name, (mflops, price, bandwidth) in _PAPER_TYPES.items()
        for n in range(1, instances + 1)
    ]


def load_rentals(path: Path, instances: int, remark: Remark) -> list[Rental]:
    """Read a machines file with prices. A row without a count stands for `instances` machines."""
    if not path.exists():
        raise InvalidInputError("invalid_machines", f"--machines: there is no file {str(path)!r}")
    rentals: list[Rental] = []
    signs: set[str] = set()
    with naming(path):
        for number, (place, row) in enumerate(read_rows(path, _COLUMNS, remark), 1):
            machines = machines_in(row, place, number, MAX_MACHINES - len(rentals), instances)
            price = _price(row.get("price_per_hour"), place, signs)
            rentals += [Rental(as_spec(machine, place), price) for machine in machines]
        check_pool([rental.machine for rental in rentals])
    return rentals


def _price(cell: object, place: str, signs: set[str]) -> float:
    """Parse a price such as `$0.06`, and add its currency's sign to the file's `signs`."""
    if isinstance(cell, str):
        text = values.clean(cell)
        own = {end for end in text[:1] + text[-1:] if unicodedata.category(end) == "Sc"}
        cell = text.strip("".join(own)) or text
        signs |= own
        if len(signs) > 1:
            raise broken(f"{place}: prices are in {' and '.join(sorted(signs))}; use one currency")
    price = values.number(cell, f"{place}: the price_per_hour")
    if price is None:
        raise broken(f"{place} has no price_per_hour; give one for every machine")
    return price
