"""The entry point, which turns a command's failure into a message and an exit code."""

import io
import os
import sys

from raise_cli.app import app
from raise_cli.torch_check import require_torch_if_needed
from service.core.errors import InvalidInputError, SchedulerError


def main() -> None:
    # The matrices are tiny: more threads only add latency. This must come before NumPy loads.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Ids can hold any letter.
    try:
        require_torch_if_needed(sys.argv[1:])
        app(prog_name="raise-scheduler")
    except Exception as error:
        from model_store import ModelError  # It loads NumPy, which would slow down --help.

        if not isinstance(error, SchedulerError | ModelError | OSError):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInputError) else 1)
