"""Turns an engine's names and numbers into values that the service accepts.

The service refuses a whole call for one wrong value, so one odd hint must never reach it.
"""

import hashlib
from collections.abc import Mapping
from math import ceil, isnan
from numbers import Real
from typing import Any

from raise_client import ConfigurationError, bodies

MAX_SLOTS = 4096
_MOST_GPUS = 4096
_LONGEST_NAME, _DIGEST_LENGTH = 200, 12
_LARGEST_HINT = 1e18
_SMALLEST_AMOUNT, _LARGEST_AMOUNT = 1e-6, 1e15
_LOWEST_SPEED = 1e-9


def as_id(name: object) -> str:
    """Return any object as an id. A long one is cut, and ends in a digest to keep it distinct."""
    text = str(name).encode(errors="backslashreplace")
    if len(text) <= _LONGEST_NAME:
        return text.decode() or "''"
    digest = hashlib.sha256(text).hexdigest()[:_DIGEST_LENGTH]
    return text[: _LONGEST_NAME - _DIGEST_LENGTH].decode(errors="ignore") + digest


def as_hint(value: object) -> float | None:
    """Return the value as a workload or a size, or None if the service would refuse it."""
    if isinstance(value, Real) and 0 <= float(value) <= _LARGEST_HINT:
        return float(value)
    return None


def as_priority(value: float) -> float:
    return 0.0 if isnan(value) else max(-_LARGEST_HINT, min(_LARGEST_HINT, float(value)))


def as_slots(count: float) -> int:
    return ceil(max(1, min(count, MAX_SLOTS)))


def as_resources(amounts: Mapping[Any, object]) -> dict[str, float]:
    """Return the amounts that are numbers above 0. Engines also keep text among their resources."""
    numbers = {as_id(name): as_hint(amount) or 0.0 for name, amount in amounts.items()}
    return {
        name: min(ceil(amount), _MOST_GPUS) if name == "gpu" else min(amount, _LARGEST_AMOUNT)
        for name, amount in numbers.items()
        if amount >= _SMALLEST_AMOUNT and name != "slots" and name.isprintable()
    }


def as_description(given: bodies.TaskDescription) -> bodies.TaskDescription:
    description = given.copy()
    if (kind := given.get("type")) is not None:
        description["type"] = as_id(kind)
    description["workload"] = as_hint(given.get("workload"))
    description["size"] = as_hint(given.get("size"))
    description["slots"] = as_slots(given.get("slots", 1))
    description["resources"] = as_resources(given.get("resources", {}))
    description["labels"] = [*map(as_id, given.get("labels", ()))]
    description["candidates"] = [*map(as_id, given.get("candidates") or ())] or None
    return description


def checked_speeds(speeds: Mapping[Any, float] | None) -> dict[str, float]:
    for name, speed in (speeds or {}).items():
        if (as_hint(speed) or 0.0) < _LOWEST_SPEED:
            raise ConfigurationError("invalid_setting", f"the speed of {name!r} must be above 0")
    return {as_id(name): float(speed) for name, speed in (speeds or {}).items()}
