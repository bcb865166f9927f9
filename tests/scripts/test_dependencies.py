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
CLIENT = "raise_client/pyproject.toml"
# The extras whose engines have environments of their own, and the modules that come with each.
SEPARATE_EXTRAS = {
    "airflow": {"airflow", "celery", "kombu", "pydantic", "sqlalchemy"},
    "snakemake": {
        "snakemake",
        "snakemake_interface_common",
        "snakemake_interface_executor_plugins",
        "snakemake_interface_scheduler_plugins",
    },
}


def project_in(project_file):
    return tomllib.loads((ROOT / project_file).read_text())["project"]


def declared(project_file, left_out=("dev",)):
    project = project_in(project_file)
    optional = project["optional-dependencies"]
    extras = [each for name, each in optional.items() if name not in left_out]
    return [Requirement(each) for group in (project["dependencies"], *extras) for each in group]


def pinned(requirement, lines):
    [version] = [
        version
        for name, _, version in (line.partition("==") for line in lines)
        if canonicalize_name(name.partition("[")[0]) == canonicalize_name(requirement.name)
    ]
    return version


def imported(package):
    """Yield what the package imports, less an engine's modules in that engine's own files."""
    for file in (ROOT / package).rglob("*.py"):
        path = file.relative_to(ROOT)
        if not {".venv", "build"} & {*path.parts}:
            own = [modules for name, modules in SEPARATE_EXTRAS.items() if name in str(path)]
            yield from {*imported_by(file)}.difference(*own)


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", PACKAGES)
def test_every_library_that_is_imported_is_declared(package):
    requirements = declared(CLIENT if package == "raise_client" else "pyproject.toml")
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
    for requirement in declared("pyproject.toml") + declared(CLIENT, SEPARATE_EXTRAS):
        for lines in (floors, pins):
            assert pinned(requirement, lines) in requirement.specifier, requirement


@pytest.mark.parametrize("extra", SEPARATE_EXTRAS)
def test_an_engines_example_pins_it_within_its_extras_range(extra):
    files = (ROOT / "examples" / extra).glob("*.txt")
    pins = [*{line for file in files for line in file.read_text().splitlines()}]
    for requirement in map(Requirement, project_in(CLIENT)["optional-dependencies"][extra]):
        assert pinned(requirement, pins) in requirement.specifier, requirement
