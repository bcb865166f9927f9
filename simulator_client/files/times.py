"""Reads dates and durations as engines, spreadsheets and people write them."""

import re
import reprlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime, time
from functools import lru_cache

import pytimeparse2
from dateutil import parser

from simulator_client.files.errors import broken

# Unix time reaches this in the year 5138, but its milliseconds passed it in 1973.
LATEST_SECONDS = 1e11

_LONGEST = 64
_ISO = re.compile(r"\d{4}-\d\d-\d\d($|[ T]\d\d)")
_DAY_AND_MONTH = re.compile(r"(?:[A-Za-z]+,? )?(\d\d?)[/.-](\d\d?)[/.-](\d{4}|\d\d)(?!\d)")
_DAY_THEN_TIME = re.compile(r"(.*\d{4}.*?)[ ,]+(\d\d?:\d\d(?::\d\d)?)([.,]\d+)?")
# A part that the text lacks differs between the readings with these two as defaults.
_DEFAULTS = datetime(2001, 1, 1), datetime(2004, 3, 2)
_ZONE_NAME = re.compile(r"(?<=[\d ])(?!UTC|GMT|[AP]M)[A-Z]{3,5}\b")
_MONTH_OR_WEEKDAY = parser.parserinfo()
_SLURM_DAYS = re.compile(r"(\d+)-(?=\d+:\d\d:\d\d)")
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=(\d\d?|\d{4,})(?!\d))")
_TWO_POINTS = re.compile(r"\.\d*\.")
_ADVICE = "write it as 2026-01-31 14:05:00"


class Dates:
    """Reads the dates of one file.

    `all_dates` yields them again. It is called if 01/02/2026 turns up, to find a date that tells
    whether days or months come first.
    """

    def __init__(self, all_dates: Callable[[], Iterable[str]]) -> None:
        self._all_dates = all_dates
        self._day_first: bool | None = None
        self._has_zone: bool | None = None

    def seconds(self, text: str, what: str) -> float:
        """Return the Unix time. A date without a time zone is taken to be in UTC."""
        moment = self._moment(text, what)
        has_zone = moment.tzinfo is not None
        if self._has_zone is None:
            self._has_zone = has_zone
        if has_zone != self._has_zone:
            raise broken(f"{what} is {text!r}: give a time zone in every row or in none")
        return (moment if has_zone else moment.replace(tzinfo=UTC)).timestamp()

    def _moment(self, text: str, what: str) -> datetime:
        if _ISO.match(text):
            with suppress(ValueError):
                return datetime.fromisoformat(text)
        moment = None
        if len(text) <= _LONGEST:
            moment = _parse(text, self._is_day_first(text, what))
        if moment is None:
            raise broken(
                f"{what} {reprlib.repr(text)} is ambiguous or no whole date, with its day, month "
                f"and year, and any time zone as an offset; {_ADVICE}"
            )
        return moment

    def _is_day_first(self, text: str, what: str) -> bool:
        match = _DAY_AND_MONTH.match(text)
        if match is None or int(match[1]) == int(match[2]):
            return False
        if self._day_first is None:
            orders = map(_order_of, self._all_dates())
            self._day_first = next((order for order in orders if order is not None), None)
        if self._day_first is None:
            raise broken(
                f"{what} {text!r} is ambiguous: the day or the month may come first, and no other "
                f"date in the file tells; {_ADVICE}"
            )
        if _order_of(text) not in (None, self._day_first):
            raise broken(f"{what} {text!r} has its day and month in another order; {_ADVICE}")
        return self._day_first


def _order_of(text: str) -> bool | None:
    """Say whether the day comes before the month, if the numbers tell."""
    match = _DAY_AND_MONTH.match(text)
    if match is None or max(int(match[1]), int(match[2])) <= 12:
        return None
    return int(match[1]) > 12


def _parse(text: str, day_first: bool) -> datetime | None:
    # The parser is slow, and a long file has few distinct days and times of day.
    if match := _DAY_THEN_TIME.fullmatch(text):
        day = _whole_date(match[1], day_first)
        with suppress(ValueError):
            clock = time.fromisoformat(re.sub(r"^(?=\d:)", "0", match[2]) + (match[3] or ""))
            return day and datetime.combine(day, clock)
    return _whole_date(text, day_first)


@lru_cache(4096)
def _whole_date(text: str, day_first: bool) -> datetime | None:
    # A name such as CST stands for several zones.
    for name in _ZONE_NAME.findall(text):
        if _MONTH_OR_WEEKDAY.month(name) is None and _MONTH_OR_WEEKDAY.weekday(name) is None:
            return None
    try:
        first, second = (parser.parse(text, default=each, dayfirst=day_first) for each in _DEFAULTS)
        first.utcoffset()
    except (ValueError, OverflowError):
        return None
    return first if first == second else None


def may_be_spreadsheet_days(number: float) -> bool:
    """Say whether a spreadsheet could have saved a date of 2009 to 2042 as this number."""
    return 40_000 < number < 52_000


def with_decimal_point(text: str) -> str:
    """Replace a comma that cannot separate thousands: `7,5 GB`, but not `1,500`."""
    return _DECIMAL_COMMA.sub(".", text) if "," in text else text


def duration(text: str, what: str) -> float:
    """Return the seconds in `90`, `1h 2m 3s`, `325ms`, `05:30` or Slurm's `1-02:00:00`."""
    seconds = _duration(text) if len(text) <= _LONGEST else None
    if seconds is None or not 0 <= seconds < 1e12:
        raise broken(
            f"{what} is {reprlib.repr(text)}; give a duration from 0 up, such as 90, 1h 2m or "
            "01:02:00, with a decimal point and no separators"
        )
    return seconds


@lru_cache(2**17)
def _duration(text: str) -> float | None:
    text = _SLURM_DAYS.sub(r"\1d ", with_decimal_point(text))
    seconds = None if _TWO_POINTS.search(text) else pytimeparse2.parse(text)
    return float(seconds) if isinstance(seconds, int | float) else None
