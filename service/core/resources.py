"""Named amounts that a machine has and a task holds while it runs, such as memory and GPUs."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from service.core.errors import InvalidInputError

# Each name with its amount, sorted by name. An amount of 0 is left out.
Resources = tuple[tuple[str, float], ...]

# Slots are declared apart, but go by this name wherever resources are listed.
SLOTS, MEMORY, GPU = "slots", "memory", "gpu"
MAX_AMOUNT = 1e15
MAX_GPUS = 4096
MAX_RESOURCE_NAMES = 32
# Amounts are rounded to this many decimals, so that ten of 0.1 make exactly 1.
_DECIMALS = 6
_SMALLEST_AMOUNT, _UNITS_IN_ONE = 10**-_DECIMALS, int(10**_DECIMALS)
# What a sum that has not been rounded may be off by.
TOLERANCE = _SMALLEST_AMOUNT / 2


def resources_from(amounts: Mapping[str, float], holder: str = "it") -> Resources:
    """Check the amounts that a task or a machine declares. A refusal names that `holder`."""

    def refusal(problem: str) -> InvalidInputError:
        return InvalidInputError("invalid_resource", f"{holder} has {problem}")

    if len(amounts) > MAX_RESOURCE_NAMES:
        raise refusal(f"{len(amounts):,} resources, and the limit is {MAX_RESOURCE_NAMES}")
    for name, amount in amounts.items():
        if name == SLOTS:
            raise refusal("slots among its resources; give slots as a field beside resources")
        if name == GPU and not (0 <= amount <= MAX_GPUS and amount % 1 == 0):
            raise refusal(f"{amount} of 'gpu'; give a whole number from 0 to {MAX_GPUS}")
        if amount != 0 and not _SMALLEST_AMOUNT <= amount <= MAX_AMOUNT:
            raise refusal(
                f"{amount} of {name!r}; give 0, or a number from {_SMALLEST_AMOUNT:g} to "
                f"{MAX_AMOUNT:g}"
            )
    return tuple(sorted((name, round(float(n), _DECIMALS)) for name, n in amounts.items() if n))


def amount_of(resources: Resources, name: str) -> float:
    return next((amount for each, amount in resources if each == name), 0.0)


@lru_cache(maxsize=1024)
def limited_to(available: Resources, needed: Resources) -> Resources:
    """Return the needed amounts, each cut down to what is available."""
    limits = dict(available)
    return tuple([(name, min(n, limits[name])) for name, n in needed if name in limits])


class Totals(dict[str, float]):
    """Sums of amounts, by name. A sum of 0 is left out.

    They are kept as whole numbers too, since floats would drift as tasks come and go. An idle
    machine could then lack a little of its memory for ever.
    """

    __slots__ = ("_units",)

    def __init__(self, resources: Iterable[tuple[str, float]] = ()) -> None:
        self._units: dict[str, int] = {}
        self.add(resources)

    def add(self, resources: Iterable[tuple[str, float]], sign: int = 1) -> None:
        """Add the amounts, or with a sign of -1 take them off."""
        for name, amount in resources:
            if units := self._units.get(name, 0) + sign * _in_units(amount):
                self._units[name], self[name] = units, units / _UNITS_IN_ONE
            else:
                self._units.pop(name, None)
                self.pop(name, None)

    def copy(self) -> "Totals":
        copied = Totals()
        copied.update(self)
        copied._units.update(self._units)
        return copied


@lru_cache(maxsize=1024)
def _in_units(amount: float) -> int:
    whole = int(amount)
    return whole * _UNITS_IN_ONE + round((amount - whole) * _UNITS_IN_ONE)


def covers(available: Mapping[str, float], resources: Resources) -> bool:
    return all(amount <= available.get(name, 0.0) + TOLERANCE for name, amount in resources)


def in_words(name: str, amount: float) -> str:
    """Return an amount for a message, such as "1.5 GiB of memory" or "2 of 'licence'"."""
    if name == MEMORY and amount >= 2**20:
        return f"{amount / 2**30:.4g} GiB of memory"
    units = {SLOTS: "slot", GPU: "gpu"}
    if name in units:
        return f"{amount:g} {units[name]}{'' if amount == 1 else 's'}"
    return f"{amount:.15g} of {name!r}"
