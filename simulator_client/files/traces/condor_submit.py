"""Reads what an HTCondor submit description says of a job: its type, runtime and needs."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from raise_client._files import values
from service.core.resources import GPU, MEMORY, SLOTS
from simulator_client.files.traces.draft import Draft, DraftTask
from simulator_client.files.traces.needs import PROFILE_FIELDS, Fields

# The `+pegasus_` attributes are what Pegasus writes of a job's profiles.
_NEED_FIELDS: Fields = {
    **PROFILE_FIELDS["condor"],
    **{key.replace("_", ""): field for key, field in PROFILE_FIELDS["condor"].items()},
    "+pegasus_cores": (SLOTS, None),
    "+pegasus_memory_mb": (MEMORY, "MiB"),
    "+pegasus_gpus": (GPU, None),
}
_MACRO = re.compile(r"\$\(([\w.+]+)(?::([^$()]*))?\)")
_QUEUE = re.compile(r"queue(?:\s++(?!=)(.*))?", re.IGNORECASE)
# Past these a value stays unexpanded, since a macro may refer to itself.
_MAX_MACRO_DEPTH, _MAX_VALUE_LENGTH = 8, 500


class Description(NamedTuple):
    # By their names in lower case.
    commands: dict[str, str]
    queues_several: bool = False


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line's number and text, less comments, joining lines that end in a backslash."""
    parts: list[str] = []
    start = 0
    for number, raw in enumerate([*text.split("\n"), ""], 1):
        line = values.clean(raw)
        if line.startswith("#"):
            continue
        start = start if parts else number
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if joined := "".join(parts).strip():
                yield start, joined
            parts = []


def parse_description(lines: Iterable[str]) -> Description:
    """Return the commands before the first `queue`, which are those that its jobs get."""
    commands: dict[str, str] = {}
    queued: list[str] = []
    for line in lines:
        if queue := _QUEUE.fullmatch(line):
            queued.append(queue[1] or "1")
        elif not queued and "=" in line:
            name, _, value = line.partition("=")
            commands[command_name(name)] = value.strip()
    return Description(commands, queued not in ([], ["1"]))


def command_name(text: str) -> str:
    """Return a command's name in one spelling: `MY.Name` and `+name` are the same attribute."""
    return re.sub(r"^my\.", "+", text.strip().casefold())


def is_no_op(commands: Mapping[str, str]) -> bool:
    return _value(commands, "noop_job").casefold() == "true"


def describe(task: DraftTask, commands: Mapping[str, str], draft: Draft) -> None:
    """Set the task's type, runtime and needs, as far as the commands give them."""
    program = posixpath.basename(_value(commands, "executable"))
    task.type = _value(commands, "+pegasus_wf_xformation") or program or task.type
    runtime = _value(commands, "+pegasus_job_runtime")
    # Pegasus writes 0 for a job that has no runtime.
    task.runtime = values.number(runtime, f"the runtime of {task.id!r}") or None
    given = {key: _value(commands, key) or None for key in _NEED_FIELDS if key in commands}
    task.needs = draft.needs_in(given, _NEED_FIELDS)


def _value(commands: Mapping[str, str], name: str) -> str:
    """Return a command's value without quotes, and with the macros that are known expanded."""

    def expanded(macro: re.Match[str]) -> str:
        value = commands.get(macro[1].casefold(), macro[0] if macro[2] is None else macro[2])
        return value[: _MAX_VALUE_LENGTH + 1]

    value = commands.get(name, "")[: _MAX_VALUE_LENGTH + 1]
    for _ in range(_MAX_MACRO_DEPTH):
        if "$(" not in value or len(value) > _MAX_VALUE_LENGTH:
            break
        value = _MACRO.sub(expanded, value)
    return value[: _MAX_VALUE_LENGTH + 1].strip('" ')
