"""CSV as people and spreadsheets write it: any common separator, title rows and blank rows."""

import csv
import io
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from service.core.errors import InvalidInputError
from simulator_client.reading.errors import broken
from simulator_client.reading.values import clean, heading

_SEPARATORS = ",;\t|"
_ROWS_SEARCHED_FOR_HEADER = 50

# Each column that a reader wants, and the headings that it goes by.
Columns = Mapping[str, Collection[str]]


class Table(NamedTuple):
    # Each row's place, and its cells under the wanted columns' names.
    rows: list[tuple[str, dict[str, str]]]
    ignored_headings: list[str]


class _Header(NamedTuple):
    separator: str
    line: int
    cells: list[str]


def column_named(text: str, columns: Columns) -> str | None:
    return next((column for column, names in columns.items() if heading(text) in names), None)


def parse_table(text: str, columns: Columns, required: str) -> Table | None:
    """None if no row has a heading for the `required` column."""
    header = _find_header(text, columns, required)
    if header is None:
        return None
    positions: dict[str, int] = {}
    ignored = []
    for position, cell in enumerate(header.cells):
        column = column_named(cell, columns)
        if column is None:
            ignored += [cell] if cell else []
        elif positions.setdefault(column, position) != position:
            first = header.cells[positions[column]]
            raise broken(f"line {header.line}: {first!r} and {cell!r} both give the {column}")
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
    """The row that names most of the wanted columns, under the separator that splits it best."""
    best, best_score = None, (0, 0)
    for separator in _SEPARATORS:
        # The wrong separator may well trip over the quotes.
        with suppress(InvalidInputError):
            for line, cells in islice(_rows(text, separator), _ROWS_SEARCHED_FOR_HEADER):
                named = {column_named(cell, columns) for cell in cells} - {None}
                if required in named and (len(named), len(cells)) > best_score:
                    best, best_score = _Header(separator, line, cells), (len(named), len(cells))
    return best


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Without blank rows, comments, and empty cells at a row's end."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [clean(cell) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not (cells[0] + " ").startswith("# "):
                yield reader.line_num, cells
    except csv.Error as error:
        raise broken(f"line {reader.line_num}: bad CSV: {error}") from error
