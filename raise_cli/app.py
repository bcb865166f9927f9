"""The list of commands."""

from importlib.metadata import version
from typing import Annotated

import typer

from raise_cli import (
    backups,
    bench,
    files,
    gain,
    models,
    operators,
    planning,
    scenarios,
    serving,
    training,
)
from raise_cli.building import app_of

app: typer.Typer = app_of(
    [
        scenarios.demo,
        gain.gain,
        serving.serve,
        *operators.COMMANDS,
        scenarios.replay,
        scenarios.simulate,
        files.inspect,
        files.submit,
        files.generate,
        planning.plan,
        training.train,
        bench.bench,
        serving.learn,
        models.models,
        backups.backup,
        backups.restore,
    ]
)


def _print_version(asked: bool) -> None:
    if asked:
        print(version("raise-scheduler"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Gives each ready workflow task a machine, to minimise mean workflow flowtime."""
