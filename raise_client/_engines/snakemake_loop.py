"""Hooks into Snakemake's scheduling loop, whose private attributes only this module uses.

The plugin interface tells of no job's end and of no run's end, and has no way to wake the loop.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import psutil

from raise_client._engines.snakemake_jobs import Job


class Loop:
    def __init__(self, workflow: Any) -> None:
        self.workflow, self.dag = workflow, workflow.dag
        self._scheduler = scheduler = workflow.scheduler
        self.executor = scheduler._executor
        self._wakes = scheduler._open_jobs
        self._set_timer = scheduler._schedule_reevalutation
        self._next_wake = 0.0
        self._heard_at: dict[int, float] = {}
        self._other_processes = {*psutil.Process().children(recursive=True)}

    def attach(self, step: Callable[[Sequence[Job]], None], end: Callable[[], None]) -> None:
        """Have `step` called in each round, with the jobs that ended, and `end` after the last.

        A step comes after Snakemake has checked those jobs' outputs, and before it selects jobs.
        """
        scheduler, executor = self._scheduler, self.executor
        finish_jobs, error_jobs = scheduler._finish_jobs, scheduler._error_jobs
        on_success, shutdown, cancel = scheduler.finish_callback, executor.shutdown, executor.cancel
        ended: list[Job] = []

        def hear_of_success(job: Job) -> None:
            self._heard_at[id(job)] = time.monotonic()
            on_success(job)

        def begin_round() -> None:
            # The loop holds its lock, so this round answers every wake so far.
            while self._wakes.acquire(blocking=False):
                pass
            ended[:] = [*scheduler._tofinish, *scheduler._toerror]
            finish_jobs()

        def go_on_with_round() -> None:
            error_jobs()
            step(ended)
            for job in ended:
                self._heard_at.pop(id(job), None)

        def end_and_shut_down() -> None:
            end()  # First, since a remote executor sleeps out its polling interval.
            shutdown()

        def cancel_and_end() -> None:
            try:
                cancel()
            finally:
                end()

        scheduler.finish_callback, scheduler._schedule_reevalutation = hear_of_success, self.wake_in
        scheduler._finish_jobs, scheduler._error_jobs = begin_round, go_on_with_round
        executor.shutdown, executor.cancel = end_and_shut_down, cancel_and_end

    def wake(self) -> None:
        """Start a round. Any thread may call it."""
        self._wakes.release()

    def wake_in(self, seconds: float) -> None:
        """Start a round within so many seconds.

        Snakemake sets a timer in every round that leaves jobs waiting, so its timers would pile up.
        """
        now = time.monotonic()
        if not now < self._next_wake <= now + seconds:
            self._next_wake = now + seconds
            self._set_timer(seconds)

    @property
    def free(self) -> Mapping[str, int]:
        """What the running jobs leave of `--cores`, `--jobs` and `--resources`."""
        return {name: n for name, n in self._scheduler.resources.items() if name != "_job_count"}

    @property
    def is_stopping(self) -> bool:
        """Whether Snakemake only waits for its running jobs, after a failure or a SIGTERM."""
        scheduler = self._scheduler
        return bool(scheduler._user_kill or (scheduler._errors and not scheduler.keepgoing))

    @property
    def has_succeeded(self) -> bool:
        return not self._scheduler._errors and next(self.dag.needrun_jobs(), None) is None

    def has_given_up_on(self, job: Job) -> bool:
        return job in self._scheduler.failed

    def heard_at(self, job: Job) -> float:
        """Return when the executor reported the job's success, by `time.monotonic`."""
        return self._heard_at.get(id(job)) or time.monotonic()

    def input_sizes(self, jobs: Collection[Job]) -> list[int]:
        if jobs:
            self.workflow.async_run(self._scheduler.update_input_sizes(jobs))
        sizes = self._scheduler._input_sizes
        return [sum(sizes.get(file) or 0 for file in {*job.input}) for job in jobs]

    def interrupt(self) -> NoReturn:
        """Stop the run as Ctrl-C does. A terminal would signal the local jobs too."""
        if self.workflow.local_exec:
            for process in psutil.Process().children(recursive=True):
                if process not in self._other_processes:
                    with suppress(psutil.Error):
                        process.terminate()
        raise KeyboardInterrupt
