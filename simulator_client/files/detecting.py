"""Tells a file's format by its content, and reads it as a workflow or as a history."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from raise_client._files.documents import parse_json
from raise_client._files.errors import FileError
from raise_client._files.text import is_pipe, read_text, require_text
from service.core.errors import InvalidInputError
from simulator_client.files.errors import naming
from simulator_client.files.histories import airflow, api_json, nextflow, sacct, snakemake, task_csv
from simulator_client.files.histories.history import History
from simulator_client.files.histories.rows import MAX_TABLE_BYTES, Head
from simulator_client.files.traces.dagman_syntax import is_dagman
from simulator_client.files.traces.loading import (
    NOT_A_WORKFLOW,
    parse_trace,
    trace_name,
)
from simulator_client.files.traces.trace import Trace

_JSON_START = re.compile(r"\s*(\[\s*)?\{")
# These only decide whether a file in a folder that does not load is skipped.
_WORKFLOW_ENDINGS = {".dag", ".dax", ".json", ".xml", ".yaml", ".yml"}
_OTHER_ENDINGS = {".csv", ".html", ".j2", ".jsonl", ".log", ".md", ".py", ".rst", ".sh", ".txt"}
_WORKFLOW_EVIDENCE = re.compile(
    r'adag\b|"(schemaVersion|workflow|jobs)"|^(x-)?pegasus:|^jobDependencies:|lfn:', re.MULTILINE
)
_HISTORY_EVIDENCE = re.compile(r'"(workflows|tasks|task_instances)"')

_Content = TypeVar("_Content")


class Found(NamedTuple):
    file: Path
    # None for a file in a folder that is something else.
    content: Trace | History | InvalidInputError | None
    # Whether it is, or was taken for, a DAX, Pegasus YAML or WfFormat file.
    is_workflow_file: bool = False


def or_error(path: Path, read: Callable[[], _Content]) -> _Content | InvalidInputError:
    try:
        with naming(path):
            return read()
    except InvalidInputError as error:
        return error


def read_any(path: Path, answers: airflow.AirflowRecords, in_folder: bool) -> Found | None:
    """Return what a file or a Snakemake folder holds, or add it to Airflow's `answers`."""
    if path.is_dir():
        return Found(path, or_error(path, partial(snakemake.read_snakemake, path)))
    with _readable_twice(path) as file:
        head = or_error(path, partial(Head, file))
        if isinstance(head, Head) and (read_table := _table_reader(head, trace_name(path))):
            return Found(path, or_error(path, read_table))
        content: Trace | History | InvalidInputError | None
        if isinstance(head, Head):
            content = or_error(path, partial(_read_document, head, path, answers))
        else:
            content = head
    if isinstance(content, InvalidInputError):
        if in_folder and _is_something_else(path, content):
            return Found(path, None)
        return Found(path, content, isinstance(head, InvalidInputError) or _has_evidence(head))
    is_workflow_file = isinstance(content, Trace) and content.format != "DAGMan"
    return None if content is None else Found(path, content, is_workflow_file)


def _has_evidence(head: Head) -> bool:
    return not head.text.strip() or _WORKFLOW_EVIDENCE.search(head.text) is not None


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
    require_text(head.text)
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
    if not is_pipe(path):
        yield path
        return
    with tempfile.NamedTemporaryFile() as copy, path.open("rb") as pipe:
        # One more chunk than a reader takes, so that an endless pipe is refused there.
        while copy.tell() <= MAX_TABLE_BYTES and (chunk := pipe.read(2**20)):
            copy.write(chunk)
        copy.flush()
        yield Path(copy.name)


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
        return not (
            _WORKFLOW_EVIDENCE.search(text) or _HISTORY_EVIDENCE.search(text) or is_dagman(text)
        )
    except FileError:
        return False
