"""What the pyproject.toml files declare. `scripts/test-floors` tests the floors themselves."""

import ast
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("examples", "model_store", "raise_cli", "raise_client", "service", "simulator_client")


def declared(project_file):
    project = tomllib.loads((ROOT / project_file).read_text())["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    return [Requirement(each) for group in (project["dependencies"], *extras) for each in group]


def imported(package):
    for file in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", PACKAGES)
def test_every_library_that_is_imported_is_declared(package):
    requirements = declared(
        "raise_client/pyproject.toml" if package == "raise_client" else "pyproject.toml"
    )
    # An extra of Dask's is a package of that name, at the same version.
    names = {canonicalize_name(name) for each in requirements for name in (each.name, *each.extras)}
    providers = packages_distributions()
    libraries = {*imported(package)} - sys.stdlib_module_names - {*PACKAGES}
    assert libraries
    assert {
        name for name in libraries if not names & {*map(canonicalize_name, providers[name])}
    } == set()


def test_every_dependency_has_one_floor_and_a_pin_within_its_range():
    command = [sys.executable, ROOT / "scripts" / "requirements.py", "floors"]
    floors = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    for requirement in declared("pyproject.toml") + declared("raise_client/pyproject.toml"):
        for lines in (floors, pins):
            [version] = [
                version
                for name, _, version in (line.partition("==") for line in lines)
                if canonicalize_name(name) == canonicalize_name(requirement.name)
            ]
            assert version in requirement.specifier, requirement
