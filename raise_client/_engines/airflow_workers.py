"""Finds Celery's workers, gives each a queue of its own, and asks them which tasks they have."""

import logging
import threading
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

logger = logging.getLogger("raise_client")

_QUEUE_PREFIX = "raise."
_MISSES_TO_BE_LOST = 4


class Worker(NamedTuple):
    own_queue: str
    # The queues that its operator has given it.
    queues: frozenset[str]
    slots: int
    # It grows when the worker has restarted under the same name.
    restarts: int


class Survey(NamedTuple):
    # The workers that listen on a queue of their own, by name.
    workers: Mapping[str, Worker]
    # The worker that has each of the wanted Celery tasks.
    locations: Mapping[str, str]


class WorkerWatch:
    """Surveys the workers on a thread, since each question waits a second for replies."""

    def __init__(self, celery_app: Any, interval: float, wanted: Collection[str] = ()) -> None:
        # Each is replaced whole, so neither needs a lock.
        self.latest: Survey | None = None
        self.wanted = wanted
        self._app, self._interval = celery_app, interval
        self._workers: dict[str, Worker] = {}
        self._misses: Counter[str] = Counter()
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="raise-workers", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def survey(self, connection: object) -> Survey:
        control = self._app.control
        inspect = control.inspect(connection=connection)
        queues = _queues(inspect)
        lacking = [node for node, names in queues.items() if _own_queue(node) not in names]
        for node in lacking:
            control.add_consumer(_own_queue(node), destination=[node], connection=connection)
            if known := self._workers.get(node):
                self._workers[node] = known._replace(restarts=known.restarts + 1)
        stats = inspect.stats() or {}
        if lacking:
            queues |= _queues(inspect)
        self._misses.update(self._workers.keys())
        for node, names in queues.items():
            known, slots = self._workers.get(node), _slots(stats.get(node, {}))
            if _own_queue(node) in names and (slots := slots or (known.slots if known else 0)):
                shared = frozenset(each for each in names if not each.startswith(_QUEUE_PREFIX))
                restarts = known.restarts if known else 0
                self._workers[node] = Worker(_own_queue(node), shared, slots, restarts)
                del self._misses[node]
        for node in [node for node, count in self._misses.items() if count >= _MISSES_TO_BE_LOST]:
            del self._workers[node], self._misses[node]
        wanted = self.wanted
        found = (inspect.query_task(*wanted) if wanted else None) or {}
        return Survey(
            {_name(node): worker for node, worker in self._workers.items()},
            {task_id: _name(node) for node, tasks in found.items() for task_id in tasks},
        )

    def _run(self) -> None:
        is_failing = False
        while not self._stopped.is_set():
            try:
                # Not one from Celery's pool, which the scheduler's thread uses.
                with self._app.connection_for_write() as connection:
                    self.latest, is_failing = self.survey(connection), False
            except Exception as error:
                if not is_failing:
                    logger.warning("cannot ask Celery for its workers: %r", error)
                self.latest, is_failing = self.latest or Survey({}, {}), True
            self._stopped.wait(self._interval)


def _queues(inspect: Any) -> dict[str, set[str]]:
    replies = inspect.active_queues() or {}
    # A worker that cannot answer sends an error in place of the list.
    lists = {node: reply for node, reply in replies.items() if isinstance(reply, list)}
    return {node: {queue["name"] for queue in queues} for node, queues in lists.items()}


def _slots(stats: Mapping[str, Any]) -> int:
    most = stats.get("autoscaler", {}).get("max") or stats.get("pool", {}).get("max-concurrency")
    return int(most or 0)


def _name(node: str) -> str:
    return node.removeprefix("celery@")


def _own_queue(node: str) -> str:
    return _QUEUE_PREFIX + _name(node)
