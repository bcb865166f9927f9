"""Sets a Snakemake run up from its settings, and keeps any fault of ours from stopping the run."""

import copy
import fcntl
import getpass
import hashlib
import itertools
import logging
import math
import os
import socket
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from snakemake.exceptions import InputFunctionException, WorkflowError

from raise_client import ConfigurationError
from raise_client._engines.snakemake_executors import EXECUTORS
from raise_client._engines.snakemake_jobs import Job
from raise_client._engines.snakemake_loop import Loop
from raise_client._engines.snakemake_markers import Markers
from raise_client._engines.snakemake_nodes import RUN_PREFIX, Nodes
from raise_client._engines.snakemake_run import Run
from raise_client._files.errors import FileError
from raise_client._files.machines import read_machines
from raise_client.adapters import Session, Settings

_API_KEY_VARIABLE = "SNAKEMAKE_SCHEDULER_RAISE_API_KEY"
_FOLDER = Path(".snakemake", "raise")

logger = logging.getLogger("raise_client")


class Plugin:
    """What `--scheduler raise` does in Snakemake's main process."""

    def __init__(self, dag: Any, options: Any, snakemake_logger: logging.Logger) -> None:
        self._dag, self._options, self._snakemake_logger = dag, options, snakemake_logger
        self._nodes: Nodes | None = None
        self._run: Run | None = None
        self._has_begun = False
        self._cleanup = ExitStack()
        try:
            self._settings("unnamed")
            path = options.machines
            self._machines = read_machines(Path(path), snakemake_logger.warning) if path else []
        except (ConfigurationError, FileError) as error:
            raise WorkflowError(f"--scheduler raise: {error.detail}") from None
        workflow = dag.workflow
        # Jobs run Snakemake again, and must need neither this plugin nor the key.
        workflow.scheduling_settings = copy.copy(workflow.scheduling_settings)
        workflow.scheduling_settings.scheduler = "greedy"
        if _API_KEY_VARIABLE not in {
            *workflow.envvars,
            *workflow.remote_execution_settings.envvars,
        }:
            os.environ.pop(_API_KEY_VARIABLE, None)

    def select(self, ready: Iterable[Job], most: int) -> list[Job] | None:
        """Return up to `most` jobs to start, or None if Snakemake must choose."""
        with self._guarded():
            if not self._has_begun:
                self._has_begun = True
                self._begin()
            if self._run:
                return self._run.select(most)
        if self._nodes:
            self._nodes.bind_in_turn(ready)
        return None

    def _settings(self, engine: str) -> Settings:
        options = self._options
        if not options.url:
            raise ConfigurationError("invalid_setting", "give --scheduler-raise-url URL")
        if not math.isfinite(options.priority):
            raise ConfigurationError("invalid_setting", "the priority must be a finite number")
        return Settings(
            [each.strip() for each in options.url.split(",")],
            pool=options.pool,
            engine=engine,
            api_key=options.api_key or None,
            timeout=options.timeout,
        )

    def _begin(self) -> None:
        workflow, cleanup = self._dag.workflow, self._cleanup
        cleanup.enter_context(_logging_to(self._snakemake_logger))
        executor = workflow.executor_plugin.name
        if executor not in EXECUTORS:
            logger.warning("jobs of the %s executor cannot be placed; Snakemake does it", executor)
            cleanup.close()
            return
        self._nodes = nodes = EXECUTORS[executor](workflow, self._machines)
        engine, folder = cleanup.enter_context(_engine_name())
        loop = Loop(workflow)
        session: Session[Any] = Session(self._settings(engine), loop.wake)
        cleanup.callback(session.close)
        nodes.join(session)
        cleanup.callback(nodes.leave)
        markers = cleanup.enter_context(Markers(folder, loop))
        name = f"{Path.cwd().name}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        owner, priority = self._options.owner or _user_name(), self._options.priority
        record = session.add_workflow(name, owner=owner, priority=priority, open=True)
        self._run = Run(session, record, loop, nodes, markers)
        cleanup.callback(self._run.end)
        loop.attach(self._step, self._end)
        logger.info("this run is the workflow %s in the pool %s", name, self._options.pool)
        self._run.step(())

    def _step(self, ended: Sequence[Job]) -> None:
        with self._guarded():
            if self._run:
                self._run.step(ended)

    def _end(self) -> None:
        self._run = None
        try:
            self._cleanup.close()
        except Exception as error:
            self._snakemake_logger.warning(f"raise: could not report the run's end: {error!r}")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (InputFunctionException, WorkflowError):
            # The Snakefile is at fault, and Snakemake says so when it meets the same error.
            self._end()
        except Exception as error:
            logger.warning("the plugin has failed, so Snakemake schedules the rest: %r", error)
            logger.debug("where it failed", exc_info=True)
            self._end()


@contextmanager
def _engine_name() -> Iterator[tuple[str, Path]]:
    """Yield a name that no live run has, and a folder for that name's files.

    A rerun gets the name of a run that was killed, so that its first sync frees what that one held.
    """
    host = socket.gethostname()
    digest = hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:10]
    _FOLDER.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with (_FOLDER / f"{host}-{number}.lock").open("a") as lock:
            suffix = str(number)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            except OSError:  # Some cluster file systems have no locks.
                suffix = f"pid{os.getpid()}"
            yield f"{RUN_PREFIX}{host}/{digest}-{suffix}", _FOLDER.absolute() / f"{host}-{suffix}"
            return


def _user_name() -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return str(os.getuid())


class _Forwarder(logging.Handler):
    def __init__(self, target: logging.Logger) -> None:
        super().__init__()
        self._target = target

    def emit(self, record: logging.LogRecord) -> None:
        self._target.log(record.levelno, f"raise: {self.format(record)}")


@contextmanager
def _logging_to(target: logging.Logger) -> Iterator[None]:
    """Send the client's messages to Snakemake's console and log file."""
    handler, level, propagates = _Forwarder(target), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(target.getEffectiveLevel())
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates
