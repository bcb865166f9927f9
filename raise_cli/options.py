"""Flags that more than one command takes."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from raise_cli import output
from raise_cli.setting_flags import flag_for
from service.settings import PolicyName


def command_line() -> str:
    return shlex.join(["raise-scheduler", *sys.argv[1:]])


def in_a_folder(path: Path | None) -> Path | None:
    """Check an output file's folder now, so that a long run does not fail at its end."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise typer.BadParameter(f"{path} is not a file in a folder that exists")
    return path


class _DefaultSpeed(float):
    """The value of `--reference-speed` when the command line does not give it."""


def _mark_default(context: typer.Context, speed: float) -> float:
    source = context.get_parameter_source("reference_speed")
    return _DefaultSpeed(speed) if source and source.name == "DEFAULT" else speed


def warn_of_default_speed(reference_speed: float, machines: str | Path | None) -> None:
    """Warn if `--machines` is a file and `--reference-speed` was left at the paper's value.

    Pass the speed as the command received it from the `ReferenceSpeed` flag.
    """
    from simulator_client.files.machines import is_paper_pool

    if isinstance(reference_speed, _DefaultSpeed) and machines and not is_paper_pool(str(machines)):
        output.remark(
            f"warning: runtimes are taken as measured on a machine of speed {reference_speed:g}, "
            f"so one of speed 1 in {machines} takes {reference_speed:g} times as long. "
            "Pass --reference-speed with the speed that your file gives to the measured machine, "
            "such as --reference-speed 1."
        )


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
    float,
    typer.Option(
        callback=_mark_default,
        help="The speed of the machine that the files' runtimes were measured on.",
    ),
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
