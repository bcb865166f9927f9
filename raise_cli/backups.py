"""The `backup` and `restore` commands."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from raise_cli import options, output
from service.core.errors import ConflictError
from service.settings import DEFAULT_DATA_DIR
from service.storage.formats.backup_file import Summary, require_a_backup


def backup(
    context: typer.Context,
    path: Annotated[Path, typer.Argument(callback=options.in_a_folder, help="The file to write.")],
    data_dir: options.DataDir = DEFAULT_DATA_DIR,
    redis_url: options.RedisUrl = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier backup, once the new is whole.")
    ] = False,
    json: output.Json = False,
) -> None:
    """Copy a store and its models into one file. The service may keep running."""
    from service.storage.backup import back_up

    if path.exists():
        if not overwrite:
            raise ConflictError("file_exists", f"{path} exists; name another file, or --overwrite")
        require_a_backup(path)
    _clean_up_on_sigterm()
    summary = back_up(path, data_dir, _chosen_url(context, redis_url))
    _print(summary, json, "Backed up {} from {}", data_dir)


def restore(
    context: typer.Context,
    path: Annotated[Path, typer.Argument(help="A file that `backup` wrote, from either store.")],
    data_dir: options.DataDir = DEFAULT_DATA_DIR,
    redis_url: options.RedisUrl = None,
    json: output.Json = False,
) -> None:
    """Fill an empty store from a backup. No server may be using that store."""
    from service.storage.restore import restore

    _clean_up_on_sigterm()
    summary = restore(path, data_dir, _chosen_url(context, redis_url))
    _print(summary, json, "Restored {} into {}", data_dir)


def _chosen_url(context: typer.Context, redis_url: str | None) -> str | None:
    """Let a typed --data-dir win over RAISE_REDIS_URL, which is set in a move between stores."""
    typed = {
        name
        for name in ("data_dir", "redis_url")
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE"
    }
    return None if typed == {"data_dir"} else redis_url


def _clean_up_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _print(summary: Summary, json: bool, sentence: str, data_dir: Path) -> None:
    if json:
        output.print_json(summary._asdict())
        return
    contents = (
        f"{summary.pools:,} pool(s), {summary.entries:,} journal entries and "
        f"{summary.models:,} learned model(s), {summary.bytes / 2**20:,.1f} MiB in all,"
    )
    print(sentence.format(contents, "Redis" if summary.store == "redis" else data_dir))
