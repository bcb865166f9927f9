"""Reads amounts of cores, memory and GPUs as people write them."""

import re
import reprlib

from pydantic import ByteSize, TypeAdapter

from raise_client._files import values
from raise_client._files.errors import broken

BYTE_UNITS = ("bytes", "KB", "KiB", "MB", "MiB", "GB", "GiB", "TB", "TiB")
# No machine has less memory, so a smaller number must be in some other unit.
_LEAST_BARE_BYTES = 1e9
_WITH_UNIT = re.compile(r"(.*[\d.])\s*([A-Za-z]+)", re.DOTALL)
# Kubernetes writes GiB as Gi.
_UNIT = re.compile(r"b|bytes?|[kmgtp](i|ib|b)", re.IGNORECASE)
_BYTE_SIZE = TypeAdapter(ByteSize)


def byte_size(value: object, place: str, unit: str | None = None) -> float | None:
    """Return the bytes in a size such as `24 GiB`. A bare number is in `unit`, if there is one."""
    if isinstance(value, str) and (match := _WITH_UNIT.fullmatch(values.clean(value))):
        value, unit = match.groups()
        if unit.upper() in ["K", "M", "G", "T", "P"]:
            raise broken(
                f"{place} is {match[0]!r}, which may count in thousands or in 1,024s; "
                f"write {value} {unit.upper()}B or {value} {unit.upper()}iB"
            )
        if not _UNIT.fullmatch(unit):
            raise broken(f"{place} is {reprlib.repr(match[0])}; give a size such as 24 GiB")
    number = values.number(value, place)
    if number is None:
        return None
    if number < 0:
        raise broken(f"{place} is {number:g}; give 0 or more")
    if unit is None and 0 < number < _LEAST_BARE_BYTES:
        raise broken(f"{place} is {number:g}, in no unit; write {number:g} GiB or {number:g} MiB")
    symbol = re.sub(r"ytes?$|(?<=i)$", lambda end: "" if end[0] else "b", (unit or "b").lower())
    return round(number * _BYTE_SIZE.validate_python(f"1{symbol}"), 0)


def whole_number(value: object, place: str, least: int = 0) -> int | None:
    number = values.number(value, place)
    if number is not None and not (number.is_integer() and number >= least):
        raise broken(f"{place} is {number:g}; give a whole number from {least} up")
    return None if number is None else int(number)
