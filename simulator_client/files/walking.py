"""Finds the workflows and histories in files and folders, and tells their formats by content."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from raise_client._files.documents import parse_json
from raise_client._files.errors import FileError
from raise_client._files.text import read_text
from service.core.errors import InvalidInputError
from simulator_client.files.errors import Remark, naming
from simulator_client.files.histories import airflow, api_json, nextflow, sacct, snakemake, task_csv
from simulator_client.files.histories.converting import as_history, as_traces
from simulator_client.files.histories.history import History, require_few_enough
from simulator_client.files.histories.rows import MAX_TABLE_BYTES, Head
from simulator_client.files.traces.dagman_syntax import is_dagman
from simulator_client.files.traces.loading import (
    NOT_A_WORKFLOW,
    parse_trace,
    read_trace,
    trace_name,
)
from simulator_client.files.traces.trace import Trace

# Takes a broken file and its error.
OnError = Callable[[Path, InvalidInputError], None]

_JSON_START = re.compile(r"\s*(\[\s*)?\{")
# These only decide whether a file in a folder that does not load is skipped.
_WORKFLOW_ENDINGS = {".dag", ".dax", ".json", ".xml", ".yaml", ".yml"}
_OTHER_ENDINGS = {".csv", ".html", ".j2", ".jsonl", ".log", ".md", ".py", ".rst", ".sh", ".txt"}
_EVIDENCE = re.compile(
    r'adag\b|"(schemaVersion|workflows?|jobs|tasks|task_instances)"'
    r"|^(x-)?pegasus:|^jobDependencies:|lfn:",
    re.MULTILINE,
)


def read_traces(
    path: Path, remark: Remark, on_error: OnError | None = None, as_one: bool = False
) -> Iterator[tuple[Path, Trace]]:
    """Yield each workflow in the file or under the folder, in order of the files' names.

    A history gives a workflow for each run, or with `as_one` a single one of all its runs.
    A broken file raises its error, unless `on_error` takes it.
    """

    def skip(file: Path) -> None:
        remark(f"{file}: skipped, since it is not a workflow")

    for file, found in _read_all([path], skip, on_error):
        try:
            with naming(file):
                traces = [found] if isinstance(found, Trace) else [*as_traces(found, as_one)]
        except InvalidInputError as error:
            if on_error is None:
                raise
            on_error(file, error)
        else:
            yield from ((file, trace) for trace in traces)


def read_histories(paths: Sequence[Path], remark: Remark) -> list[History]:
    """Return each file's history. A broken file in a folder is named, and left out."""

    def leave_out(file: Path, error: InvalidInputError) -> None:
        if file in paths:
            raise error
        remark(f"{error.detail}. The file is left out")

    histories, attempts = [], 0
    skipped: list[Path] = []
    for file, found in _read_all(paths, skipped.append, leave_out):
        try:
            with naming(file):
                history = as_history(found, trace_name(file)) if isinstance(found, Trace) else found
        except InvalidInputError as error:
            leave_out(file, error)
        else:
            histories.append(history)
            require_few_enough(attempts := attempts + history.attempt_count)
    if skipped:
        others = f" and {len(skipped) - 1:,} more" * (len(skipped) > 1)
        remark(f"Skipped, being no history: {skipped[0]}{others}")
    return histories


def _read_all(
    paths: Sequence[Path], skip: Callable[[Path], None], on_error: OnError | None
) -> Iterator[tuple[Path, Trace | History]]:
    # Airflow's pages and graphs come as separate files, which make one history.
    answers, first_answer = airflow.AirflowRecords(), None
    seen: set[Path] = set()
    for path in paths:
        in_folder, is_any = path.is_dir(), False
        files = _files_under(path) if in_folder else [path]
        # What a DAGMan file includes, splices or submits is no workflow of its own.
        read_early = _dagman_traces(files) if in_folder else {}
        seen.update(part for trace in read_early.values() for part in trace.parts)
        for file in files:
            is_any = is_any or file.resolve() in seen
            if file.resolve() in seen:
                continue
            # One workflow may be linked into a folder twice on purpose.
            seen.update([file.resolve()] * (len(paths) > 1))
            try:
                found = read_early.pop(file) if file in read_early else _read(file, answers)
            except _NotATableError as other:
                if in_folder and _is_something_else(file, other.error):
                    skip(file)
                    continue
                _report(file, other.error, on_error)
            except InvalidInputError as error:
                _report(file, error, on_error)
            else:
                if found is None:
                    first_answer = first_answer or file
                else:
                    yield file, found
            is_any = True
        if not is_any:
            raise InvalidInputError("no_workflows", f"{path}: the folder has no workflow files")
    if first_answer:
        with naming(first_answer):
            history = answers.finish()
        yield first_answer, history


def _report(file: Path, error: InvalidInputError, on_error: OnError | None) -> None:
    if on_error is None:
        raise error
    on_error(file, error)


class _NotATableError(Exception):
    """A file failed to load, and its header did not show it to be a history."""

    def __init__(self, error: InvalidInputError) -> None:
        self.error = error


def _read(path: Path, answers: airflow.AirflowRecords) -> Trace | History | None:
    """Return what a file or a Snakemake folder holds, or add it to Airflow's `answers`."""
    if path.is_dir():
        with naming(path):
            return snakemake.read_snakemake(path)
    with _readable_twice(path) as file:
        try:
            with naming(path):
                head = Head(file)
                read_table = _table_reader(head, trace_name(path))
                if read_table is None:
                    return _read_document(head, path, answers)
        except InvalidInputError as error:
            raise _NotATableError(error) from error
        with naming(path):
            return read_table()


def _table_reader(head: Head, name: str) -> Callable[[], History] | None:
    if _JSON_START.match(head.text) or head.text.lstrip().startswith("<"):
        return None
    for table in head.headers():
        if nextflow.is_nextflow(table):
            return partial(nextflow.read_nextflow, table, name)
        if sacct.is_sacct(table):
            return partial(sacct.read_sacct, table)
        if task_csv.is_task_csv(table):
            return partial(task_csv.read_task_csv, table, name)
    return sacct.refuse_aligned if sacct.is_aligned(head) else None


def _read_document(
    head: Head, path: Path, answers: airflow.AirflowRecords
) -> Trace | History | None:
    # A folder of results can hold gigabytes of binary data, which need not be read.
    is_binary = "\0" in head.text[:1024] and not head.text.lstrip().startswith(("<", "{"))
    if is_binary:
        raise FileError("not_text", "it is not a text file; unpack it, or save it as UTF-8")
    text = read_text(head.path)
    document = parse_json(text) if _JSON_START.match(text) else None
    if airflow.is_airflow(document):
        answers.add(document)
        return None
    if api_json.is_api_json(document):
        return api_json.read_api_json(document, trace_name(path))
    return parse_trace(text, path, document)


@contextmanager
def _readable_twice(path: Path) -> Iterator[Path]:
    """Yield the file, or a copy of what comes through a pipe."""
    if not (path.is_fifo() or path.is_char_device()):
        yield path
        return
    with tempfile.NamedTemporaryFile() as copy, path.open("rb") as pipe:
        # One more chunk than a reader takes, so that an endless pipe is refused there.
        while copy.tell() <= MAX_TABLE_BYTES and (chunk := pipe.read(2**20)):
            copy.write(chunk)
        copy.flush()
        yield Path(copy.name)


def _dagman_traces(files: list[Path]) -> dict[Path, Trace]:
    traces = {}
    for file in files:
        if file.name.lower().endswith((".dag", ".dag.gz")):
            with suppress(InvalidInputError):  # Reported when the file's turn comes.
                traces[file] = read_trace(file)
    return traces


def _is_something_else(file: Path, error: InvalidInputError) -> bool:
    """Tell a broken workflow from another kind of file, such as a script that mentions `jobs:`."""
    endings = {ending.lower() for ending in file.suffixes[-2:]}
    if file.stat().st_size == 0:
        return not endings & _WORKFLOW_ENDINGS
    if error.code in (NOT_A_WORKFLOW, "not_text"):
        return True
    if not endings & _WORKFLOW_ENDINGS:
        return bool(endings & _OTHER_ENDINGS)
    try:
        text = read_text(file)
        return not (_EVIDENCE.search(text) or is_dagman(text))
    except FileError:
        return False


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
