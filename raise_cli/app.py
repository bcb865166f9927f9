"""The list of commands."""

from importlib.metadata import version
from typing import Annotated

import typer

from raise_cli import backups, bench, files, models, planning, scenarios, serving, training

app: typer.Typer = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    scenarios.demo,
    serving.serve,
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
):
    # Without it, the list of commands cuts each summary short.
    app.command(short_help=command.__doc__)(command)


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
