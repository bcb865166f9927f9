"""Reads the record that Snakemake keeps of each output, from files or from its SQLite database.

A record's `starttime` is the time of a marker that Snakemake writes when it hands the job over. A
remote job removes that marker, so its record has the time of an earlier run, or that of its end.
The `endtime` is when Snakemake heard of the end, since it touches the outputs then.
"""

import os
import sqlite3
from base64 import urlsafe_b64decode
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from sys import intern
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from simulator_client.files.errors import broken
from simulator_client.files.histories.history import require_few_enough
from simulator_client.files.histories.snakemake_jobs import Job

DATABASE = "metadata.db"

_Time = Annotated[float, Meta(gt=0, lt=1e11)]
_MAX_RECORD_BYTES = 256 * 2**20
# The outputs of one job are touched within this many seconds.
_SAME_END = 60.0
_QUERY = """
SELECT target, json_object('rule', rule, 'input', json(input), 'log', json(log), 'shellcmd',
    shellcmd, 'job_hash', job_hash, 'incomplete', json(iif(incomplete, 'true', 'false'))),
    starttime, endtime
FROM snakemake_metadata
"""


class _Record(Struct, gc=False):
    rule: str | None = None
    input: list[str] | None = None
    log: list[str] | None = None
    shellcmd: str | None = None
    job_hash: int | None = None
    starttime: _Time | None = None
    endtime: _Time | None = None
    incomplete: bool | None = None


_DECODER = msgspec.json.Decoder(_Record)


class Metadata:
    """The jobs that last wrote each output."""

    def __init__(self, folder: Path) -> None:
        self.jobs: list[Job] = []
        self.damaged: Counter[str] = Counter()
        # The outputs of jobs that began and never ended.
        self.incomplete = {output for output, _ in _files(folder / "incomplete") if output}
        outputs: dict[Job, list[str]] = {}
        same: dict[int, Job] = {}
        for output, record in self._records(folder):
            if record.incomplete:
                self.incomplete.add(output)
            elif not record.rule or record.endtime is None:
                self.damaged["record of metadata without a rule or an end left out"] += 1
            else:
                outputs.setdefault(self._job_of(record, same), []).append(intern(output))
        for job, names in outputs.items():
            job.outputs = tuple(sorted(names))

    def _job_of(self, record: _Record, same: dict[int, Job]) -> Job:
        """Return the job of a record, which the records of its other outputs share."""
        inputs, end = tuple(map(intern, record.input or ())), record.endtime or 0.0
        # `job_hash` is an address in memory, so another invocation may use it again.
        key = hash((record.rule, record.job_hash or record.starttime, record.shellcmd, inputs))
        job = same.get(key)
        if job is None or abs((job.end or 0.0) - end) > _SAME_END:
            logs = tuple(map(intern, record.log or ()))
            job = same[key] = Job(intern(record.rule or ""), inputs, (), logs, has_metadata=True)
            self.jobs.append(job)
            require_few_enough(len(self.jobs))
        job.end = max(job.end or end, end)
        if start := record.starttime:
            job.start = min(job.start or start, start)
        return job

    def _records(self, folder: Path) -> Iterator[tuple[str, _Record]]:
        for output, path in _files(folder / "metadata"):
            if output is None:
                continue
            try:
                with open(path, "rb", buffering=0) as file:
                    size = min(os.fstat(file.fileno()).st_size, _MAX_RECORD_BYTES)
                    yield output, _DECODER.decode(file.read(size))
            except OSError as error:
                raise broken(f"cannot read {path}: {error.strerror}") from error
            except (ValueError, RecursionError):
                # Snakemake does not write a record atomically, and itself ignores a broken one.
                self.damaged["record of metadata that cannot be parsed left out"] += 1
        if (folder / DATABASE).is_file():
            yield from _rows(folder / DATABASE)


def _files(folder: Path | str, prefix: str = "") -> Iterator[tuple[str | None, str]]:
    """Yield each record's output and file. A long name is split over folders that begin with @."""
    try:
        with os.scandir(folder) as entries:
            # In the order on disk, since a large folder's files are seldom in the cache.
            for entry in sorted(entries, key=os.DirEntry.inode):
                if entry.name.startswith("@") and entry.is_dir(follow_symlinks=False):
                    yield from _files(entry.path, prefix + entry.name[1:])
                elif entry.is_file():
                    yield _decoded(prefix + entry.name), entry.path
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise broken(f"cannot read {folder}: {error.strerror}") from error


def _decoded(name: str) -> str | None:
    """Return the path in a record's name, or None for a stray file such as `.DS_Store`."""
    try:
        return None if "." in name else urlsafe_b64decode(name).decode()
    except ValueError:
        return None


def _rows(path: Path) -> Iterator[tuple[str, _Record]]:
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
            for output, text, *times in database.execute(_QUERY):
                record = _DECODER.decode(text)
                # SQLite would round the times as JSON.
                record.starttime, record.endtime = msgspec.convert(times, list[_Time | None])
                yield str(output), record
    except (sqlite3.Error, ValueError) as error:
        raise broken(f"cannot read .snakemake/{DATABASE}: {error}") from error
