"""Reads HTCondor DAGMan files: a task for each node, with what its submit description says.

`JOB`, `NODE` and `SUBDAG EXTERNAL` are one task each, even if they queue several jobs. A splice's
nodes are named `SPLICE+NODE`. `FINAL` follows all other tasks. A `DONE` or `NOOP` node keeps its
edges and takes no time. `SERVICE`, `PROVISIONER` and `MAXJOBS` are left out with a remark. Scripts,
retries and priorities are ignored, and an unknown command is refused.
"""

import os
import posixpath
import re
from collections import ChainMap, Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from raise_client._files.text import read_text
from simulator_client.files.errors import broken, naming
from simulator_client.files.traces import condor_submit
from simulator_client.files.traces.condor_submit import Description
from simulator_client.files.traces.dagman_syntax import (
    NODE_KEYWORDS,
    Command,
    DagFile,
    Parser,
    malformed,
    real_path,
)
from simulator_client.files.traces.draft import MAX_EDGES, Draft, DraftTask, too_many
from simulator_client.files.traces.trace import Trace

_VARIABLE = re.compile(r'(?<!\S)([\w.+]+)\s*=\s*"((?:[^"\\]|\\.)*)"')
_ENDING = re.compile(r"(?<=.)(_ID\d+|_\d+)?\.\w+$")
# A set of parents, a set of children, and the place that joins them.
_Link = tuple[list[str], list[str], str]


@dataclass
class _Scope:
    """The top file or one splice. Its nodes' ids start with `prefix`."""

    prefix: str
    folder: Path
    nodes: dict[str, Command] = field(default_factory=dict)
    splices: dict[str, "_Scope"] = field(default_factory=dict)
    descriptions: dict[str, Description] = field(default_factory=dict)
    done: set[str] = field(default_factory=set)
    # By node and by whether they are appended to the description, and so override it.
    variables: defaultdict[tuple[str, bool], dict[str, str]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    # By the pin's keyword and number.
    pins: defaultdict[str, dict[str, list[str]]] = field(default_factory=lambda: defaultdict(dict))
    # The tasks that have no parent in this scope, and those that have no child.
    first: list[str] = field(default_factory=list)
    last: list[str] = field(default_factory=list)


def read_dagman(text: str, path: Path) -> Trace:
    """Build the trace. Paths in the text start from the folder of the file at `path`."""
    parser = Parser()
    builder = _Builder()
    builder.add(parser.parse(text, real_path(path.parent, "")), "")
    trace = builder.finish()
    return replace(trace, parts=frozenset(parser.paths | builder.submit_files.keys()))


class _Builder:
    def __init__(self) -> None:
        self.submit_files: dict[Path, Description] = {}
        self._draft = Draft()
        self._found: dict[tuple[Path, str, str], Description | None] = {}
        self._links: list[_Link] = []
        self._pairs = 0
        self._have_parents: set[str] = set()
        self._have_children: set[str] = set()
        self._counts: Counter[str] = Counter()

    def add(self, file: DagFile, prefix: str) -> _Scope:
        """Add a file's tasks and edges. Its commands may come in any order."""
        scope, commands = _Scope(prefix, file.folder), list(file.with_includes())
        for command in commands:
            self._declare(scope, command)
        for command in commands:
            _modify(scope, command)
        tasks = {name: node for name, node in scope.nodes.items() if self._add_task(scope, node)}
        for command in commands:
            self._connect(scope, command)
        finals = [name for name, node in tasks.items() if node.keyword == "FINAL"]
        own = [prefix + name for name, node in tasks.items() if node.keyword != "FINAL"]
        first = own + [task for splice in scope.splices.values() for task in splice.first]
        last = own + [task for splice in scope.splices.values() for task in splice.last]
        scope.first = [task for task in first if task not in self._have_parents]
        scope.last = [task for task in last if task not in self._have_children]
        if finals and (prefix or len(finals) > 1):
            raise broken(f"{tasks[finals[-1]].place}: only the top file has a FINAL node, and one")
        if finals:
            self._link(scope.last, finals, "the FINAL node")
        return scope

    def finish(self) -> Trace:
        draft, counts = self._draft, self._counts
        for parents, children, place in self._links:
            for child in children:
                for parent in parents:
                    draft.add_edge(parent, child, place)
        draft.note(counts["no-op"], "node", "marked DONE or NOOP, and given no time")
        draft.note(counts["beside"], "SERVICE or PROVISIONER node", "left out")
        draft.note(counts["no file"], "submit file", "not found, so those nodes' needs are unknown")
        draft.note(counts["several"], "node", "of several jobs counted as one job")
        draft.note(counts["limit"], "MAXJOBS limit", "ignored")
        return replace(draft.finish("DAGMan"), no_ops=counts["no-op"])

    def _declare(self, scope: _Scope, command: Command) -> None:
        name = command.words[0]
        if command.keyword in (*NODE_KEYWORDS, "SPLICE"):
            if name in scope.nodes or name in scope.splices:
                raise broken(f"{command.place}: duplicate node {name!r}; give each its own name")
            if command.file:
                scope.splices[name] = self.add(command.file, f"{scope.prefix}{name}+")
            else:
                scope.nodes[name] = command
        elif command.inline:
            scope.descriptions[name] = command.inline
        self._counts["limit"] += command.keyword == "MAXJOBS"

    def _add_task(self, scope: _Scope, node: Command) -> bool:
        """Add the node as a task, unless it only runs beside the workflow."""
        if node.keyword in ("SERVICE", "PROVISIONER"):
            self._counts["beside"] += 1
            return False
        name, file = node.words[:2]
        kind = None if node.inline else _ENDING.sub("", posixpath.basename(file)[-200:])
        task = DraftTask(scope.prefix + name, kind or None, None)
        is_no_op = node.is_no_op or name in scope.done
        if not is_no_op and node.keyword != "SUBDAG":
            description = self._description(scope, node)
            commands = _commands_of(scope, name, description)
            is_no_op = condor_submit.is_no_op(commands)
            condor_submit.describe(task, commands, self._draft)
            self._counts["several"] += description.queues_several
        if is_no_op:
            task.runtime, task.needs = 0.0, None
            self._counts["no-op"] += 1
        self._draft.add_task(task, node.place)
        return True

    def _description(self, scope: _Scope, node: Command) -> Description:
        name = node.words[1]
        if known := node.inline or scope.descriptions.get(name):
            return known
        key = scope.folder, node.folder, name
        if key not in self._found:
            path = real_path(scope.folder, os.path.join(node.folder, name))
            if path not in self.submit_files and os.path.isfile(path):
                with naming(path):
                    lines = condor_submit.logical_lines(read_text(path))
                self.submit_files[path] = condor_submit.parse_description(t for _, t in lines)
            self._found[key] = self.submit_files.get(path)
            self._counts["no file"] += self._found[key] is None
        return self._found[key] or Description({})

    def _connect(self, scope: _Scope, command: Command) -> None:
        words, place = command.words, command.place
        if command.keyword == "PARENT":
            split = next((n for n, word in enumerate(words) if word.upper() == "CHILD"), 0)
            if not 0 < split < len(words) - 1:
                raise malformed(command)
            parents, children = (
                _tasks(scope, words[:split]),
                _tasks(scope, words[split + 1 :], True),
            )
            self._link(parents, children, place)
        elif command.keyword == "CONNECT":
            if not all(name in scope.splices for name in words[:2]):
                raise malformed(command)
            outs, ins = (
                scope.splices[words[0]].pins["PIN-OUT"],
                scope.splices[words[1]].pins["PIN-IN"],
            )
            if outs.keys() != ins.keys():
                raise broken(f"{place}: the two splices do not have the same pins")
            for pin in outs:
                self._link(outs[pin], ins[pin], place)

    def _link(self, parents: list[str], children: list[str], place: str) -> None:
        """Join each parent to each child. The edges are counted before any is made."""
        self._pairs += max(len(parents), 1) * max(len(children), 1)
        if self._pairs > MAX_EDGES:
            raise too_many(MAX_EDGES, "edges")
        if parents and children:
            self._links.append((parents, children, place))
            self._have_children.update(parents)
            self._have_parents.update(children)


def _tasks(scope: _Scope, names: list[str], as_children: bool = False) -> list[str]:
    """Return the tasks that the names stand for. A splice stands for its first or its last."""
    tasks: list[str] = []
    for name in dict.fromkeys(names):
        if splice := scope.splices.get(name):
            tasks += splice.first if as_children else splice.last
        else:
            tasks.append(scope.prefix + name)
    return tasks


def _modify(scope: _Scope, command: Command) -> None:
    """Apply a command that says more about a node."""
    if command.keyword not in ("VARS", "DONE", "PIN-IN", "PIN-OUT"):
        return
    name = command.words[0]
    is_for_all = command.keyword == "VARS" and name.upper() == "ALL_NODES"
    if name not in scope.nodes and not is_for_all:
        raise broken(f"{command.place}: there is no node {name!r}")
    if command.keyword == "DONE":
        scope.done.add(name)
    elif command.keyword == "VARS":
        variables = scope.variables[
            "" if is_for_all else name, command.words[1].upper() == "APPEND"
        ]
        for key, value in _VARIABLE.findall(command.line):
            variables[condor_submit.command_name(key)] = value.replace('\\"', '"')
    else:
        scope.pins[command.keyword].setdefault(command.words[1], []).append(scope.prefix + name)


def _commands_of(scope: _Scope, name: str, description: Description) -> ChainMap[str, str]:
    """Return a node's submit commands and variables, with those that override others first."""
    after, before = (
        [each for node in (name, "") if (each := scope.variables.get((node, is_appended)))]
        for is_appended in (True, False)
    )
    return ChainMap(*after, description.commands, *before, {"job": name, "node_name": name})
