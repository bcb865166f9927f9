"""Reads Pegasus DAX 2.x and 3.x, and writes DAX 2.1.

A task's type is its `name` or `file`. Its runtime is `@runtime` in DAX 2, and in DAX 3 the pegasus
profile `runtime` or `job.runtime`. A file's size is `uses@size`, or its `size` metadata.
"""

import re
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
from simulator_client.files.traces.transformations import (
    RUNTIME_KEYS,
    SITE_KEYS,
    Catalog,
    Profile,
    Reference,
)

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
    handler.catalog.fill_in(handler.draft, handler.references)
    handler.draft.order_children_as_declared()
    # DAX 2's generator reuses file names, so that its files would imply false edges.
    is_dax_2 = handler.version.startswith(("1", "2")) if handler.version else not handler.uses_names
    return handler.draft.finish(f"DAX {handler.version}".strip(), files_imply_edges=not is_dax_2)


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
        # Whether a file is given by `name`, as from DAX 3 on.
        self.uses_names = False
        self.catalog = Catalog()
        self.references: dict[str, Reference] = {}
        # The open executable, with its own profile and those of its sites.
        self._executable = Reference(None)
        self._general = Profile()
        self._sites: list[tuple[str | None, Profile]] = []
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
                self._executable, self._general, self._sites = _reference(attrs), Profile(), []
            case [_, "executable", "pfn"]:
                self._sites.append((values.clean(attrs.get("site", "local")), Profile()))
            case [_, "executable", "pfn", "profile"]:
                self._start_profile(attrs)
            case [_, kind, "profile"] if kind in (*_TASK_ELEMENTS, "executable"):
                self._start_profile(attrs)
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
        if element == "executable" and len(self._path) == 1:
            self.catalog.add(self._executable, self._general, self._sites)
        if self._text is None:
            return
        text, self._text = "".join(self._text), None
        place = f"line {self._parser.getLineNumber()}"
        if element == "profile":
            self._end_profile(text, place)
        elif element == "metadata" and self._file:
            self._task.use(*self._file, self.draft.size(text, f"{place}: the size"))

    def _start_profile(self, attrs: Mapping[str, str]) -> None:
        self._profile = namespace, key = _word(attrs, "namespace"), _word(attrs, "key")
        is_runtime = namespace == "pegasus" and key in RUNTIME_KEYS
        is_site = key in SITE_KEYS and self._path[1] != "executable"
        if is_runtime or is_site or key in PROFILE_FIELDS.get(namespace, ()):
            self._text = []

    def _end_profile(self, text: str, place: str) -> None:
        (namespace, key), task = self._profile, self._task
        holder: DraftTask | Profile = task
        name: str | None = task.id
        if self._path[1] == "executable":
            holder = self._sites[-1][1] if self._path[-1] == "pfn" else self._general
            name = self._executable.name
        if key in SITE_KEYS:
            self.references[task.id] = self.references[task.id]._replace(site=values.clean(text))
        elif key not in RUNTIME_KEYS:
            holder.needs = self.draft.needs_in({key: text}, PROFILE_FIELDS[namespace], holder.needs)
        elif holder.runtime is None:
            holder.runtime = values.number(text, f"{place}: the runtime of {name!r}")

    def _start_task(self, attrs: Mapping[str, str], place: str) -> None:
        task_id = values.name(attrs.get("id"), f"{place}: the task's id")
        self._task = DraftTask(
            task_id,
            values.optional_name(attrs.get("name") or attrs.get("file"), place),
            values.number(attrs.get("runtime"), f"{place}: the runtime of {task_id!r}"),
            needs=self.draft.needs_in(attrs, PROFILE_FIELDS["pegasus"]),
        )
        self.draft.add_task(self._task, place)
        self.references[task_id] = _reference(attrs)

    def _start_use(self, attrs: Mapping[str, str], place: str) -> None:
        file = values.optional_name(attrs.get("file") or attrs.get("name"), place)
        self.uses_names |= "name" in attrs
        self._file = (file, _word(attrs, "link")) if file else None
        if self._file:
            self._task.use(*self._file, values.number(attrs.get("size"), f"{place}: the size"))


def _reference(attrs: Mapping[str, str]) -> Reference:
    parts = (values.clean(attrs.get(key, "")) or None for key in ("name", "namespace", "version"))
    return Reference(*parts)


def _word(attrs: Mapping[str, str], name: str) -> str:
    return values.clean(attrs.get(name, "")).casefold()
