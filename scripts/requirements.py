"""Prints requirements for pip, derived from the pyproject.toml files.

requirements.py floors                  every dependency of .venv, pinned to its lowest version
requirements.py without-torch EXTRAS    what `.[EXTRAS]` needs, less PyTorch and what needs it
"""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SERVICE, CLIENT = ROOT / "pyproject.toml", ROOT / "raise_client" / "pyproject.toml"
# These extras' engines have environments of their own, with their pins in examples/EXTRA.
SEPARATE_EXTRAS = ("airflow", "snakemake")

_FLOOR = re.compile(r"(?P<name>[\w.-]+)(\[.*\])?>=(?P<version>[\d.]+)(,.*)?")


def declared(project_file: Path, extras: list[str] | None = None) -> list[str]:
    """Return a project's dependencies and its extras': by default, those in .venv but `dev`."""
    project = tomllib.loads(project_file.read_text())["project"]
    optional = project["optional-dependencies"]
    if extras is None:
        extras = [extra for extra in optional if extra not in ("dev", *SEPARATE_EXTRAS)]
    return [*project["dependencies"], *(each for extra in extras for each in optional[extra])]


def floor(requirement: str) -> str:
    """Return the pin of a requirement's lowest version."""
    match = _FLOOR.fullmatch(requirement)
    if not match:
        raise SystemExit(f"error: {requirement!r} has no floor; write it as NAME>=VERSION")
    return f"{match['name']}=={match['version']}"


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["floors"]:
            # If the two projects give one package different floors, pip reports the conflict.
            lines = sorted({floor(each) for each in declared(SERVICE) + declared(CLIENT)})
        case ["without-torch", extras]:
            needed = declared(SERVICE, extras.split(","))
            lines = [each for each in needed if not each.startswith("torch")]
        case _:
            raise SystemExit(__doc__)
    print(*lines, sep="\n")
