"""Parses HTCondor DAGMan files into commands, with the files that they include or splice."""

import os
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from raise_client._files.text import MAX_FILE_BYTES, read_text
from simulator_client.files.errors import broken, naming
from simulator_client.files.traces.condor_submit import (
    Description,
    logical_lines,
    parse_description,
)
from simulator_client.files.traces.draft import MAX_TASKS, too_many

MAX_NESTING = 32

NODE_KEYWORDS = ("JOB", "NODE", "SUBDAG", "FINAL", "SERVICE", "PROVISIONER")
# Each command that is read: the words that it needs after its keyword, and its form.
_FORMS = {
    **dict.fromkeys(NODE_KEYWORDS, (2, "NAME FILE [DIR FOLDER] [NOOP] [DONE]")),
    "SUBDAG": (2, "EXTERNAL NAME FILE [DIR FOLDER] [NOOP] [DONE]"),
    "SPLICE": (2, "NAME FILE [DIR FOLDER]"),
    "INCLUDE": (1, "FILE"),
    "SUBMIT-DESCRIPTION": (2, "NAME { ... }"),
    "PARENT": (3, "NAME... CHILD NAME..."),
    "VARS": (2, 'NAME KEY="VALUE"...'),
    "DONE": (1, "NAME"),
    "CONNECT": (2, "SPLICE SPLICE"),
    "PIN-IN": (2, "NAME NUMBER"),
    "PIN-OUT": (2, "NAME NUMBER"),
    "MAXJOBS": (2, "CATEGORY NUMBER"),
}
# These change neither the tasks nor their order.
_IGNORED = (
    *("SCRIPT", "RETRY", "PRIORITY", "CATEGORY", "PRE-SKIP", "ABORT-DAG-ON", "CONFIG", "ENV"),
    *("SET-JOB-ATTR", "REJECT", "DOT", "JOBSTATE-LOG", "NODE-STATUS-FILE", "SAVE-POINT-FILE"),
    "TOLERANCE",
)
_WORD = re.compile(r'"([^"]*)"(?!\S)|(\S+)')
_FIRST_WORD = re.compile(r"^[^\S\n]*([^#\s]\S*)", re.MULTILINE)
_NODE_LINE = re.compile(
    r"^[^\S\n]*(JOB|NODE|FINAL|SUBDAG|SPLICE|INCLUDE)[^\S\n]+\S", re.MULTILINE | re.IGNORECASE
)
_EDGE_LINE = re.compile(r"^[^\S\n]*PARENT[^\S\n].*\bCHILD\b", re.MULTILINE | re.IGNORECASE)
# A table's headings may start with `Job` or `Node` too.
_WHOLE_NODE_LINE = re.compile(
    r"^[^\S\n]*(INCLUDE|(JOB|NODE|FINAL|SPLICE|SUBDAG[^\S\n]+EXTERNAL)[^\S\n]+\S+)[^\S\n]+"
    r"(\S+|\"[^\"\n]*\")[^\S\n]*($|[\\#]|(?<=\s)(DIR|NOOP|DONE)\b)",
    re.MULTILINE | re.IGNORECASE,
)


@dataclass(slots=True)
class Command:
    keyword: str
    # Those after the keyword.
    words: list[str]
    place: str
    line: str
    # A node's or a splice's options.
    folder: str = ""
    is_no_op: bool = False
    inline: Description | None = None
    # What an INCLUDE or a SPLICE brings in.
    file: "DagFile | None" = None


@dataclass
class DagFile:
    # The folder that its relative paths start from.
    folder: Path
    commands: list[Command] = field(default_factory=list)
    # These count the files that it brings in too.
    nodes: int = 0
    characters: int = 0
    nesting: int = 0

    def with_includes(self) -> Iterator[Command]:
        for command in self.commands:
            if command.file and command.keyword == "INCLUDE":
                yield from command.file.with_includes()
            else:
                yield command


def is_dagman(text: str) -> bool:
    first = _FIRST_WORD.search(text)
    if not (first and _NODE_LINE.search(text)):
        return False
    starts_well = _keyword(first[1]) in (*_FORMS, *_IGNORED)
    return bool((starts_well and _WHOLE_NODE_LINE.search(text)) or _EDGE_LINE.search(text))


def real_path(folder: Path, name: str) -> Path:
    if "\0" in name:
        raise broken(f"{reprlib.repr(name)} is no file name")
    return Path(os.path.realpath(folder / name))


class Parser:
    """Parses each file once, so that one which would expand past a limit is refused quickly."""

    def __init__(self) -> None:
        self.paths: set[Path] = set()
        self._parsed: dict[tuple[Path, Path], DagFile] = {}
        self._open: list[tuple[Path, Path]] = []

    def parse(self, text: str, folder: Path, name: str = "") -> DagFile:
        file = DagFile(folder)
        for command in _commands(text, f"{name}, " if name else ""):
            file.commands.append(command)
            file.nodes += command.keyword in NODE_KEYWORDS
            file.characters += len(command.line)
            if command.keyword in ("INCLUDE", "SPLICE"):
                command.file = inner = self._brought_in(command, folder)
                file.nodes += inner.nodes
                prefix = command.words[0] if command.keyword == "SPLICE" else ""
                file.characters += inner.characters + len(prefix) * inner.nodes
                file.nesting = max(file.nesting, inner.nesting + 1)
            if file.nodes > MAX_TASKS:
                raise too_many(MAX_TASKS, "tasks")
            if file.characters > MAX_FILE_BYTES:
                raise too_many(MAX_FILE_BYTES, "characters, with all that it includes and splices")
        return file

    def _brought_in(self, command: Command, folder: Path) -> DagFile:
        name, folder = command.words[command.keyword == "SPLICE"], real_path(folder, command.folder)
        key = path, _ = real_path(folder, name), folder
        if key in self._open:
            raise broken(f"{command.place}: {name} includes or splices itself")
        known = self._parsed.get(key)
        if len(self._open) + (known.nesting if known else 0) >= MAX_NESTING:
            raise broken(f"{command.place}: files are nested over {MAX_NESTING} deep")
        if known is None:
            if not os.path.isfile(path):
                raise broken(f"{command.place}: there is no file {name} in {folder}")
            with naming(path):
                text = read_text(path)
            self.paths.add(path)
            self._open.append(key)
            known = self._parsed[key] = self.parse(text, folder, name)
            self._open.pop()
        return known


def _keyword(word: str) -> str:
    return word.upper().replace("_", "-")


def _words(line: str) -> list[str]:
    """Split a line at spaces outside quotes, up to a comment."""
    if '"' not in line and "#" not in line:
        return line.split()
    words = []
    for quoted, plain in _WORD.findall(line):
        if plain.startswith("#"):
            break
        words.append(quoted or plain)
    return words


def _commands(text: str, where: str) -> Iterator[Command]:
    lines = logical_lines(text)
    for number, line in lines:
        first = line.split(maxsplit=1)[0]
        keyword, place = _keyword(first), f"{where}line {number}"
        if keyword in _IGNORED:
            continue
        if keyword not in _FORMS:
            raise broken(f"{place}: {reprlib.repr(first)} is no DAGMan command")
        words = line.split() if keyword == "VARS" else _words(line)
        command = Command(keyword, words[1:], place, line)
        if keyword == "SUBDAG" and not (words[1:] and command.words.pop(0).upper() == "EXTERNAL"):
            raise malformed(command)
        if len(command.words) < _FORMS[keyword][0]:
            raise malformed(command)
        if keyword in (*NODE_KEYWORDS, "SUBMIT-DESCRIPTION"):
            _read_inline(command, lines)
        if keyword in (*NODE_KEYWORDS, "SPLICE"):
            _read_options(command)
        yield command


def _read_inline(command: Command, lines: Iterator[tuple[int, str]]) -> None:
    """Take the description between `{` and `}`, or `@=tag` and `@tag`, if one starts here."""
    opening = command.words[1]
    if opening != "{" and not opening.startswith("@="):
        if command.keyword == "SUBMIT-DESCRIPTION":
            raise malformed(command)
        return
    closing = "}" if opening == "{" else f"@{opening[2:]}"
    body: list[str] = []
    for _, line in lines:
        if line.split(maxsplit=1)[0] == closing:
            command.inline = parse_description(body)
            command.words += _words(line)[1:]
            return
        body.append(line)
    raise broken(f"{command.place}: the submit description has no closing {closing}")


def _read_options(command: Command) -> None:
    options = iter(command.words[2:])
    for option in options:
        if option.upper() in ("NOOP", "DONE") and command.keyword != "SPLICE":
            command.is_no_op = True
        elif option.upper() == "DIR" and (folder := next(options, "")):
            command.folder = folder
        else:
            raise malformed(command)


def malformed(command: Command) -> Exception:
    form = f"{command.keyword} {_FORMS[command.keyword][1]}"
    return broken(f"{command.place}: cannot read {command.line[:80]!r}; write {form}")
