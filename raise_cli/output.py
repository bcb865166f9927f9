"""Results go to standard output; progress and remarks go to standard error."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID
from rich.table import Table

# Takes a stage's name, the steps done and the steps in all.
ShowProgress = Callable[[str, int, int], None]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_WIDTH_WITHOUT_TERMINAL = 240


def remark(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_json(result: dict[str, Any] | list[dict[str, Any]]) -> None:
    print(json.dumps(result, indent=2), flush=True)


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> None:
    """Print a table with text in the first columns, where it is never cut, and then numbers."""
    table = Table(*headings, box=SIMPLE_HEAD)
    for column in table.columns[:text_columns]:
        column.overflow = "fold"
    for column in table.columns[text_columns:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*row)
    # Names come from users' files, and must not be read as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH_WITHOUT_TERMINAL
    console.print(table)


@contextmanager
def progress() -> Iterator[ShowProgress]:
    """Show progress as bars on a terminal, and elsewhere as a line for each tenth of the way."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _progress_lines()
        return
    stages: dict[str, TaskID] = {}
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as bars:

        def show(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                stages[stage] = bars.add_task(stage, total=total)
            bars.update(stages[stage], completed=done)

        yield show


def _progress_lines() -> ShowProgress:
    tenths_shown: dict[str, int] = {}

    def show(stage: str, done: int, total: int) -> None:
        tenths = 10 * done // total if total else 0
        if tenths_shown.get(stage, 0) != tenths:
            tenths_shown[stage] = tenths
            remark(f"{stage}: {done}/{total}")

    return show
