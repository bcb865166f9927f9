"""Which commands need PyTorch. `scripts/run` installs it only for those.

`python -m raise_cli.torch_check ARGS` exits with 1 if `raise-scheduler ARGS` needs it.
"""

import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import typer

from raise_cli.app import app
from service.core.errors import UnavailableError
from service.settings import ENSEMBLE_POLICIES

_MODULES = ("torch", "torch_geometric")


def needs_torch(arguments: Sequence[str]) -> bool:
    """Return whether this command line trains a network, at once or in a learner."""
    if not arguments or "--help" in arguments:
        return False
    name, *rest = arguments
    if name not in ("demo", "serve"):
        return name in ("bench", "learn", "train")
    group: Any = typer.main.get_command(app)
    # Bad input is left for the command itself to report.
    flags = group.commands[name].make_context(name, rest, resilient_parsing=True).params
    if name == "demo":
        return bool(flags["keep"])
    return flags["learner"] in ("process", "thread") and flags["policy"] in ENSEMBLE_POLICIES


def require_torch_if_needed(arguments: Sequence[str]) -> None:
    """Refuse at start-up a command that would fail later, for lack of PyTorch."""
    missing = [name for name in _MODULES if not find_spec(name)]
    if missing and needs_torch(arguments):
        alternative = {"serve": ", or give --learner off", "demo": ", or leave out --keep"}
        raise UnavailableError(
            "missing_torch",
            f"this command needs {' and '.join(missing)}; install all of raise-scheduler's "
            f"dependencies, as in `pip install .`{alternative.get(arguments[0], '')}",
        )


if __name__ == "__main__":
    sys.exit(needs_torch(sys.argv[1:]))
