"""Flags that more than one command takes."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from raise_cli.setting_flags import flag_for
from service.settings import PolicyName


def command_line() -> str:
    return shlex.join(["raise-scheduler", *sys.argv[1:]])


def in_a_folder(path: Path | None) -> Path | None:
    """Check an output file's folder now, so that a long run does not fail at its end."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise typer.BadParameter(f"{path} is not a file in a folder that exists")
    return path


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
    typer.Option(
        metavar="POLICY",
        help="Also run this policy, or first-fit, spread, fastest-fit or easy-backfill. "
        "Repeatable. eft is always run, and so are those four with --ask dispatch.",
    ),
]
FlowtimesFile = Annotated[
    Path | None,
    typer.Option(metavar="CSV", callback=in_a_folder, help="Write each workflow's flowtime here."),
]

Policy = Annotated[PolicyName, flag_for("policy")]
ModelFolder = Annotated[Path | None, flag_for("model")]
DataDir = Annotated[Path, flag_for("data_dir")]
RedisUrl = Annotated[str | None, flag_for("redis_url")]
Changes = Annotated[list[str] | None, flag_for("changes", env=False)]

Workers = Annotated[
    int | None,
    typer.Option("--workers", min=1, help="Local Dask workers to start.  [default: one a core]"),
]
Dask = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Use this Dask scheduler's workers, not local ones."),
]
