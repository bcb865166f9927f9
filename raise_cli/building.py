"""Makes a Typer app of some commands."""

from collections.abc import Callable, Iterable

import typer


def app_of(commands: Iterable[Callable[..., None]]) -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in commands:
        # A negative priority would otherwise be read as a flag.
        settings = {"ignore_unknown_options": command.__name__ == "prioritize"}
        # Without `short_help`, the list of commands cuts each summary short.
        app.command(short_help=command.__doc__, context_settings=settings)(command)
    return app
