"""Finds and reads the workflows and histories in files and folders."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from service.core.errors import InvalidInputError
from simulator_client.files.detecting import Found, or_error, read_any
from simulator_client.files.errors import Remark, naming
from simulator_client.files.histories import airflow, snakemake
from simulator_client.files.histories.converting import as_history, as_traces
from simulator_client.files.histories.history import History, require_few_enough
from simulator_client.files.traces.loading import (
    read_trace,
    trace_name,
)
from simulator_client.files.traces.trace import Trace

# Takes a broken file and its error.
OnError = Callable[[Path, InvalidInputError], None]


def read_traces(
    path: Path, remark: Remark, on_error: OnError | None = None, as_one: bool = False
) -> Iterator[tuple[Path, Trace]]:
    """Yield each workflow in the file or under the folder, in order of the files' names.

    A history gives a workflow for each run, or with `as_one` a single one of all its runs.
    A broken file raises its error, unless `on_error` takes it.
    """
    everything = [*_read_all([path])]
    # A table or a DAGMan file beside workflow files is seldom meant as more work.
    has_workflow_files = any(each.is_workflow_file for each in everything)
    for file, content, is_workflow_file in everything:
        is_stray = has_workflow_files and not is_workflow_file
        if content is None or (is_stray and isinstance(content, InvalidInputError)):
            remark(f"{file}: skipped, since it is not a workflow")
        elif is_stray and not as_one:
            remark(f"{file}: skipped beside the workflow files; name it to use it too")
        elif isinstance(content, History) and not content.attempt_count and len(everything) > 1:
            remark(f"{file}: skipped, since no task in it ran")
        else:
            try:
                yield from ((file, trace) for trace in _traces(file, content, as_one))
            except InvalidInputError as error:
                if on_error is None:
                    raise
                on_error(file, error)


def _traces(file: Path, content: Trace | History | InvalidInputError, as_one: bool) -> list[Trace]:
    if isinstance(content, InvalidInputError):
        raise content
    with naming(file):
        return [content] if isinstance(content, Trace) else [*as_traces(content, as_one)]


def read_histories(paths: Sequence[Path], remark: Remark) -> list[History]:
    """Return each file's history. A broken file in a folder is named, and left out."""
    histories, skipped, attempts = [], [], 0
    for file, content, _ in _read_all(paths):
        if content is None:
            skipped.append(file)
            continue
        try:
            histories.append(_history(file, content))
        except InvalidInputError as error:
            if file in paths:
                raise
            remark(f"{error.detail}. The file is left out")
        else:
            require_few_enough(attempts := attempts + histories[-1].attempt_count)
    if skipped:
        others = f" and {len(skipped) - 1:,} more" * (len(skipped) > 1)
        remark(f"Skipped, being no history: {skipped[0]}{others}")
    return histories


def _history(file: Path, content: Trace | History | InvalidInputError) -> History:
    if isinstance(content, InvalidInputError):
        raise content
    with naming(file):
        return as_history(content, trace_name(file)) if isinstance(content, Trace) else content


def _read_all(paths: Sequence[Path]) -> Iterator[Found]:
    # Airflow's pages and graphs come as separate files, which make one history.
    answers, first_answer = airflow.AirflowRecords(), None
    seen: set[Path] = set()
    for path in paths:
        in_folder = path.is_dir()
        files = _files_under(path) if in_folder else [path]
        # What a DAGMan file includes, splices or submits is no workflow of its own.
        read_early = _dagman_traces(files) if in_folder else {}
        seen.update(part for trace in read_early.values() for part in trace.parts)
        others = 0
        for file in (file for file in files if file.resolve() not in seen):
            # Within one folder, a workflow may be linked twice on purpose.
            if len(paths) > 1:
                seen.add(file.resolve())
            early = read_early.pop(file, None)
            if found := Found(file, early) if early else read_any(file, answers, in_folder):
                others += found.content is None
                yield found
            else:
                first_answer = first_answer or file
        if others == len(files):
            raise InvalidInputError("no_workflows", f"{path}: the folder has no workflow files")
    if first_answer:
        yield Found(first_answer, or_error(first_answer, answers.finish))


def _dagman_traces(files: list[Path]) -> dict[Path, Trace]:
    traces = {}
    for file in files:
        if file.name.lower().endswith((".dag", ".dag.gz")):
            with suppress(InvalidInputError):  # Reported when the file's turn comes.
                traces[file] = read_trace(file)
    return traces


def _files_under(folder: Path) -> list[Path]:
    """Return the files, and Snakemake's working folders in place of all that they hold."""
    files = []
    for parent, folders, names in os.walk(folder):
        if workdir := snakemake.workdir_of(Path(parent)):
            files.append(workdir)
            folders.clear()
            continue
        # Nextflow's work folder has several files for each task.
        unread = "work" if ".nextflow" in folders else None
        folders[:] = [name for name in folders if not name.startswith(".") and name != unread]
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        files += filter(Path.is_file, paths)
    return sorted(files)
