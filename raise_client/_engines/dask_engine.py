"""Dask's adapter: routes the scheduler's hooks to a session, and carries out its orders."""

import asyncio
import inspect
import logging
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from dask.typing import Key
from distributed.scheduler import Scheduler, TaskState

from raise_client._engines.dask_graphs import Graph, Graphs, tasks_to_run
from raise_client._engines.dask_holds import Holds, may_be_held, unsupported_dask
from raise_client._engines.dask_tasks import TaskReports, timing_of
from raise_client._engines.dask_workers import Workers
from raise_client.adapters import Cancel, Session, Settings, Start

logger = logging.getLogger("raise_client")

_TICK_SECONDS = 0.2
# A pinned task may be stolen once it has waited for twice as long as was expected, and this.
_GRACE_SECONDS = 1.0
_UNFINISHED = ("waiting", "queued", "no-worker", "processing")
_NAMED_CLIENT = re.compile(r"Client-(.+)-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class DaskEngine:
    """Runs on the scheduler's event loop. A graph is a workflow, and its client is the owner.

    A hook runs in the middle of Dask's transitions, and must cause none. So it only takes notes,
    and `_settle` acts on them at the loop's next turn.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        settings: Settings,
        speeds: Mapping[str, float],
        min_task_seconds: float,
        is_registered: Callable[[], bool],
    ) -> None:
        self._scheduler = scheduler
        self._is_registered = is_registered
        self._loop = asyncio.get_running_loop()
        self._session = Session[Key](settings, self._wake_from_thread)
        self._workers = Workers(scheduler, self._session, speeds)
        self._holds = Holds(scheduler)
        self._graphs = Graphs(scheduler, min_task_seconds)
        self._reports = TaskReports(scheduler, self._session, self._workers, self._holds)
        # Released tasks, which are cancelled unless Dask takes them up again at once.
        self._released: dict[TaskState, None] = {}
        # Tasks that run outside any graph that we have seen, such as to replace a lost result.
        self._strays = dict.fromkeys(scheduler.tasks.values())
        self._batch: ExitStack | None = None
        self._had_control = self._session.has_control
        self._is_housekeeping_due = True
        self._closing: asyncio.Task[None] | None = None
        self._workers.update()
        self._session.start()
        self._timer = self._loop.call_later(0, self._tick)

    def run_hook(self, hook: Callable[..., None], *arguments: Any) -> None:
        """Run one of the methods below. After a fault, Dask gets all of its tasks back."""
        if self._closing is None:
            try:
                hook(*arguments)
            except Exception:
                # Dask would swallow the error, and leave the held tasks waiting for ever.
                logger.exception("raise_client has failed; Dask places its tasks")
                self.close()

    def add_graph(self, client: str, keys: Iterable[Key]) -> None:
        tasks = tasks_to_run(self._scheduler.tasks[key] for key in keys)
        for ts in tasks:
            self._end_released(ts)
        named = _NAMED_CLIENT.fullmatch(client)
        if graph := self._graphs.add(tasks, named[1] if named else client):
            self._review(graph)

    def follow(self, key: Key, stimulus: str, details: Mapping[str, Any]) -> None:
        ts, graph = self._scheduler.tasks[key], self._graphs.of_key.get(key)
        state = ts.state
        if state == "waiting":
            self._released.pop(ts, None)
        if graph is None:
            if state == "waiting":
                self._strays[ts] = None
                self._settle_soon()
            return
        if state not in _UNFINISHED:
            self._holds.release(ts)
        if graph.workflow:
            self._settle_soon()
            self._reports.follow(ts, graph.workflow.tasks[key], details)
        if state == "waiting":
            # After a Reschedule it wants another worker, and the service would name the same.
            if graph.is_held and self._had_control and not stimulus.startswith("reschedule"):
                self._hold(ts)
        elif state in ("memory", "erred"):
            self._released.pop(ts, None)
            self._graphs.remove_task(key)
            if state == "memory" and (timing := timing_of(details)):
                self._graphs.note_finish(graph, ts, timing[1])
        elif state not in _UNFINISHED:
            self._released[ts] = None
            self._settle_soon()

    def change_workers(self, removed: str | None = None) -> None:
        self._is_housekeeping_due = True
        self._settle_soon()
        if removed:
            self._workers.remove(removed)

    def close(self) -> asyncio.Task[None]:
        """Give every task back to Dask, at the loop's next turn, and end the session."""

        async def close() -> None:
            self._timer.cancel()
            self._holds.release_all()
            await asyncio.to_thread(self._session.close)

        self._closing = self._closing or asyncio.create_task(close())
        return self._closing

    def _wake_from_thread(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.run_hook, self._carry_out_orders)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
        self._is_housekeeping_due = True
        if self._is_registered():
            self._settle_soon()
        else:
            self.close()  # Dask does not tell a plugin that it has been unregistered.

    def _settle_soon(self) -> None:
        """Keep all that one turn of the loop reports for one call to the service."""

        def settle() -> None:
            batch, self._batch = self._batch, None
            with batch or ExitStack():
                self.run_hook(self._settle)

        if self._batch is None:
            self._batch = ExitStack()
            self._batch.enter_context(self._session.batch())
            self._loop.call_soon(settle)

    def _settle(self) -> None:
        for ts in list(self._released):
            self._end_released(ts)
        strays, self._strays, known = self._strays, {}, self._graphs.of_key
        unfinished = (ts for ts in strays if ts.state in _UNFINISHED and ts.key not in known)
        if graph := self._graphs.add(unfinished, None):
            self._review(graph)
        if self._is_housekeeping_due:
            self._is_housekeeping_due = False
            self._keep_house()
        self._reports.flush(self._graphs.of_key)
        self._carry_out_orders()

    def _keep_house(self) -> None:
        if self._workers.update():
            for ts in self._holds.restricted():
                self._reports.offer_again(ts)
        for graph in self._graphs.take_changed():
            self._review(graph)
        self._holds.unpin_overdue()
        self._holds.postpone_timeouts()
        self._reports.free_threads()

    def _end_released(self, ts: TaskState) -> None:
        self._released.pop(ts, None)
        if graph := self._graphs.of_key.get(ts.key):
            if graph.workflow:
                self._reports.cancel(graph.workflow.tasks[ts.key])
            self._graphs.remove_task(ts.key)

    def _review(self, graph: Graph) -> None:
        """Decide whether the service hears of a graph, and whether it places its tasks."""
        if not self._graphs.can_send(graph):
            return
        # Dask would use a worker that an operator has closed.
        must_hold = bool(self._session.closed_machines) or self._graphs.is_worth_holding(graph)
        if graph.workflow is None and (must_hold or graph.has_resources):
            self._settle_soon()
            graph.workflow = self._session.add_workflow(owner=graph.owner, time=graph.time)
            self._reports.add(graph.workflow, graph.unfinished)
        if must_hold != graph.is_held:
            graph.is_held = must_hold
            self._take_or_give_back(graph.unfinished.values(), must_hold and self._had_control)

    def _take_or_give_back(self, tasks: Iterable[TaskState], take: bool) -> None:
        if not take:
            self._holds.give_back(tasks)
            return
        tasks = list(tasks)
        for ts in tasks:
            if ts.state == "waiting":
                self._hold(ts)
        self._holds.requeue(ts for ts in tasks if ts.state == "queued")

    def _hold(self, ts: TaskState) -> None:
        if may_be_held(ts):
            self._holds.hold(ts)

    def _carry_out_orders(self) -> None:
        with self._session.batch():
            if self._session.has_control != self._had_control:
                self._had_control = self._session.has_control
                of_key = self._graphs.of_key
                held = [each.unfinished[key] for key, each in of_key.items() if each.is_held]
                self._take_or_give_back(held, self._had_control)
            cancelled = []
            for order in self._session.take_orders():
                ts = self._scheduler.tasks.get(order.task.key)
                if isinstance(order, Cancel):
                    cancelled += [ts] if ts else []
                elif ts and ts.state == "no-worker" and self._holds.is_held(ts):
                    self._start(ts, order)
            if cancelled:
                cancel_futures(self._scheduler, cancelled)

    def _start(self, ts: TaskState, order: Start[Key]) -> None:
        if order.machine_id is None:
            self._holds.hand_back(ts)
            return
        worker, allowed = self._workers.get(order.machine_id), self._holds.allowed_workers(ts)
        if worker is None or worker not in (
            self._scheduler.running if allowed is None else allowed
        ):
            # The worker has changed since we asked.
            self._reports.offer_again(ts)
            self.change_workers()
            return
        wait = max(0.0, (order.expected_start or 0.0) - time.time())
        self._holds.pin(ts, worker, time.time() + 2 * wait + _GRACE_SECONDS)
        if ts.state == "no-worker":
            raise unsupported_dask(f"did not send {ts.key!r} to its only allowed worker")


def cancel_futures(scheduler: Scheduler, tasks: Iterable[TaskState]) -> None:
    """Cancel every client's futures that need these tasks, so that Dask releases the tasks."""
    needing, stack = set(), [ts for ts in tasks if ts.state in _UNFINISHED]
    while stack:
        if (ts := stack.pop()) not in needing:
            needing.add(ts)
            stack += (each for each in ts.dependents if each.state in _UNFINISHED)
    wanted: dict[str, list[Key]] = {}
    for ts in needing:
        for client in ts.who_wants or ():
            wanted.setdefault(client.client_key, []).append(ts.key)
    why = {"reason": "cancelled by an operator", "msg": "It was cancelled in raise-scheduler."}
    if "reason" not in inspect.signature(scheduler.stimulus_cancel).parameters:
        why = {}  # An older client would fail on these fields.
    for client_key, keys in wanted.items():
        scheduler.client_releases_keys(keys, client_key)
        scheduler.report({"op": "cancelled-keys", "keys": keys, **why}, client=client_key)
