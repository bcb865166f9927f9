"""Machines for rent: the six types of TFP-RL's paper, or a user's own from a file."""

from collections.abc import Callable
from pathlib import Path

from raise_client import bodies
from raise_client._files.equipment import EQUIPMENT_COLUMNS
from raise_client._files.machines import (
    MACHINE_COLUMNS,
    machines_in,
    read_rows,
    remark_on_surprises,
)
from service.core.errors import InvalidInputError
from service.core.specs import MachineSpec
from service.planning.request import MAX_MACHINES, Rental
from simulator_client.files.errors import Remark, broken, naming
from simulator_client.files.machines import as_spec, check_pool, without_unreadable
from simulator_client.files.price_cells import price_per_hour
from simulator_client.files.traces.trace import REFERENCE_SPEED

DEFAULT_INSTANCES = 4

# `Price ($/h)` reads as `price h`.
PRICE_HEADINGS = ("price per hour", "hourly price", "price hour", "price hr", "price h", "price")
_COLUMNS = {**MACHINE_COLUMNS, "price_per_hour": PRICE_HEADINGS}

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


def require_file(path: Path) -> None:
    if not path.exists():
        raise InvalidInputError("invalid_machines", f"--machines: there is no file {str(path)!r}")


def load_rentals(
    path: Path, instances: int, remark: Remark, tasks_have_needs: Callable[[], bool] = lambda: True
) -> list[Rental]:
    """Read a machines file with prices. A row without a count stands for `instances` machines.

    Where tasks have no needs, a column of equipment that cannot be read is left out with a remark.
    """
    require_file(path)
    rentals: list[Rental] = []
    machines: list[bodies.Machine] = []
    currencies: set[str] = set()
    with naming(path):
        rows = read_rows(path, _COLUMNS, remark)
        if any(row.keys() & EQUIPMENT_COLUMNS for _, row in rows) and not tasks_have_needs():
            rows = without_unreadable(rows, lambda problem: remark(f"{path}: {problem}"))
        for number, (place, row) in enumerate(rows, 1):
            listed = machines_in(row, place, number, MAX_MACHINES - len(rentals), instances)
            price = price_per_hour(row.get("price_per_hour"), place, currencies)
            if price is None:
                raise broken(f"{place} has no price_per_hour; give one for every machine")
            machines += listed
            rentals += [Rental(as_spec(machine, place), price) for machine in listed]
        check_pool([rental.machine for rental in rentals])
    remark_on_surprises(path, rows, machines, remark)
    return rentals
