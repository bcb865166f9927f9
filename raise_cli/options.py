"""Flags that more than one command takes."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from service.settings import MIN_LEARNER_CPU, MIN_WINDOW, LogFormat, PolicyName

DEFAULT_URL = "http://127.0.0.1:8000"


def command_line() -> str:
    return shlex.join(["raise-scheduler", *sys.argv[1:]])


def in_a_folder(path: Path | None) -> Path | None:
    """Fails before a long run, not after it."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise typer.BadParameter(f"{path} is not a file in a folder that exists")
    return path


def _a_share(share: float) -> float:
    if not MIN_LEARNER_CPU <= share <= 1:
        raise typer.BadParameter(f"give a share from {MIN_LEARNER_CPU} to 1")
    return share


Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

Sources = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[WORKFLOW]...",
        help="Workflow files, folders of them, or shapes to generate, such as montage:50. "
        "Without any, generated shapes are used.",
    ),
]
DefaultRuntime = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="The runtime of tasks whose file gives none."),
]
ReferenceSpeed = Annotated[
    float, typer.Option(help="The speed of the machine that the files' runtimes were measured on.")
]
Compare = Annotated[
    list[str] | None,
    typer.Option(metavar="POLICY", help="Also run this policy. Repeatable. eft is always run."),
]
FlowtimesFile = Annotated[
    Path | None,
    typer.Option(metavar="CSV", callback=in_a_folder, help="Write each workflow's flowtime here."),
]

Policy = Annotated[PolicyName, typer.Option(envvar="RAISE_POLICY", help="What decides.")]
ModelFolder = Annotated[
    Path | None,
    typer.Option(
        envvar="RAISE_MODEL", help="A folder that `train` wrote, in place of the shipped model."
    ),
]
DataDir = Annotated[
    Path,
    typer.Option(
        envvar="RAISE_DATA_DIR", help="Holds the journal and learned models, if there is no Redis."
    ),
]
RedisUrl = Annotated[
    str | None,
    typer.Option(
        envvar="RAISE_REDIS_URL", help="Keep everything in this Redis, which replicas can share."
    ),
]
Window = Annotated[
    int | None,
    typer.Option(
        envvar="RAISE_WINDOW",
        min=MIN_WINDOW,
        help="Decisions in one learning window.  [default: the model's, 2048]",
    ),
]
Logs = Annotated[LogFormat, typer.Option(envvar="RAISE_LOG_FORMAT", help="The log's form.")]
Url = Annotated[str, typer.Option(envvar="RAISE_URL", help="The service.")]
ApiKey = Annotated[
    str | None,
    typer.Option(envvar="RAISE_API_KEY", help="The bearer key of every route but the health ones."),
]
_CHANGE = "GROUP.NAME=VALUE"
_CHANGE_HELP = "Change one of the model's settings, as in voting.aggregation=value. Repeatable."
Changes = Annotated[list[str] | None, typer.Option("--set", metavar=_CHANGE, help=_CHANGE_HELP)]
ServingChanges = Annotated[
    list[str] | None, typer.Option("--set", envvar="RAISE_SET", metavar=_CHANGE, help=_CHANGE_HELP)
]
LearnerCpu = Annotated[
    float,
    typer.Option(
        envvar="RAISE_LEARNER_CPU",
        callback=_a_share,
        help="The share of one core that the learner may use.",
    ),
]
Workers = Annotated[
    int | None,
    typer.Option("--workers", min=1, help="Local Dask workers to start.  [default: one a core]"),
]
Dask = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Use this Dask scheduler's workers, not local ones."),
]
