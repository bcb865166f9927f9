"""The entry point, which turns a command's failure into a message and an exit code."""

import io
import os
import sys

import typer

from raise_cli import operators
from raise_cli.building import app_of
from service.core.errors import InvalidInputError, SchedulerError


def main() -> None:
    # The matrices are tiny: more threads only add latency. This must come before NumPy loads.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Ids can hold any letter.
    try:
        _app_for(sys.argv[1:])(prog_name="raise-scheduler")
    except Exception as error:
        if not isinstance(error, SchedulerError | OSError):
            from model_store import ModelError  # It loads NumPy, which is slow.

            if not isinstance(error, ModelError):
                raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInputError) else 1)


def _app_for(arguments: list[str]) -> typer.Typer:
    """Return an app that has the command. The operators' own starts in a fraction of the time."""
    if arguments and arguments[0] in (command.__name__ for command in operators.COMMANDS):
        return app_of(operators.COMMANDS)
    from raise_cli.app import app
    from raise_cli.torch_check import require_torch_if_needed

    require_torch_if_needed(arguments)
    return app
