"""JSON and YAML as plain dicts and lists."""

import json
from dataclasses import dataclass
from typing import Any

import yaml

from simulator_client.files.errors import broken
from simulator_client.files.values import clean

MAX_DEPTH = 100
# Aliases share their value and copy nothing, but a reader would still walk each one.
MAX_ALIASED_NODES = 2_000_000

_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PLAIN_TAGS = {
    None,
    "!",
    *(
        f"tag:yaml.org,2002:{kind}"
        for kind in ("str", "int", "float", "bool", "null", "timestamp", "seq", "map")
    ),
}
_NULLS = {"", "~", "null", "Null", "NULL"}
_MERGE_KEY = "<<"


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_json_object)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        if error.pos >= len(text.rstrip()):
            problem = "the file ends too early"
        elif text[error.pos].isdigit() and text[error.pos - 1] == ",":
            problem += "; a number may have a decimal comma"
        raise broken(f"line {error.lineno}, column {error.colno}: bad JSON: {problem}") from error
    except RecursionError:
        raise broken("the JSON is nested too deeply") from None
    except ValueError as error:
        raise broken(f"bad JSON: {error}") from error


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if mapping.setdefault(clean(key), value) is not value and mapping[clean(key)] != value:
            raise broken(f"the field {key!r} has two values in one object; keep one")
    return mapping


def parse_yaml(text: str) -> Any:
    """Every scalar but null stays text, so that the id `010` is not 8, nor `no` false.

    It builds from the parser's events: PyYAML's own composer recurses, and counts no aliases.
    """
    builder = _YamlBuilder()
    try:
        for event in yaml.parse(text, _YAML_LOADER):
            builder.take(event)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise broken(f"{place}bad YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        raise broken(f"bad YAML: {' '.join(str(error).split())}") from error
    return builder.document


@dataclass(slots=True)
class _OpenCollection:
    # A mapping's keys and values alternate.
    members: list[Any]
    anchor: str | None
    # With aliases counted as if they were written out.
    node_count: int = 1


class _YamlBuilder:
    def __init__(self) -> None:
        self.document: Any = None
        self._open: list[_OpenCollection] = []
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._aliased_nodes = 0

    def take(self, event: Any) -> None:
        if getattr(event, "tag", None) not in _PLAIN_TAGS:
            raise _refusal(event, f"the YAML tag {event.tag} is not read; write plain values")
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value in _NULLS
            self._add(event, None if is_null else event.value, 1, event.anchor)
        elif isinstance(event, yaml.CollectionStartEvent):
            if len(self._open) == MAX_DEPTH:
                raise _refusal(event, f"the YAML is nested over {MAX_DEPTH} deep")
            self._open.append(_OpenCollection([], event.anchor))
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = self._open.pop()
            is_mapping = isinstance(event, yaml.MappingEndEvent)
            value = _mapping(closed.members, event) if is_mapping else closed.members
            self._add(event, value, closed.node_count, closed.anchor)
        elif isinstance(event, yaml.AliasEvent):
            self._add_alias(event)

    def _add_alias(self, event: Any) -> None:
        if event.anchor not in self._anchors:
            raise _refusal(event, f"the alias *{event.anchor} has no finished anchor before it")
        value, node_count = self._anchors[event.anchor]
        self._aliased_nodes += node_count
        if self._aliased_nodes > MAX_ALIASED_NODES:
            raise _refusal(event, f"YAML aliases stand for over {MAX_ALIASED_NODES:,} values")
        self._add(event, value, node_count, None)

    def _add(self, event: Any, value: Any, node_count: int, anchor: str | None) -> None:
        if anchor:
            self._anchors[anchor] = (value, node_count)
        if self._open:
            self._open[-1].members.append(value)
            self._open[-1].node_count += node_count
        elif self.document is None:
            self.document = value
        elif value is not None:
            raise _refusal(event, "a second YAML document ends here; keep one in a file")


def _mapping(members: list[Any], end: Any) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in zip(members[::2], members[1::2], strict=True):
        if not isinstance(key, str | None):
            raise _refusal(end, "the mapping that ends here has a key that is not text")
        key = clean(key or "")
        if key in mapping:
            raise _refusal(end, f"the mapping that ends here has the field {key!r} twice")
        mapping[key] = value
    merged = mapping.pop(_MERGE_KEY, [])
    for source in merged if isinstance(merged, list) else [merged]:
        if not isinstance(source, dict):
            raise _refusal(end, f"{_MERGE_KEY} in the mapping that ends here needs mappings")
        for key, value in source.items():
            mapping.setdefault(key, value)
    return mapping


def _refusal(event: Any, problem: str) -> Exception:
    return broken(f"line {event.start_mark.line + 1}: {problem}")
