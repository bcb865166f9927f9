"""The server's side of learning: a thread that keeps a learner running and swaps in its models."""

import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

from model_store import ModelError
from service.learning import worker
from service.learning.buffer import droppable_through, has_full_window
from service.learning.pool_models import PoolModels
from service.learning.served import ServedModels
from service.settings import Settings
from service.storage.base import Store, StoreError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_SECONDS_BETWEEN_STARTS = 5.0


class _ChildLearner:
    def __init__(self, settings: Settings) -> None:
        # -P keeps a `service` folder in the working directory from hiding ours.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", worker.__name__],
            stdin=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            bufsize=0,
        )
        assert self._process.stdin
        self._pipe = self._process.stdin
        with suppress(BrokenPipeError):
            self._pipe.write(settings.model_dump_json(exclude={"api_key"}).encode() + b"\n")

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        # Publishing is atomic, and an unfinished window is still in the buffer.
        self._process.kill()
        self._process.wait()
        self._pipe.close()


class _ThreadLearner(threading.Thread):
    def __init__(self, settings: Settings) -> None:
        self._stopping = threading.Event()
        super().__init__(
            target=worker.learn_until, args=(self._stopping, settings), name="learner", daemon=True
        )
        self.start()

    def stop(self) -> None:
        self._stopping.set()
        self.join()


class BackgroundLearning:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self.served = ServedModels(PoolModels.of(settings), settings.learner != "off")
        self._learner: _ChildLearner | _ThreadLearner | None = None
        self._last_start = -_SECONDS_BETWEEN_STARTS
        self.restarts = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="model-swapper", daemon=True)

    def start(self) -> None:
        if self._settings.learner != "off":
            if not self.served.models.base.profile.gate.enabled:
                logger.warning("this model's gate is off: whatever is learned will be served")
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
        if self._learner:
            self._learner.stop()

    @property
    def learner_running(self) -> bool:
        learner = self._learner
        return learner is not None and learner.is_alive()

    def droppable_through(self, pool: str, newest: int) -> int:
        return droppable_through(newest, *self._cursor_and_window(pool))

    def _cursor_and_window(self, pool: str) -> tuple[int, int]:
        served = self.served[pool]
        return served.progress.cursor_in(self._store.id), served.model.profile.update.window

    def _watch(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            try:
                for pool in self.served.pools():
                    self.served.refresh(pool)
                if self._settings.learner != "external":
                    self._keep_learner_running()
            except Exception as error:
                is_expected = isinstance(error, StoreError | ModelError | OSError)
                logger.warning("learning is held up: %s", error, exc_info=not is_expected)
                self._stopping.wait(_SECONDS_BETWEEN_STARTS)

    def _keep_learner_running(self) -> None:
        """It starts at the first full window, so that a quiet service never loads torch."""
        if self.learner_running or time.monotonic() < self._last_start + _SECONDS_BETWEEN_STARTS:
            return
        if not any(
            has_full_window(self._store, pool, *self._cursor_and_window(pool))
            for pool in self.served.pools()
        ):
            return
        if self._learner:
            logger.warning("the learner has ended; starting it again")
            self._learner.stop()
            self.restarts += 1
        kind = _ChildLearner if self._settings.learner == "process" else _ThreadLearner
        self._learner, self._last_start = kind(self._settings), time.monotonic()
