"""Reads the cells of a cloud's price list, such as `$0.34 hourly` and `8X V100`."""

import re
import reprlib
import unicodedata

from raise_client._files import values
from simulator_client.files.errors import broken

# Clouds count 730 hours to the month.
_HOURS = {
    **dict.fromkeys(("secondly", "second", "sec", "s"), 1 / 3600),
    **dict.fromkeys(("minutely", "minute", "min"), 1 / 60),
    **dict.fromkeys(("hourly", "hour", "hr", "hrs", "h"), 1.0),
    **dict.fromkeys(("daily", "day"), 24.0),
    **dict.fromkeys(("weekly", "week"), 168.0),
    **dict.fromkeys(("monthly", "month", "mo"), 730.0),
    **dict.fromkeys(("annually", "yearly", "year"), 8760.0),
}
_PERIOD = re.compile(
    rf"(.*?)\s*(?:(?:/|\bper\b)(?: ?1)?|\ban?\b|\s)\s*({'|'.join(_HOURS)})", re.IGNORECASE
)
_CURRENCY_CODE = re.compile(r"^(?:[A-Z]{2,3}|usd)(?![A-Za-z])|(?<![A-Za-z])(?:[A-Z]{3}|usd)$")
_ABSENT = ("", "unavailable", "not available", "n a", "na", "none", "null", "nan", "unknown", "no")
# Only a decimal point after it shows that a comma in a price stands between thousands.
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(?![\d,])")
_CORES = re.compile(r"([\d.,]+(?:e[+-]?\d+)?)\s*((?:v?cpu|v?core|shared|\().*)?", re.IGNORECASE)
_GPUS = re.compile(
    r"([\d.]+(?:e[+-]?\d+)?)(?:/([1-9]\d*))?([\sx*\N{MULTIPLICATION SIGN}].*)?", re.I
)
# The b of `Gb/s` must be small, since `GB/s` counts bytes.
_RATE = re.compile(
    r"(?:(\d+)\s*x\s*)?(\d+(?:\.\d+)?)\s*([gm])(?:igabit|egabit|bps|bit|(?-i:b)/s)", re.IGNORECASE
)
_LONGEST_CELL = 200


def text_of(cell: object) -> str:
    """Return a cell with plain spaces, or "" if it says that there is no value."""
    text = " ".join(values.clean("" if cell is None else str(cell)).split())[:_LONGEST_CELL]
    return "" if values.heading(text) in _ABSENT else text


def price_per_hour(cell: object, place: str, currencies: set[str]) -> float | None:
    """Parse a price such as `$0.06`, and add its currency to the file's `currencies`."""
    if isinstance(cell, str):
        text, hours = " ".join(values.clean(cell).split()), 1.0
        if len(text) <= _LONGEST_CELL and (match := _PERIOD.fullmatch(text)):
            text, hours = match[1], _HOURS[match[2].lower()]
        codes = {code.upper() for code in _CURRENCY_CODE.findall(text)}
        bare = _CURRENCY_CODE.sub("", text).strip()
        signs = {end for end in bare[:1] + bare[-1:] if unicodedata.category(end) == "Sc"}
        bare = bare.strip("".join(signs)).strip()
        currencies |= signs or {{"USD": "$", "EUR": "€", "GBP": "£"}.get(c, c) for c in codes}
        number = (without_thousands(bare) if "." in bare else bare) or text
        price = values.number(number, f"{place}: the price_per_hour")
        if len(currencies) > 1:
            listed = " and ".join(sorted(currencies))
            raise broken(f"{place}: prices are in {listed}; use one currency")
        return None if price is None else price / hours
    return values.number(cell, f"{place}: the price_per_hour")


def without_thousands(text: str) -> str:
    match = _THOUSANDS.match(text)
    return match[0].replace(",", "") + text[match.end() :] if match else text


def cores(text: str, place: str) -> tuple[int, bool]:
    """Return the whole cores, and whether they are shared or run at full speed only in bursts."""
    match = _CORES.fullmatch(without_thousands(text))
    count = values.number(match[1], place) if match else None
    if not match or not count:
        raise broken(f"{place} are {reprlib.repr(text)}; give a number above 0, such as 8 vCPUs")
    is_limited = count < 1 or bool(re.search("burst|shared", match[2] or "", re.IGNORECASE))
    return max(1, int(count)), is_limited


def gpus(text: str, place: str) -> int:
    """Return the whole GPUs. A part of one, such as `1/2X A10`, is none."""
    if not text:
        return 0
    if not (match := _GPUS.fullmatch(text)):
        raise broken(f"{place} are {reprlib.repr(text)}; give their number, as in 2 or 2X T4")
    return int((values.number(match[1], place) or 0) / int(match[2] or 1))


def bandwidth(text: str) -> float | None:
    """Return the bytes a second in `Up to 12.5 Gigabit`, or None for words such as `Moderate`."""
    if not (match := _RATE.search(without_thousands(text))):
        return None
    bits = int(match[1] or 1) * float(match[2]) * (1e9 if match[3] in "gG" else 1e6)
    return bits / 8 or None
