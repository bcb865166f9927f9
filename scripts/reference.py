"""Rewrites the manual's generated tables from the code. With --check, it only names stale pages.

A table stands between the lines `<!-- NAME -->` and `<!-- end -->`. `_TABLES` has the names.
"""

import re
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, get_args, get_origin

from fastapi.testclient import TestClient
from pydantic import BaseModel
from typer.main import get_group

from raise_cli.app import app as command_line
from service.api import bodies, json_shape
from service.api.app import create_app
from service.api.routes.plans import MAX_TIME_LIMIT
from service.api.schemas import fields, requests
from service.core import limits, resources, specs, state
from service.planning import request as planning
from service.runtime.plan_queue import MAX_PENDING
from service.settings import VARIABLE_PREFIX, Settings

ROOT = Path(__file__).resolve().parents[1]
_BLOCK = re.compile(r"^<!-- (\w+) -->\n.*?^<!-- end -->$", re.DOTALL | re.MULTILINE)

_UNITS = {"SECONDS": "s", "KIB": "KiB"}

# The first row has the headings.
_Rows = Iterator[tuple[str, ...]]


@cache
def _service() -> tuple[dict[str, Any], str]:
    """Return the OpenAPI document and the metrics of a service that never listens."""
    with TemporaryDirectory() as folder:
        app = create_app(Settings(data_dir=Path(folder), redis_url=None, policy="eft"))
        with TestClient(app) as client:
            return app.openapi(), client.get("/metrics").text


def _first_sentence(text: str) -> str:
    return re.split(r"\.\s", text)[0].removesuffix(".")


def _commands() -> _Rows:
    yield "command", "job"
    for name, command in get_group(command_line).commands.items():
        yield f"`{name}`", _first_sentence(command.help or "")


def _settings() -> _Rows:
    yield "flag", "default", "meaning"
    for name, field in Settings.model_fields.items():
        flag = str(field.validation_alias or name).removeprefix(VARIABLE_PREFIX).lower()
        meaning, _, default = (field.description or "").partition("  [default: ")
        default = f"`{field.default}`" if field.default else default.removesuffix("]")
        if field.title in _UNITS:
            default += f" {_UNITS[field.title]}"
        if get_origin(field.annotation) is Literal:
            meaning += f" One of {', '.join(f'`{each}`' for each in get_args(field.annotation))}"
        yield f"`--{flag.replace('_', '-')}`", default, meaning.removesuffix(".")


def _routes() -> _Rows:
    yield "route", "job"
    for path, operations in _service()[0]["paths"].items():
        for method, operation in operations.items():
            yield f"`{method.upper()} {path}`", _first_sentence(operation["description"])


def _fields(model: type[BaseModel], noun: str) -> _Rows:
    yield f"{noun} field", "meaning"
    for name, field in model.model_fields.items():
        if field.description:
            yield f"`{name}`", field.description.removesuffix(".")


def _metrics() -> _Rows:
    yield "metric", "meaning"
    for name, meaning in sorted(re.findall(r"^# HELP (raise_\w+) (.*)", _service()[1], re.M)):
        yield f"`{name}`", meaning.removesuffix(".")


def _limits() -> _Rows:
    yield "what", "at most"
    unfinished = Settings.model_fields["max_unfinished_tasks"].default
    for what, limit in (
        ("MiB in a body", bodies.MAX_BODY_BYTES // 2**20),
        ("Levels of JSON in a body", json_shape.MAX_DEPTH),
        ("Values in a body", json_shape.MAX_VALUES),
        ("Seconds that a request may pause", bodies.STALL_SECONDS),
        ("Tasks in a workflow, and tasks or events in a request", limits.MAX_TASKS),
        ("Dependencies in a workflow", limits.MAX_EDGES),
        ("Unfinished tasks in a pool, by default", unfinished),
        ("Their parents, inputs and the like", limits.REFERENCES_A_TASK * unfinished),
        ("Tasks of ended workflows that a pool remembers", state.FINISHED_TASKS_KEPT),
        ("Pools", limits.MAX_POOLS),
        ("Machines in a pool", limits.MAX_MACHINES),
        ("Slots in a pool", limits.MAX_POOL_SLOTS),
        ("Slots of a machine", specs.MAX_SLOTS),
        ("Resources' names in a pool", resources.MAX_RESOURCE_NAMES),
        ("Characters in an id", fields.MAX_ID_LENGTH),
        ("Characters in the name of an owner, engine or resource", fields.MAX_NAME_LENGTH),
        ("Seconds of `wait` in `/dispatch`", requests.MAX_WAIT_SECONDS),
        ("Tasks in a request for `/run-times`", limits.MAX_TASKS_TAUGHT),
        ("Tasks in a plan", planning.MAX_TASKS),
        ("Dependencies in a plan", planning.MAX_EDGES),
        ("Machines in a plan", planning.MAX_MACHINES),
        ("MiB in a body for `/plan`", bodies.MAX_PLAN_BYTES // 2**20),
        ("Seconds of search in `/plan`", MAX_TIME_LIMIT),
        ("Pending requests for `/plan`", MAX_PENDING),
    ):
        yield what, f"{limit:,.0f}"


_TABLES: dict[str, Callable[[], _Rows]] = {
    "commands": _commands,
    "settings": _settings,
    "routes": _routes,
    "machine": lambda: _fields(requests.MachineIn, "machine"),
    "task": lambda: _fields(requests.TaskIn, "task"),
    "metrics": _metrics,
    "limits": _limits,
}


def _generated(block: re.Match[str]) -> str:
    headings, *rows = _TABLES[block[1]]()
    lines = [f"| {' | '.join(row)} |" for row in (headings, *rows)]
    lines.insert(1, "|---" * len(headings) + "|")
    return "\n".join([f"<!-- {block[1]} -->", "", *lines, "", "<!-- end -->"])


def main(arguments: list[str]) -> None:
    if arguments not in ([], ["--check"]):
        raise SystemExit(__doc__)
    stale = []
    for page in sorted((ROOT / "docs").rglob("*.md")):
        text = page.read_text()
        if (current := _BLOCK.sub(_generated, text)) != text:
            stale.append(str(page.relative_to(ROOT)))
            if not arguments:
                page.write_text(current)
    if stale and arguments:
        raise SystemExit(f"stale: {', '.join(stale)}; run .venv/bin/python scripts/reference.py")


if __name__ == "__main__":
    main(sys.argv[1:])
