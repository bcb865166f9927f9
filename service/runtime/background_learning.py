"""The server's side of learning: a thread that keeps a learner running and swaps in its models."""

import logging
import threading
import time

from service.learning.online.buffer import droppable_through, unlearned
from service.logs import about
from service.models.pool_models import PoolModels
from service.models.served import ServedModels
from service.runtime import learner_process as worker
from service.runtime.children import Child
from service.settings import Settings
from service.storage.base import Store, StoreError

logger = logging.getLogger(__name__)

_POLL_SECONDS, _POLL_SECONDS_PER_POOL = 0.2, 0.01
_SECONDS_BETWEEN_STARTS = 5.0


class _ThreadLearner(threading.Thread):
    """The learner in a thread, with the same methods as a `Child`."""

    def __init__(self, settings: Settings) -> None:
        self._stopping, self._heartbeat = threading.Event(), threading.Event()
        arguments = (self._stopping, settings, self._heartbeat.set)
        super().__init__(target=worker.learn_until, args=arguments, name="learner", daemon=True)
        self.start()

    def has_sent_heartbeat(self) -> bool:
        has_sent_heartbeat = self._heartbeat.is_set()
        self._heartbeat.clear()
        return has_sent_heartbeat

    def stop(self) -> None:
        """Ask the thread to stop. One that hangs is left behind, and ends if it ever wakes."""
        self._stopping.set()
        self.join(_SECONDS_BETWEEN_STARTS)


class BackgroundLearning:
    """The served models, and the thread that refreshes them and supervises the learner."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self.served = ServedModels(PoolModels.of(settings, store), settings.learner != "off")
        self._learner: Child | _ThreadLearner | None = None
        self._last_start = self._last_heartbeat = -_SECONDS_BETWEEN_STARTS
        self.restarts = 0
        self.windows_waiting: dict[str, float] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="model-swapper", daemon=True)

    def start(self) -> None:
        is_gated = all(part.profile.gate.enabled for part in self.served.models.base.parts.values())
        if self._settings.learner != "off" and not is_gated:
            logger.warning("this model's gate is off: whatever is learned will be served")
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    @property
    def learner_running(self) -> bool:
        return (learner := self._learner) is not None and learner.is_alive()

    def droppable_through(self, pool: str, newest: int) -> int:
        """Return the number up to which the pool's buffered transitions may be dropped."""
        return droppable_through(newest, *self._cursor_and_window(pool))

    def _cursor_and_window(self, pool: str) -> tuple[int, int]:
        served = self.served.loaded(pool)
        return served.progress.cursor_in(self._store.id), served.model.profile.update.window

    def _watch(self) -> None:
        while not self._stopping.wait(
            max(_POLL_SECONDS, _POLL_SECONDS_PER_POOL * len(self.served.pools()))
        ):
            try:
                self.windows_waiting = {pool: self._refresh(pool) for pool in self.served.pools()}
                if self._settings.learner in ("process", "thread"):
                    self._keep_learner_running()
            except StoreError:
                self._stopping.wait(1.0)  # The server has logged it.
            except Exception:
                logger.exception("learning is held up")
                self._stopping.wait(_SECONDS_BETWEEN_STARTS)
        if self._learner:
            self._learner.stop()

    def _refresh(self, pool: str) -> float:
        """Load the pool's new models, and return how many of its windows await learning."""
        self.served.refresh(pool)
        cursor, window = self._cursor_and_window(pool)
        return unlearned(self._store, pool, cursor) / window

    def _keep_learner_running(self) -> None:
        """Start the learner, or restart one that has ended or hangs.

        It first starts at a full window, so that a quiet service never loads torch.
        """
        now, learner = time.monotonic(), self._learner
        if learner:
            if learner.has_sent_heartbeat():
                self._last_heartbeat = now
            is_alive = learner.is_alive()
            if is_alive and now < self._last_heartbeat + self._settings.learner_timeout:
                return
            how = "hangs" if is_alive else "has ended"
            logger.warning("the learner %s; starting it again", how, extra=about("learner_restart"))
            self._learner, self.restarts = None, self.restarts + 1
            learner.stop()
        has_work = max(self.windows_waiting.values(), default=0) > 1
        if has_work and now >= self._last_start + _SECONDS_BETWEEN_STARTS:
            self._last_start = self._last_heartbeat = now
            if self._settings.learner == "process":
                self._learner = Child(worker.__name__, self._settings)
            else:
                self._learner = _ThreadLearner(self._settings)
