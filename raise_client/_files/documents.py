"""Loads JSON and YAML as plain dicts and lists."""

import json
from typing import Any

import yaml
from yaml.composer import Composer

from raise_client._files.errors import broken
from raise_client._files.values import clean

MAX_DEPTH = 100
# Aliases share their value and copy nothing, but a reader would still walk each one.
MAX_ALIASED_NODES = 2_000_000

_PLAIN_KINDS = ("str", "int", "float", "bool", "null", "timestamp", "seq", "map")
_PLAIN_TAGS = {None, "!", *(f"tag:yaml.org,2002:{kind}" for kind in _PLAIN_KINDS)}
_NULLS = {"", "~", "null", "Null", "NULL"}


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
    """Load one document. Every scalar but null stays text, so that the id `010` is not 8."""
    try:
        documents = (node for node in yaml.compose_all(text, _Loader) if node.value is not None)
        first, second = next(documents, None), next(documents, None)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise broken(f"{place}bad YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        raise broken(f"bad YAML: {' '.join(str(error).split())}") from error
    if second:
        raise _refusal(second, "a second YAML document starts here; keep one in a file")
    return first and first.value


class _Loader(Composer, yaml.CBaseLoader):
    """PyYAML's loader with limits. A node's `value` is a plain value once the node is complete.

    Converting each node at once frees its children: a whole tree takes five times the memory.
    """

    def __init__(self, text: str) -> None:
        yaml.CBaseLoader.__init__(self, text)
        Composer.__init__(self)
        self._depth = self._nodes = self._aliased_nodes = 0
        # The number of nodes behind each complete anchor, as if its aliases were written out.
        self._sizes: dict[str, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            self._count_alias(event)
            return super().compose_node(parent, index)
        if event.tag not in _PLAIN_TAGS:
            raise _refusal(event, f"the YAML tag {event.tag} is not read; write plain values")
        nodes_before = self._nodes
        self._nodes += 1
        node: Any
        if isinstance(event, yaml.ScalarEvent):
            # Nothing needs a scalar's tag resolved, so its event can serve as its node.
            node = self.get_event()
            if not node.style and node.value in _NULLS:
                node.value = None
        else:
            node = self._compose_collection(event)
        if event.anchor:
            self.anchors[event.anchor] = node
            self._sizes[event.anchor] = self._nodes - nodes_before
        return node

    def _compose_collection(self, event: Any) -> Any:
        if self._depth == MAX_DEPTH:
            raise _refusal(event, f"the YAML is nested over {MAX_DEPTH} deep")
        self._sizes.pop(event.anchor, None)
        self._depth += 1
        node: yaml.Node
        if self.check_event(yaml.SequenceStartEvent):
            node = self.compose_sequence_node(event.anchor)
            node.value = [item.value for item in node.value]
        else:
            node = self.compose_mapping_node(event.anchor)
            node.value = _mapping(node)
        self._depth -= 1
        return node

    def _count_alias(self, event: Any) -> None:
        if event.anchor not in self._sizes:
            raise _refusal(event, f"the alias *{event.anchor} has no finished anchor before it")
        self._nodes += self._sizes[event.anchor]
        self._aliased_nodes += self._sizes[event.anchor]
        if self._aliased_nodes > MAX_ALIASED_NODES:
            raise _refusal(event, f"YAML aliases stand for over {MAX_ALIASED_NODES:,} values")


def _mapping(node: yaml.Node) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in node.value:
        if isinstance(key, yaml.CollectionNode):
            raise _refusal(key, "this key is not text")
        if (name := clean(key.value or "")) in mapping:
            raise _refusal(key, f"a mapping has the field {name!r} twice")
        mapping[name] = value.value
    merged = mapping.pop("<<", [])
    for source in merged if isinstance(merged, list) else [merged]:
        if not isinstance(source, dict):
            raise _refusal(node, "<< in the mapping that starts here needs mappings")
        for name, value in source.items():
            mapping.setdefault(name, value)
    return mapping


def _refusal(culprit: Any, problem: str) -> Exception:
    return broken(f"line {culprit.start_mark.line + 1}: {problem}")
