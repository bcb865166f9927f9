"""Streams the rows of a delimited file, which may be far too large to hold as text."""

import csv
import gzip
import io
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO

from bs4 import UnicodeDammit

from raise_client._files.errors import FileError
from raise_client._files.tables import NOT_DATA
from raise_client._files.text import ENCODINGS, GZIP_MAGIC
from raise_client._files.values import clean, heading
from service.core.errors import InvalidInputError
from simulator_client.files.errors import broken

MAX_TABLE_BYTES = 2 * 2**30
_LONGEST_LINE = 2**20
_HEAD_BYTES = 2**16
_SEPARATORS = "\t|;,"
_LINES_SEARCHED_FOR_HEADER = 50

# Each column that a reader wants, and the headings that it goes by, the preferred one first.
Columns = Mapping[str, Sequence[str]]
Row = dict[str, str]


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == GZIP_MAGIC else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise broken(f"the gzip data is damaged or cut short: {error}") from error
    except OSError as error:
        raise broken(f"cannot read it: {error.strerror}") from error


class Head:
    """The start of a file, which tells its encoding and its format."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _opened(path) as file:
            data = file.read(_HEAD_BYTES)
        # UTF-8 that is cut inside a character would be taken for another encoding.
        if len(data) == _HEAD_BYTES:
            data = data[: len(data.rstrip(bytes(range(0x80, 0x100)))) // 2 * 2]
        decoded = UnicodeDammit(data, user_encodings=ENCODINGS)
        self.encoding = decoded.original_encoding or "utf-8"
        self.text = (decoded.unicode_markup or "").lstrip("\ufeff")

    def headers(self) -> Iterator["Table"]:
        """Yield each way to read one of the first lines as a header, the widest first."""
        lines = islice(io.StringIO(self.text, newline=None), _LINES_SEARCHED_FOR_HEADER)
        tables = [
            Table(self, separator, number, [heading(cell) for cell in line.split(separator)])
            for number, line in enumerate(lines, 1)
            for separator in _SEPARATORS
            if separator in line and not line.startswith(NOT_DATA)
        ]
        yield from sorted(tables, key=lambda table: -len({*table.headings} - {""}))

    def lines(self) -> Iterator[str]:
        total = 0
        with (
            _opened(self.path) as file,
            io.TextIOWrapper(file, self.encoding, errors="replace") as text,
        ):
            while line := text.readline(_LONGEST_LINE):
                total += len(line)
                if len(line) == _LONGEST_LINE or total > MAX_TABLE_BYTES:
                    limit = "2 GiB" if total > MAX_TABLE_BYTES else "1 MiB in one line"
                    raise InvalidInputError(
                        "file_too_large", f"it holds over {limit}, which is the limit"
                    )
                yield line


@dataclass
class Table:
    head: Head
    separator: str
    header_line: int
    headings: list[str]

    @cached_property
    def _keys(self) -> list[str]:
        return [*map(_squeezed, self.headings)]

    def has(self, headings: Iterable[str]) -> int:
        """Return how many of these headings it has."""
        return len({*map(_squeezed, headings)} & {*self._keys})

    def positions(self, columns: Columns) -> dict[str, int]:
        found = {}
        for column, names in columns.items():
            if name := next((name for name in map(_squeezed, names) if name in self._keys), None):
                if self._keys.count(name) > 1:
                    raise broken(f"line {self.header_line}: two columns are headed {name!r}")
                found[column] = self._keys.index(name)
        return found

    def rows(
        self, columns: Columns, blank: Collection[str] = (), free_text: Sequence[str] = ()
    ) -> Iterator[tuple[int, Row | None]]:
        """Yield each row's line and its cells, less the `blank` ones. A repeated header is None.

        The `free_text` columns may hold the separator unquoted, each of them equally often.
        """
        positions, width = self.positions(columns), len(self.headings)
        wanted, blank = [*positions.items()], {"", *blank}
        loose = sorted(positions[column] for column in free_text if column in positions)
        first = next(index for index, name in enumerate(self.headings) if name)
        header_start = None
        for line, cells in self._split() if free_text else self._parsed():
            if line <= self.header_line:
                header_start = cells[first] if first < len(cells) else None
                continue
            if len(cells) != width:
                cells = self._fitted(cells, loose, line)
            if cells[first] == header_start and [*map(heading, cells)] == self.headings:
                yield line, None
                continue
            row = {name: text for name, i in wanted if (text := clean(cells[i])) not in blank}
            if row and not cells[0].startswith(NOT_DATA):
                yield line, row

    def cells(
        self, columns: Columns, names: Sequence[str], free_text: Sequence[str] = ()
    ) -> Iterator[str]:
        """Yield every cell of the named columns."""
        for _, row in self.rows(columns, free_text=free_text):
            yield from (row[name] for name in names if row and name in row)

    def _split(self) -> Iterator[tuple[int, list[str]]]:
        """Split a format that never quotes, unless a spreadsheet has saved it since."""
        for number, line in enumerate(self.head.lines(), 1):
            cells = line.rstrip("\n").split(self.separator)
            if '"' in line and any(cell.lstrip().startswith('"') for cell in cells):
                quoted = next(csv.reader([line], delimiter=self.separator, skipinitialspace=True))
                cells = quoted if len(quoted) >= len(self.headings) else cells
            yield number, cells

    def _parsed(self) -> Iterator[tuple[int, list[str]]]:
        lines = islice(self.head.lines(), self.header_line - 1, None)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        number = self.header_line
        try:
            for cells in reader:
                yield number, cells
                number = self.header_line + reader.line_num
        except csv.Error as error:
            raise broken(f"line {number}: bad CSV: {error}; a quote may be left open") from error

    def _fitted(self, cells: list[str], loose: list[int], line: int) -> list[str]:
        """Return as many cells as there are headings."""
        width = len(self.headings)
        while len(cells) > width and not cells[-1].strip() and not loose:
            cells.pop()
        extra = len(cells) - width
        if extra <= 0 or cells[0].startswith(NOT_DATA) or not "".join(cells).strip():
            return [*cells, *[""] * -extra][:width]
        if not loose or extra % len(loose):
            if not "".join(cells[width:]).strip():
                return cells[:width]
            raise broken(
                f"line {line} has {len(cells)} cells under {width} headings; a number may have a "
                "decimal comma, or a name the separator: quote that cell"
            )
        span = extra // len(loose) + 1
        for position in loose:
            cells[position : position + span] = [
                self.separator.join(cells[position : position + span])
            ]
        return cells


def _squeezed(name: str) -> str:
    """Make `Job ID`, `job_id` and `JobID` one heading."""
    return name.replace(" ", "")


def at_line(line: int, error: FileError | InvalidInputError) -> InvalidInputError:
    return InvalidInputError(error.code, f"line {line}: {error.detail}")
