"""Reads Pegasus DAX 2.x and 3.x, and writes DAX 2.1."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any
from xml.sax import ContentHandler, SAXParseException
from xml.sax.saxutils import quoteattr

import defusedxml.sax
from defusedxml import DefusedXmlException

from raise_client._files import values
from service.core.dag import Dag
from simulator_client.files.errors import broken
from simulator_client.files.traces.draft import Draft, DraftTask
from simulator_client.files.traces.needs import PROFILE_FIELDS
from simulator_client.files.traces.trace import REFERENCE_SPEED, Trace

# The profile keys that give a runtime, in DAX 3 and in Pegasus 5.
RUNTIME_KEYS = ("runtime", "job.runtime")

# A sub-workflow, `dax` or `dag`, counts as one task.
_TASK_ELEMENTS = ("job", "dax", "dag")
_DECLARATION = re.compile(r"\A(\s*)<\?xml\s[^>]*\?>")


def read_dax(text: str) -> Trace:
    parser: Any = defusedxml.sax.make_parser()
    handler = _DaxHandler(parser)
    parser.setContentHandler(handler)
    try:
        # The text is decoded already, and a blank line before the declaration would be refused.
        parser.feed(_DECLARATION.sub(r"\1", text))
        parser.close()
    except SAXParseException as error:
        problem = error.getMessage()
        if problem in ("no element found", "unclosed token"):
            problem = "the file ends too early"
        place = f"line {error.getLineNumber()}, column {(error.getColumnNumber() or 0) + 1}"
        raise broken(f"{place}: bad XML: {problem}") from error
    except DefusedXmlException as error:
        raise broken(
            f"line {parser.getLineNumber()}: XML entities and external references are never "
            "expanded; remove the DOCTYPE and write the values out"
        ) from error
    handler.draft.inherit_runtimes(handler.executable_runtimes)
    handler.draft.order_children_as_declared()
    return handler.draft.finish(f"DAX {handler.version}".strip())


def write_dax(dag: Dag, name: str) -> str:
    """Return the workflow as DAX 2.1, with its workloads turned back into seconds."""
    lines = [
        '<?xml version="1.0" encoding="UTF-8"?>',
        f'<adag xmlns="http://pegasus.isi.edu/schema/DAX" version="2.1" name={quoteattr(name)}>',
    ]
    for spec, workload in zip(dag.specs, dag.workloads, strict=True):
        kind, runtime = quoteattr(spec.type or "task"), workload / REFERENCE_SPEED
        lines.append(f'  <job id={quoteattr(spec.id)} name={kind} runtime="{runtime}"/>')
    for spec in dag.specs:
        if spec.parents:
            parents = "".join(f"<parent ref={quoteattr(parent)}/>" for parent in spec.parents)
            lines.append(f"  <child ref={quoteattr(spec.id)}>{parents}</child>")
    return "\n".join([*lines, "</adag>", ""])


class _DaxHandler(ContentHandler):
    """Fills a draft from SAX events. It matches local names, since the namespace varies."""

    def __init__(self, parser: Any) -> None:
        super().__init__()
        self.draft = Draft()
        self.version = ""
        self.executable_runtimes: defaultdict[str, set[float]] = defaultdict(set)
        self._executable = ""
        self._parser = parser
        self._path: list[str] = []
        self._task = DraftTask("", None, None)
        self._child = ""
        self._file: tuple[str, str | None] | None = None
        # The namespace and key of the last profile.
        self._profile = "", ""
        # The text of the profile or size element that is open, if it is one that is read.
        self._text: list[str] | None = None

    def startElement(self, name: str, attrs: Any) -> None:  # noqa: N802
        self._path.append(name.rpartition(":")[2])
        place = f"line {self._parser.getLineNumber()}"
        match self._path:
            case ["adag"]:
                self.version = values.clean(attrs.get("version", ""))
            case [root]:
                raise broken(f"{place}: the XML's root is <{root}>; a DAX has <adag>")
            case [_, kind] if kind in _TASK_ELEMENTS:
                self._start_task(attrs, place)
            case [_, kind, "uses"] if kind in _TASK_ELEMENTS:
                self._start_use(attrs, place)
            case [_, "executable"]:
                self._executable = values.clean(attrs.get("name", ""))
            case [_, kind, "profile"] if kind in (*_TASK_ELEMENTS, "executable"):
                self._profile = namespace, key = _word(attrs, "namespace"), _word(attrs, "key")
                is_runtime = namespace == "pegasus" and key in RUNTIME_KEYS
                if is_runtime or key in PROFILE_FIELDS.get(namespace, ()):
                    self._text = []
            case [_, kind, "uses", "metadata"] if kind in _TASK_ELEMENTS:
                if _word(attrs, "key") == "size":
                    self._text = []
            case [_, "child"]:
                self._child = values.name(attrs.get("ref"), f"{place}: the child's ref")
            case [_, "child", "parent"]:
                parent = values.name(attrs.get("ref"), f"{place}: the parent's ref")
                self.draft.add_edge(parent, self._child, place)
            case [*_, outer, "job" | "child" as misplaced]:
                raise broken(f"{place}: <{misplaced}> is inside <{outer}>; it belongs in <adag>")

    def characters(self, content: str) -> None:
        if self._text is not None:
            self._text.append(content)

    def endElement(self, name: str) -> None:  # noqa: N802
        element = self._path.pop()
        if self._text is None:
            return
        text, self._text = "".join(self._text), None
        place = f"line {self._parser.getLineNumber()}"
        if element == "profile" and self._profile[1] not in RUNTIME_KEYS:
            self._end_need(text)
        elif self._path[-1] == "executable":
            if (runtime := values.number(text, f"{place}: the runtime")) is not None:
                self.executable_runtimes[self._executable].add(runtime)
        elif element == "profile" and self._task.runtime is None:
            self._task.runtime = values.number(text, f"{place}: the runtime of {self._task.id!r}")
        elif element == "metadata" and self._file:
            self._task.use(*self._file, self.draft.size(text, f"{place}: the size"))

    def _end_need(self, text: str) -> None:
        (namespace, key), by_type = self._profile, self.draft.needs_by_type
        record, fields = {key: text}, PROFILE_FIELDS[namespace]
        if self._path[-1] == "executable":
            known = by_type.get(self._executable)
            by_type[self._executable] = self.draft.needs_in(record, fields, known)
        else:
            self._task.needs = self.draft.needs_in(record, fields, self._task.needs)

    def _start_task(self, attrs: Mapping[str, str], place: str) -> None:
        task_id = values.name(attrs.get("id"), f"{place}: the task's id")
        self._task = DraftTask(
            task_id,
            values.optional_name(attrs.get("name") or attrs.get("file"), place),
            values.number(attrs.get("runtime"), f"{place}: the runtime of {task_id!r}"),
            needs=self.draft.needs_in(attrs, PROFILE_FIELDS["pegasus"]),
        )
        self.draft.add_task(self._task, place)

    def _start_use(self, attrs: Mapping[str, str], place: str) -> None:
        file = values.optional_name(attrs.get("file") or attrs.get("name"), place)
        self._file = (file, _word(attrs, "link")) if file else None
        if self._file:
            self._task.use(*self._file, values.number(attrs.get("size"), f"{place}: the size"))


def _word(attrs: Mapping[str, str], name: str) -> str:
    return values.clean(attrs.get(name, "")).casefold()
