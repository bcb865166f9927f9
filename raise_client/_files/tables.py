"""Reads CSV as people and spreadsheets write it: any common separator, titles and blank rows."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from raise_client._files.errors import FileError, Remark, broken
from raise_client._files.values import Record, clean, heading

_SEPARATORS = ",;\t|"
_ROWS_SEARCHED_FOR_HEADER = 50
_DATUM = re.compile(r"[+-]?\.?\d")
# A comment, and the fence around a table that was pasted from Markdown.
NOT_DATA = ("# ", "```")
_END_MARK = "\uffff"

# Each column that a reader wants, and the headings that it goes by.
Columns = Mapping[str, Collection[str]]


class Table(NamedTuple):
    # Each row's place, and its cells under the wanted columns' names.
    rows: list[Record]
    ignored_headings: list[str]

    def remark_on_ignored(self, path: Path, columns: Columns, remark: Remark) -> None:
        if ignored := ", ".join(map(repr, self.ignored_headings)):
            # Columns that differ only in their unit are named once.
            read = dict.fromkeys(column.partition(" in ")[0] for column in columns)
            remark(f"{path}: ignored {ignored}; only {', '.join(read)} are read")


class _Header(NamedTuple):
    separator: str
    line: int
    cells: list[str]


def column_named(text: str, columns: Columns) -> str | None:
    return next((column for column, names in columns.items() if heading(text) in names), None)


def parse_table(text: str, columns: Columns, required: str) -> Table | None:
    """Return the table's rows, or None if no row has a heading for the `required` column."""
    header = _find_header(text, columns, required)
    if header is None:
        return None
    positions: dict[str, int] = {}
    for column, names in columns.items():
        # A column's own name goes before its other headings.
        found = [
            i for name in names for i, cell in enumerate(header.cells) if heading(cell) == name
        ]
        if len(found) > 1 and heading(header.cells[found[1]]) == heading(header.cells[found[0]]):
            first, second = (header.cells[position] for position in found[:2])
            raise broken(f"line {header.line}: {first!r} and {second!r} both give the {column}")
        if found:
            positions[column] = found[0]
    ignored = [cell for i, cell in enumerate(header.cells) if cell and i not in positions.values()]
    rows = []
    for line, cells in _rows(text, header.separator):
        if line <= header.line or cells == header.cells:
            continue
        if len(cells) > len(header.cells):
            raise broken(
                f"line {line} has {len(cells)} cells under {len(header.cells)} headings "
                f"({header.separator.join(cells)[:80]!r}); a number may have a decimal comma: "
                "write it with a decimal point"
            )
        cells += [""] * (len(header.cells) - len(cells))
        rows.append((f"line {line}", {name: cells[i] for name, i in positions.items()}))
    return Table(rows, ignored)


def _find_header(text: str, columns: Columns, required: str) -> _Header | None:
    """Return the likeliest header row. A title can name the columns too, but has no data below."""
    best, best_score = None, (False, 0, 0)
    for separator in _SEPARATORS:
        rows: list[tuple[int, list[str]]] = []
        # The wrong separator may well trip over the quotes.
        with suppress(FileError):
            rows.extend(islice(_rows(text, separator), _ROWS_SEARCHED_FOR_HEADER))
        for (_, cells), (_, below) in zip_longest(rows, rows[1:], fillvalue=(0, [])):
            named = [column_named(cell, columns) for cell in cells]
            if required in named:
                value = "".join(below[named.index(required) :][:1])
                score = (bool(_DATUM.match(value)), len({*named} - {None}), len(cells))
                if score > best_score:
                    # A header that is repeated for each section counts from its first time.
                    first = next(number for number, same in rows if same == cells)
                    best, best_score = _Header(separator, first, cells), score
    return best


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line and cells, less blank rows, comments and trailing empty cells."""
    # The reader closes an open quote silently at the end, so it must get to see this last row.
    lines = io.StringIO(f"{text}\n{_END_MARK}")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        line = 1
        for row in reader:
            if row == [_END_MARK]:
                return
            if row and row[-1].endswith(_END_MARK):
                raise broken(f"line {line}: a quote is never closed")
            cells = [clean(cell) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if "".join(cells).strip(_SEPARATORS) and not (cells[0] + " ").startswith(NOT_DATA):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise broken(f"line {line}: bad CSV: {error}; a quote may be left open") from error
