"""Hears of remote jobs' ends at once, and of their true run times, by files that the jobs touch.

Snakemake polls a cluster every 10 s or more. A node would stand idle meanwhile, and the wait would
be learned as run time.
"""

import asyncio
import os
import shlex
import shutil
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Self

from raise_client._engines.snakemake_jobs import Job
from raise_client._engines.snakemake_loop import Loop

_SECONDS_BETWEEN_LOOKS = 0.05
# Where Snakemake polls at once, a node waits this long for it, so that the job's children can
# compete for that node.
_SECONDS_FOR_A_POLL = 0.5


class Markers:
    def __init__(self, folder: Path, loop: Loop) -> None:
        self._folder, self._loop = folder, loop
        # Each watched attempt has a random name, so that no earlier one can be taken for it.
        self._names: dict[int, str] = {}
        self._jobs: dict[str, Job] = {}
        self._seen_done_at: dict[str, float] = {}
        self._grace_seconds = 0.0
        self._is_closed, self._has_news = threading.Event(), threading.Event()

    def __enter__(self) -> Self:
        if not self._loop.workflow.local_exec:
            shutil.rmtree(self._folder, ignore_errors=True)
            for kind in ("started", "done"):
                (self._folder / kind).mkdir(parents=True, exist_ok=True)
            self._wrap_commands()
            self._hurry_free_polls()
            threading.Thread(target=self._look_out, name="raise-markers", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed.set()
        shutil.rmtree(self._folder, ignore_errors=True)

    def watch(self, job: Job) -> None:
        """Have the job's next attempt leave its marks."""
        name = self._names[id(job)] = uuid.uuid4().hex
        self._jobs[name] = job

    def done(self) -> list[Job]:
        """Return the watched jobs that have succeeded, unless Snakemake is about to say so."""
        now, seen = time.monotonic(), self._seen_done_at
        ages = {name: now - seen.setdefault(name, now) for name in self._done_names()}
        return [self._jobs[name] for name, age in ages.items() if age >= self._grace_seconds]

    def forget(self, job: Job) -> float | None:
        """Stop watching a job, and return its run time if it left both marks."""
        name = self._names.pop(id(job), None)
        if name is None:
            return None
        del self._jobs[name]
        self._seen_done_at.pop(name, None)
        times = []
        for kind in ("started", "done"):
            with suppress(OSError):
                times.append((self._folder / kind / name).stat().st_mtime)
                (self._folder / kind / name).unlink()
        return times[1] - times[0] if len(times) == 2 else None

    def _wrap_commands(self) -> None:
        executor = self._loop.executor
        prefix, suffix = executor.get_job_exec_prefix, executor.get_job_exec_suffix

        def with_mark(kind: str, job: Job, command: str) -> str:
            if name := self._names.get(id(job)):
                # A node without this folder still runs the job.
                mark = f"(touch {shlex.quote(str(self._folder / kind / name))} 2>/dev/null || true)"
                return f"{mark} && {command}" if command else mark
            return command

        executor.get_job_exec_prefix = lambda job: with_mark("started", job, prefix(job))
        executor.get_job_exec_suffix = lambda job: with_mark("done", job, suffix(job))

    def _hurry_free_polls(self) -> None:
        """Have Snakemake poll as soon as a job is done, where a poll only looks for files.

        The job's children then need not wait. A cluster's own commands keep the user's interval.
        """
        executor = self._loop.executor
        if getattr(executor.executor_settings, "status_cmd", True):
            return
        sleep, self._grace_seconds = executor.sleep, _SECONDS_FOR_A_POLL

        async def sleep_until_news() -> None:
            interval = asyncio.ensure_future(sleep())
            # It may block, since the executor polls on a thread of its own.
            while executor.wait and not (
                interval.done() or self._has_news.wait(_SECONDS_BETWEEN_LOOKS)
            ):
                await asyncio.sleep(0)
            self._has_news.clear()
            interval.cancel()

        executor.sleep = sleep_until_news

    def _done_names(self) -> list[str]:
        with suppress(OSError):
            if self._jobs:
                return [name for name in os.listdir(self._folder / "done") if name in self._jobs]
        return []

    def _look_out(self) -> None:
        while not self._is_closed.wait(_SECONDS_BETWEEN_LOOKS):
            if self._done_names():
                self._has_news.set()
                self._loop.wake()
