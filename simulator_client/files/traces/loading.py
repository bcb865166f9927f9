"""Detects a workflow file's format by its content, and finds such files in a folder."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from raise_client._files.documents import parse_json, parse_yaml
from raise_client._files.errors import FileError
from raise_client._files.text import read_text
from service.core.errors import InvalidInputError
from simulator_client.files.errors import Remark, naming
from simulator_client.files.traces.dagman import read_dagman
from simulator_client.files.traces.dagman_syntax import is_dagman
from simulator_client.files.traces.dax import read_dax
from simulator_client.files.traces.pegasus_yaml import read_pegasus
from simulator_client.files.traces.trace import Trace
from simulator_client.files.traces.wfformat import read_wfformat

# Takes a broken file and its error.
OnError = Callable[[Path, InvalidInputError], None]

_FIRST_CHARACTER = re.compile(r"\s*(.?)")
_DAX_ROOT = re.compile(r"<([\w.-]+:)?adag\b")
_YAML_KEY = re.compile(r"""^[ \t]*["']?(jobs|workflow)["']?[ \t]*:""", re.MULTILINE)
_NOT_A_WORKFLOW = "not_a_workflow"
# These only decide whether a file in a folder that does not load is skipped.
_WORKFLOW_ENDINGS = {".dag", ".dax", ".json", ".xml", ".yaml", ".yml"}
_OTHER_ENDINGS = {".csv", ".html", ".j2", ".jsonl", ".log", ".md", ".py", ".rst", ".sh", ".txt"}
_EVIDENCE = re.compile(
    r'adag\b|"(schemaVersion|workflow|jobs)"|^(x-)?pegasus:|^jobDependencies:|lfn:', re.MULTILINE
)


def read_trace(path: Path) -> Trace:
    with naming(path):
        return _parse(read_text(path), path)


def read_traces(
    path: Path, remark: Remark, on_error: OnError | None = None
) -> Iterator[tuple[Path, Trace]]:
    """Yield the file's trace, or that of each workflow file under the folder, in order of name.

    A broken file raises its error, unless `on_error` takes it.
    """
    in_folder, found = path.is_dir(), False
    files = _files_under(path) if in_folder else [path]
    # What a DAGMan file includes, splices or submits is no workflow of its own.
    read_early = _dagman_traces(files) if in_folder else {}
    parts = {part for trace in read_early.values() for part in trace.parts}
    for file in files:
        if parts and file.resolve() in parts:
            continue
        try:
            yield file, read_early.pop(file) if file in read_early else read_trace(file)
        except InvalidInputError as error:
            if in_folder and _is_something_else(file, error):
                remark(f"{file}: skipped, since it is not a workflow")
                continue
            if on_error is None:
                raise
            on_error(file, error)
        found = True
    if not found:
        raise InvalidInputError("no_workflows", f"{path}: the folder has no workflow files")


def trace_name(path: Path) -> str:
    """Return the file's name without its endings, as valid Unicode."""
    stem = Path(re.sub(r"(?<=.)\.gz$", "", path.name, flags=re.IGNORECASE)).stem
    return stem.encode(errors="replace").decode()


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
    if error.code in (_NOT_A_WORKFLOW, "not_text"):
        return True
    if not endings & _WORKFLOW_ENDINGS:
        return bool(endings & _OTHER_ENDINGS)
    try:
        text = read_text(file)
        return not (_EVIDENCE.search(text) or is_dagman(text))
    except FileError:
        return False


def _files_under(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(file for file in files if file.is_file())


def _parse(text: str, path: Path) -> Trace:
    opening = _FIRST_CHARACTER.match(text)
    first = opening[1] if opening else ""
    document = None
    if first == "<":
        if _DAX_ROOT.search(text):
            return read_dax(text)
    elif first == "{":
        document = parse_json(text)
    elif _YAML_KEY.search(text):
        # JSON has no comments, but it is the JSON parser that should say so.
        document = parse_json(text) if first == "/" else parse_yaml(text)
    elif is_dagman(text):
        return read_dagman(text, path)
    if isinstance(document, dict):
        if isinstance(document.get("workflow"), dict):
            return read_wfformat(document)
        if "jobs" in document and ("pegasus" in document or isinstance(document["jobs"], list)):
            return read_pegasus(document, ending=text[-200:])
    raise InvalidInputError(
        _NOT_A_WORKFLOW,
        f"{'it is not a workflow' if first else 'it is empty'}; expected a DAX (XML with <adag>), "
        "Pegasus 5 YAML (with `jobs`), WfFormat JSON (with `workflow`) or a DAGMan file (with JOB)",
    )
