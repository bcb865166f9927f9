"""Parsl's adapter: routes ready apps to child executors."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from parsl.app.errors import RemoteExceptionWrapper
from parsl.executors.base import ParslExecutor

from raise_client import bodies
from raise_client.adapters import Session, Settings, Start, Task

_HINTS = ("raise_type", "raise_workload")
_TICK_SECONDS = 0.25
# Parsl sends a retry straight after the failure.
_SECONDS_FOR_A_RETRY = 2.0

_Identity = tuple[str | int, ...]


@dataclass(eq=False)
class AppCall:
    function: Callable[..., Any]
    resources: dict[str, Any] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The child that the app named in its `executors`, if it did.
    child: str | None = None
    future: Future[Any] = field(default_factory=Future)
    in_child: Future[Any] | None = None
    ran_on: str | None = None

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    @property
    def identity(self) -> _Identity:
        """A key that a retry shares. Parsl gives no task id, but passes the very same objects."""
        named = {**self.kwargs}
        # Only this list is made anew for each try.
        inputs = named.pop("inputs") if isinstance(named.get("inputs"), list) else ()
        objects = (self.resources, *self.args, *named.values(), *inputs)
        return self.name, self.child or "", *map(id, objects)


class ParslEngine:
    """An executor sees no DAG, so each app is a workflow of its own.

    The session's lock guards this state too. A future is never completed under it, since that runs
    Parsl's callbacks, which take Parsl's own locks.
    """

    def __init__(
        self,
        settings: Settings,
        children: Mapping[str, ParslExecutor],
        machines: Mapping[str, bodies.Machine],
    ) -> None:
        self._session = Session[int](settings)
        self._children = children
        self._machines = machines
        self._numbers = count()
        self._calls: dict[Task[int], AppCall] = {}
        # The failed apps that Parsl may yet try again, oldest first, with the time to give up.
        self._failed: dict[_Identity, tuple[Task[int], AppCall, float]] = {}
        self._is_closing = False
        self._declare_children()
        self._session.start()
        self._thread = threading.Thread(target=self._run, name="raise", daemon=True)
        self._thread.start()

    def take(self, call: AppCall) -> None:
        with self._session.batch():
            task, earlier, _ = self._failed.pop(call.identity, (None, None, 0.0))
            if task and earlier:
                self._session.failed(task, earlier.ran_on)
            else:
                number, hints = next(self._numbers), call.resources or {}
                cores = hints.get("cores")
                task = self._session.add_task(
                    self._session.add_workflow(),
                    number,
                    id=f"{call.name}-{number}",
                    type=hints.get("raise_type", call.name),
                    workload=hints.get("raise_workload"),
                    slots=cores if isinstance(cores, int) else 1,
                    candidates=None if call.child is None else [call.child],
                )
            self._calls[task] = call
            self._session.offer(task)

    def close(self, stop_children: Callable[[], None]) -> None:
        """Give the waiting apps to the children, as Parsl would have, and then stop them."""
        self._session.stop()
        self._is_closing = True
        self._thread.join()
        self._carry_out_orders(wait=0.0)
        try:
            stop_children()
        finally:
            self._session.close()

    def _run(self) -> None:
        while not self._is_closing:
            self._carry_out_orders(_TICK_SECONDS)
            self._declare_children()
            with self._session.batch():
                while self._failed and next(iter(self._failed.values()))[2] < time.monotonic():
                    self._give_up(next(iter(self._failed)))

    def _declare_children(self) -> None:
        broken = {n for n, each in self._children.items() if getattr(each, "bad_state_is_set", 0)}
        with self._session.batch():
            for label, machine in self._machines.items():
                self._session.set_machine(machine, draining=label in broken)
            if not broken:
                return
            # An app with only broken children must fail with the executor's own error.
            doomed = [
                task
                for task, call in self._calls.items()
                if task.status == "offered"
                if call.child in broken or len(broken) == len(self._children)
            ]
            for task in doomed:
                self._session.reset(task)
        for task in doomed:
            self._launch(task, None)

    def _carry_out_orders(self, wait: float) -> None:
        for order in self._session.take_orders(wait):
            if isinstance(order, Start):
                self._launch(order.task, order.machine_id)
            else:
                self._cancel(order.task)

    def _cancel(self, task: Task[int]) -> None:
        call = self._calls.get(task)
        self._session.cancel_workflow(task.workflow, still_running=True)
        if call and call.in_child:
            call.in_child.cancel()  # An app that runs cannot be stopped, and keeps its slot.
        elif call and self._begin(task, call):
            never_run: Future[Any] = Future()
            never_run.cancel()
            self._end(task, call, never_run)

    def _begin(self, task: Task[int], call: AppCall) -> bool:
        """Mark an app's future as running, and return False if its caller has cancelled it."""
        if not (is_wanted := call.future.set_running_or_notify_cancel()):
            with self._session.batch():
                del self._calls[task]
                self._session.cancelled(task)
        return is_wanted

    def _launch(self, task: Task[int], label: str | None) -> None:
        if not self._begin(task, call := self._calls[task]):
            return
        # Where no child has the cores that it asks for, any may refuse it in its own words.
        label = label or call.child or self._session.least_busy_machine(task) or min(self._children)
        self._session.placed(task, label)
        resources = {k: value for k, value in (call.resources or {}).items() if k not in _HINTS}
        try:
            inner = self._children[label].submit(
                call.function, resources, *call.args, **call.kwargs
            )
        except Exception as error:
            inner = Future()
            inner.set_exception(error)
        call.in_child = inner
        inner.add_done_callback(lambda inner: self._end(task, call, inner))

    def _end(self, task: Task[int], call: AppCall, inner: Future[Any]) -> None:
        error: BaseException | None
        try:
            result, error = inner.result(), None
        except CancelledError:
            result, error = None, CancelledError("an operator has cancelled it in raise-scheduler")
        except BaseException as raised:
            result, error = None, raised
        # This comes before Parsl hears of it, so that a retry is known when it comes.
        with self._session.batch():
            del self._calls[task]
            # An app's own failure comes back as a result.
            if error is None and not isinstance(result, RemoteExceptionWrapper):
                self._session.finished(task)
            else:
                self._give_up(call.identity)
                call.ran_on = task.machine_id
                self._failed[call.identity] = task, call, time.monotonic() + _SECONDS_FOR_A_RETRY
                # Only a retry shows that the failure should count against the child.
                self._session.reset(task)
        if error is None:
            call.future.set_result(result)
        else:
            call.future.set_exception(error)

    def _give_up(self, identity: _Identity) -> None:
        if failure := self._failed.pop(identity, None):
            self._session.cancelled(failure[0])
