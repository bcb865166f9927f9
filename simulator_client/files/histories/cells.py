"""Converts the cells of an engine's table. `what` names the column in an error message."""

import re
from functools import lru_cache
from math import inf

from raise_client._files import values
from raise_client._files.amounts import byte_size, whole_number
from service.core.resources import MAX_AMOUNT
from simulator_client.files.errors import broken
from simulator_client.files.times import LATEST_SECONDS, Dates, with_decimal_point

_EARLIEST_UNIX_TIME = 1e8
_ROUNDED = re.compile(r"\d[.,]?\d{0,9}E\+?\d+", re.IGNORECASE)
_BINARY_UNIT = re.compile(r"(?<=[\d ])([KMGTP])(?:i?B)?$", re.IGNORECASE)


def number(text: str, what: str) -> float:
    amount = float(text) if text.isdecimal() else values.number(with_decimal_point(text), what)
    if amount is None or not 0 <= amount < inf:
        raise broken(f"{what} is {text[:40]!r}; give a number from 0 up")
    return amount


@lru_cache(1024)
def count(text: str, what: str) -> int:
    return whole_number(with_decimal_point(text), what) or 0


@lru_cache(2**16)
def size(text: str, what: str, unit: str | None = "bytes", is_binary: bool = True) -> float:
    """Return the bytes in a size. Nextflow and Slurm write GB or G, and mean GiB."""
    if unit == "bytes" and text.isdecimal():
        amount = float(text)
    else:
        text = with_decimal_point(text)
        amount = byte_size(_BINARY_UNIT.sub(r"\1iB", text) if is_binary else text, what, unit) or 0
    if amount > MAX_AMOUNT:
        raise broken(f"{what} is {text[:40]!r}, which is over the limit of {MAX_AMOUNT:g} bytes")
    return amount


def moment(text: str, what: str, dates: Dates, may_count_from_zero: bool = False) -> float:
    """Return the seconds of a date, or of a Unix time in seconds or milliseconds."""
    if ":" in text or not (text.isdecimal() or values.is_number(with_decimal_point(text))):
        return dates.seconds(text, what)
    seconds = number(text, what)
    if seconds >= _EARLIEST_UNIX_TIME and _ROUNDED.fullmatch(text):
        raise broken(f"{what} is {text}, which a spreadsheet has rounded; use the original file")
    if seconds >= 1000 * LATEST_SECONDS or not (
        may_count_from_zero or seconds >= _EARLIEST_UNIX_TIME
    ):
        raise broken(
            f"{what} is {text[:40]}, which is no Unix time and may be a spreadsheet's count of "
            "days; write it as 2026-01-31 14:05:00"
        )
    return seconds / 1000 if seconds > LATEST_SECONDS else seconds
