"""Finds each job's benchmark file, and reads its run time, memory and use of cores."""

import ast
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from service.core.resources import MAX_AMOUNT
from simulator_client.files.histories.snakemake_jobs import Job

_MIB = 2**20
_MAX_BYTES = 16 * _MIB
# A job is first sampled as it starts, so a shorter one seems to use nothing.
_LEAST_SAMPLED_SECONDS = 1.0
# Snakemake touches a job's outputs and its benchmark within this many seconds.
_SAME_TOUCH = 0.02
_SEARCHED_DEPTH = 4
_WORD = re.compile(r"[^\W_]+")
_UNREADABLE = (OSError, ValueError, SyntaxError, TypeError, RecursionError, MemoryError)

# One repeat of a job, by column.
_Row = Mapping[str, Any]


def add_benchmarks(workdir: Path, jobs: Sequence[Job], counts: Counter[str]) -> None:
    """Fill in what benchmarks measured. The jobs are oldest first, and a file is the last one's."""
    writers = {output: job for job in jobs for output in job.outputs}
    current = (job for job in jobs if not job.outputs or writers[job.outputs[0]] is job)
    named = {os.path.join(workdir, job.benchmark): job for job in current if job.benchmark}
    for path, job in named.items():
        if job.end is not None and not job.failed and os.path.isfile(path):
            if rows := _read(path):
                _apply(rows, job)
            else:
                counts["benchmark file that cannot be read ignored"] += 1
    # Only a job that is logged in full has threads by now, and its log would name a benchmark.
    if unnamed := [job for job in jobs if job.has_metadata and not (job.threads or job.failed)]:
        matcher = _Matcher(unnamed)
        for path in _search(os.fspath(workdir), _SEARCHED_DEPTH):
            if path not in named and (rows := _read(path)):
                name = os.path.relpath(path, workdir)
                if match := matcher.job_of(name, rows[0].get("rule_name"), os.stat(path).st_mtime):
                    _apply(rows, match)
                else:
                    counts["benchmark file that no one job fits ignored"] += 1


def _search(folder: str, depth: int, is_inside: bool = False) -> Iterator[str]:
    """Yield the files that have "bench" in their path, which is the custom."""
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                is_named = is_inside or "bench" in entry.name.lower()
                if entry.name.startswith("."):
                    continue
                if entry.is_dir(follow_symlinks=is_named and not is_inside):
                    if is_named or depth > 1:
                        yield from _search(entry.path, depth - 1, is_named)
                elif is_named and entry.is_file():
                    yield entry.path
    except OSError:
        return


def _read(path: str) -> list[_Row]:
    """Return a file's rows, or none if it is not a whole benchmark."""
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > _MAX_BYTES:
                return []
            text = file.readall().decode("utf-8-sig")
        if not text.startswith(("s\t", '{"')):
            return []
        lines = [line for line in re.split(r"\r\n?|\n", text) if line.strip()]
        rows: list[_Row]
        if text.startswith("{"):
            rows = [dict(json.loads(line)) for line in lines]
        else:
            header, *cells = (line.split("\t") for line in lines)
            if any(len(each) > len(header) for each in cells):
                return []
            rows = [dict(zip(header, each, strict=False)) for each in cells]
    except _UNREADABLE:
        return []
    return rows if all(_number(row.get("s")) is not None for row in rows) else []


def _number(value: Any) -> float | None:
    """Return a measure, or None for "NA" and "-"."""
    try:
        return float(value) if 0 <= float(value) <= MAX_AMOUNT else None
    except (TypeError, ValueError, OverflowError):
        return None


def _mapping(value: object) -> Mapping[str, Any] | None:
    """Return a cell of an extended benchmark. In TSV, it is written as a Python literal."""
    value = _literal(value) if isinstance(value, str) else value
    is_named = isinstance(value, dict) and all(isinstance(key, str) and key for key in value)
    return value if isinstance(value, dict) and is_named else None


@lru_cache(256)
def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except _UNREADABLE:
        return None


def _apply(rows: Sequence[_Row], job: Job) -> None:
    # A job with repeats held its machine for all of them.
    seconds = sum(float(row["s"]) for row in rows)
    began = job.start or job.submit
    if began and job.end and seconds > job.end - began + 2:
        return  # The file is from another run.
    job.runtime = seconds
    sampled = [row for row in rows if float(row["s"]) >= _LEAST_SAMPLED_SECONDS]
    if peak := max((_number(row.get("max_rss")) or 0.0 for row in sampled), default=0.0):
        job.used_memory = peak * _MIB
    if loads := [load for row in sampled if (load := _busy_cores(row)) is not None]:
        job.used_cores = sum(loads) / len(loads)
    row = rows[0]
    if "threads" not in row:
        return
    job.threads = job.threads or int(_number(row["threads"]) or 0) or None
    job.resources = job.resources or _mapping(row.get("resources"))
    if job.wildcards is None and (wildcards := _mapping(row.get("wildcards"))) is not None:
        job.wildcards = ",".join(f"{name}={wildcards[name]}" for name in sorted(wildcards))
    if (sizes := _mapping(row.get("input_size_mb"))) is not None:
        job.size = float(sum(round((_number(size) or 0.0) * _MIB) for size in sizes.values()))


def _busy_cores(row: _Row) -> float | None:
    """Return the larger of two measures, since each misses what happens between samples."""
    cpu_seconds, percent = _number(row.get("cpu_time")), _number(row.get("mean_load"))
    if cpu_seconds is None and percent is None:
        return None
    return max((cpu_seconds or 0.0) / float(row["s"]), (percent or 0.0) / 100)


class _Matcher:
    """Matches a file to a job by its rule, by the words in its path, and then by its time."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._by_word: defaultdict[str, defaultdict[str, set[Job]]] = defaultdict(
            lambda: defaultdict(set)
        )
        self._by_time: defaultdict[int, list[Job]] = defaultdict(list)
        for job in jobs:
            # Every job of a rule has the empty word.
            for word in {"", *_WORD.findall(" ".join(job.outputs))}:
                self._by_word[job.rule][word].add(job)
            self._by_time[int(job.end or 0)].append(job)
        self._rules = {f" {' '.join(_WORD.findall(rule))} ": rule for rule in self._by_word}

    def job_of(self, path: str, rule: object, modified: float) -> Job | None:
        words = _WORD.findall(path)
        phrase = f" {' '.join(words)} "
        if not isinstance(rule, str):
            named = [name for name in self._rules if name in phrase]
            rule = self._rules[max(named, key=len)] if named else None
        seconds = {int(modified - _SAME_TOUCH), int(modified + _SAME_TOUCH)}
        near = (job for second in seconds for job in self._by_time.get(second, ()))
        touched = (job for job in near if abs((job.end or 0) - modified) <= _SAME_TOUCH)
        if rule is None:
            fitting = _sharing_most({*words}, [*touched])
        elif postings := self._by_word.get(rule):
            fewest, *others = sorted((postings[w] for w in ("", *words) if w in postings), key=len)
            fitting = [*fewest.intersection(*others)] if len(fewest) < 1000 else []
            if len(fitting) != 1:
                fitting = _sharing_most({*words}, [job for job in touched if job.rule == rule])
        else:
            return None
        return fitting[0] if len(fitting) == 1 and fitting[0].runtime is None else None


def _sharing_most(words: set[str], jobs: Sequence[Job]) -> list[Job]:
    shared = [len(words.intersection(_WORD.findall(" ".join(job.outputs)))) for job in jobs]
    most = max(shared, default=0)
    return [job for job, count in zip(jobs, shared, strict=True) if count == most]
