"""Reads a log of `.snakemake/log`. Its times are local ones, and are read as if they were UTC."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from sys import intern
from typing import Any

from simulator_client.files.errors import broken
from simulator_client.files.histories.history import require_few_enough
from simulator_client.files.histories.snakemake_jobs import Invocation, Job

SUFFIX = ".snakemake.log"

_TIME = re.compile(r"\[(\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4})\] ?(.*)")
_EVENT = re.compile(
    r"(?P<local>local)?(?:rule|checkpoint) (?P<rule>\S+):$"
    r"|Job (?P<message>\d{1,9}): "
    r"|Finished job(?:id:)? (?P<finished>\d{1,9})(?: \(Rule: (?P<name>\S+)\))?"
    r"|Error in (?P<error>rule|group) (?P<culprit>[^\s:]+)"
    r"|(?P<group>[Gg]roup job) "
)
_SETTING = re.compile(r" *([Hh]ost|User|Command|Provided [a-z ]+): (.+)")
_EXECUTOR = re.compile(r"(?:--executor|-e)[ =](slurm|kubernetes)\b|--(slurm|kubernetes)(?: |$)")
# What Snakemake adds after the name of a file.
_REMARK = re.compile(
    r" \((pipe|service|nodelocal|update|before update|cached|access: |.*storage)[^()]*\)$"
)
_BETWEEN_FILES = re.compile(r", (?![a-z ]+ storage(?: uri)?\))")
_BETWEEN_PAIRS = re.compile(r", (?=\w+=)")


def read_log(path: Path) -> Invocation:
    invocation = Invocation(path.name.removesuffix(SUFFIX))
    with suppress(ValueError):
        invocation.arrival = datetime.fromisoformat(invocation.name).replace(tzinfo=UTC).timestamp()
    try:
        with path.open(encoding="utf-8", errors="replace") as lines:
            _Log(invocation).read(lines)
    except OSError as error:
        raise broken(f"cannot read {path}: {error.strerror}") from error
    return invocation


class _Log:
    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        # The latest attempt of each job, by its number.
        self._attempts: dict[int, Job] = {}
        # The job whose fields follow, and their indent. A command's own lines have another.
        self._job: Job | None = None
        self._indent = 0
        self._group: int | None = None
        self._is_in_error = False
        # The rule that an error names.
        self._culprit = ""

    def read(self, lines: Iterable[str]) -> None:
        follows_time = False
        for line in lines:
            text = line.strip()
            indent = len(line) - len(line.lstrip(" "))
            if text.startswith("[") and (match := _TIME.match(text)):
                self._invocation.last = _seconds(match[1]) or self._invocation.last
                self._job, self._is_in_error, follows_time, text = None, False, True, match[2]
            if not text:
                continue
            if follows_time and (event := _EVENT.match(text)):
                self._take_event(event, indent)
            elif self._job and indent == self._indent:
                self._take_field(self._job, *text.partition(": ")[::2])
            elif self._is_in_error and text.startswith("jobid: "):
                self._end(_whole(text.removeprefix("jobid: ")), has_failed=True)
            elif "SLURM jobid" in text or text.startswith("SLURM run ID"):
                self._invocation.executor = "slurm"
            elif self._invocation.last is None and (setting := _SETTING.match(text)):
                self._take_setting(setting[1].lower(), setting[2])
            follows_time = False

    def _take_event(self, event: re.Match[str], indent: int) -> None:
        invocation = self._invocation
        if event["group"]:
            self._group = len(invocation.jobs)
        elif event["finished"]:
            if job := self._end(int(event["finished"]), has_failed=False):
                job.rule = job.rule or intern(event["name"] or "")
        elif event["error"]:
            self._is_in_error = True
            self._culprit = event["culprit"] if event["error"] == "rule" else ""
        else:
            job = self._job = Job(intern(event["rule"] or ""), submit=invocation.last)
            job.group = self._group if indent else None
            job.is_local = invocation.executor == "local" or bool(event["local"])
            if event["message"]:
                job.number, job.is_sketchy, self._indent = int(event["message"]), True, indent
                self._attempts[job.number] = job
            else:
                job.threads, self._indent = 1, indent + 4
            invocation.jobs.append(job)
            require_few_enough(len(invocation.jobs))

    def _end(self, number: int | None, has_failed: bool) -> Job | None:
        job = None if number is None else self._attempts.pop(number, None)
        if job:
            job.end, job.failed = self._invocation.last, has_failed
            if has_failed:
                job.rule = job.rule or intern(self._culprit)
        return job

    def _take_field(self, job: Job, name: str, value: str) -> None:
        if job.is_sketchy:
            # All that is logged of a job with a message is the reason for running it.
            if name == "Reason":
                reasons = dict(each.partition(": ")[::2] for each in value.split("; "))
                job.outputs = _files(reasons.get("Missing output files", ""))
                job.inputs = _files(reasons.get("Input files updated by another job", ""))
            elif "SLURM jobid" in name:
                self._invocation.executor = "slurm"
        elif name == "input":
            job.inputs = _files(value)
        elif name == "output":
            job.outputs = _files(value)
            if "(pipe" in value or "(service" in value:
                listed = _BETWEEN_FILES.split(value)
                job.pipes = _files(", ".join(f for f in listed if "(pipe" in f or "(service" in f))
        elif name == "log":
            job.logs = _files(value)
        elif name == "benchmark":
            job.benchmark = _REMARK.sub("", value)
        elif name == "jobid" and (number := _whole(value)) is not None:
            # A retry ends the attempt before it, whose error is not always logged.
            self._culprit = job.rule
            self._end(number, has_failed=True)
            job.number, self._attempts[number] = number, job
        elif name == "wildcards":
            pairs = sorted(each.partition("=") for each in _BETWEEN_PAIRS.split(value))
            job.wildcards = intern(",".join(map("".join, pairs)))
        elif name == "threads":
            job.threads = _whole(value)
        elif name == "resources":
            job.resources = _resources(value)

    def _take_setting(self, name: str, value: str) -> None:
        invocation = self._invocation
        if name == "host":
            invocation.host = intern(value)
        elif name == "user":
            invocation.user = value
        elif name == "command" and (match := _EXECUTOR.search(value)):
            invocation.executor = match[1] or match[2]
        elif name == "provided cores":
            invocation.executor, invocation.cores = "local", _whole(value.partition(" ")[0])
        elif name == "provided resources":
            invocation.resources = _resources(value)
        elif name.endswith(" nodes"):
            invocation.executor = invocation.executor or "remote"


def _seconds(text: str) -> float | None:
    """Return the seconds of a time such as "Fri Jan  1 03:43:33 2027"."""
    hour = _hour(f"{text[:13]} {text[20:]}")
    return hour and hour + 60 * int(text[14:16]) + int(text[17:19])


@lru_cache(64)
def _hour(text: str) -> float | None:
    try:
        return datetime.strptime(text, "%a %b %d %H %Y").replace(tzinfo=UTC).timestamp()
    except ValueError:
        return None


def _whole(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 16 else None


def _files(text: str) -> tuple[str, ...]:
    names = _BETWEEN_FILES.split(text) if text else ()
    return tuple(intern(_REMARK.sub("", name) if name.endswith(")") else name) for name in names)


@lru_cache(4096)
def _resources(text: str) -> Mapping[str, Any]:
    """Return the resources in a line. Jobs with the same line share the mapping."""
    pairs = (each.partition("=") for each in _BETWEEN_PAIRS.split(text))
    return {name: _whole(value.removesuffix(".0")) or value for name, _, value in pairs}
