"""Detects a workflow file's format by its content, and reads it."""

import re
from pathlib import Path
from typing import Any

from raise_client._files.documents import parse_json, parse_yaml
from raise_client._files.text import read_text
from service.core.errors import InvalidInputError
from simulator_client.files.errors import naming
from simulator_client.files.traces.dagman import read_dagman
from simulator_client.files.traces.dagman_syntax import is_dagman
from simulator_client.files.traces.dax import read_dax
from simulator_client.files.traces.pegasus_yaml import read_pegasus
from simulator_client.files.traces.trace import Trace
from simulator_client.files.traces.wfformat import read_wfformat

NOT_A_WORKFLOW = "not_a_workflow"

_FIRST_CHARACTER = re.compile(r"\s*(.?)")
_DAX_ROOT = re.compile(r"<([\w.-]+:)?adag\b")
_YAML_KEY = re.compile(r"""^[ \t]*["']?(jobs|workflow)["']?[ \t]*:""", re.MULTILINE)


def read_trace(path: Path) -> Trace:
    with naming(path):
        return parse_trace(read_text(path), path)


def trace_name(path: Path) -> str:
    """Return the file's name without its endings, as valid Unicode."""
    stem = Path(re.sub(r"(?<=.)\.gz$", "", path.name, flags=re.IGNORECASE)).stem
    return stem.encode(errors="replace").decode()


def parse_trace(text: str, path: Path, document: Any = None) -> Trace:
    """Return the workflow in a file's text. `document` is its JSON, if that has been parsed."""
    opening = _FIRST_CHARACTER.match(text)
    first = opening[1] if opening else ""
    if first == "<":
        if _DAX_ROOT.search(text):
            return read_dax(text)
    elif first == "{" or document is not None:
        document = parse_json(text) if document is None else document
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
        NOT_A_WORKFLOW,
        f"{'it is not a workflow' if first else 'it is empty'}; expected a DAX (XML with <adag>), "
        "Pegasus 5 YAML (with `jobs`), WfFormat JSON (with `workflow`), a DAGMan file (with JOB), "
        "a Nextflow trace or sacct -P output (with its header), Airflow's or this API's JSON, or a "
        "CSV with the columns task and runtime",
    )
