"""Checks and converts the values of a parsed file. `place` locates a value in an error message."""

import re
import reprlib
import unicodedata
from math import isfinite
from typing import Any

from raise_client._files.errors import broken

# A mapping or a table's row, after its place in the file.
Record = tuple[str, dict[str, Any]]

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_NUMBER_WITH_COMMA = re.compile(r"[+-]?[\d. ]*,[\d.,]*\d([eE][+-]?\d+)?")
# Pasted text can bring along a zero-width space or a byte-order mark.
_INVISIBLE = "\u200b\ufeff"


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def number(value: object, place: str) -> float | None:
    """Return the value as a finite number, or None if it is absent or blank."""
    if isinstance(value, str):
        value = clean(value).replace("\N{MINUS SIGN}", "-") or None
        if value and _NUMBER_WITH_COMMA.fullmatch(value):
            raise broken(
                f"{place} is {value!r}, which may have a decimal comma or a thousands separator; "
                "write it with a decimal point and no separators"
            )
    if value is None:
        return None
    if type(value) in (int, float) or (isinstance(value, str) and is_number(value)):
        # By way of text, a huge integer becomes infinite and does not raise.
        result = float(str(value))
        if isfinite(result):
            return result
    raise broken(f"{place} is {reprlib.repr(value)}; it must be a finite number, without a unit")


def clean(text: str) -> str:
    """Strip spaces and invisible characters, and normalise accents."""
    if text.isascii():
        return text.strip()
    return unicodedata.normalize("NFC", text.strip().strip(_INVISIBLE).strip())


def optional_name(value: object, place: str) -> str | None:
    if value is None:
        return None
    if type(value) not in (str, int):
        raise broken(f"{place} is {reprlib.repr(value)}; it must be text")
    text = str(value)
    if not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text):
        raise broken(f"{place} is {reprlib.repr(value)}, which is not valid Unicode")
    return clean(text) or None


def name(value: object, place: str) -> str:
    text = optional_name(value, place)
    if text is None:
        raise broken(f"{place} is missing")
    return text


def items(value: object, place: str) -> list[Any]:
    """Return the value as a list, which is empty if the value is absent."""
    if value is None or isinstance(value, list):
        return value or []
    raise broken(f"{place} is {reprlib.repr(value)}; it must be a list")


def refuse_split_numbers(mapping: dict[str, Any], place: str) -> None:
    """Refuse `{runtime: 1,5}`, which YAML reads as a runtime of 1 and an empty field `5`."""
    for key, value in mapping.items():
        if value is None and is_number(key):
            raise broken(
                f"{place} has a stray {key!r}: a number may have a decimal comma; "
                "write it with a decimal point"
            )


def fields(value: object, place: str) -> dict[str, Any]:
    """Return the value as a mapping, which is empty if the value is absent."""
    if value is None or isinstance(value, dict):
        return value or {}
    raise broken(f"{place} is {reprlib.repr(value)}; it must be a mapping of fields")


def records(value: object, place: str) -> list[Record]:
    """Return each mapping of a list, paired with its place."""
    return [
        (f"{place}[{index}]", fields(item, f"{place}[{index}]"))
        for index, item in enumerate(items(value, place))
    ]


def heading(text: str) -> str:
    """Drop the case and punctuation of a column's or field's name: `Time (s)` becomes `time s`."""
    return " ".join(re.findall(r"[^\W_]+", clean(text).casefold()))
