"""Routes Parsl's ready apps to child executors. It runs on an event loop of its own."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from parsl.app.errors import RemoteExceptionWrapper
from parsl.executors.base import ParslExecutor

from raise_client import bodies
from raise_client._engines.connection import Connection, Settings
from raise_client._engines.engine_state import Task, Workflow

_HINTS = ("raise_type", "raise_workload")
# Parsl sends a retry straight after the failure.
_SECONDS_FOR_A_RETRY = 2.0

_Identity = tuple[str | int, ...]


@dataclass(eq=False)
class AppCall:
    function: Callable[..., Any]
    resources: dict[str, Any] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    future: Future[Any] = field(default_factory=Future)
    failed_on: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    @property
    def identity(self) -> _Identity:
        """A key that a retry shares. Parsl gives no task id, but passes the very same objects."""
        named = {**self.kwargs}
        # Only this list is made anew for each try.
        inputs = named.pop("inputs") if isinstance(named.get("inputs"), list) else ()
        return self.name, *map(id, (self.resources, *self.args, *named.values(), *inputs))


class ParslEngine:
    """Parsl's adapter. An executor sees no DAG, so each app is a workflow of its own."""

    name = "Parsl"

    def __init__(
        self,
        settings: Settings,
        children: Mapping[str, ParslExecutor],
        machines: Mapping[str, bodies.Machine],
    ) -> None:
        self.connection = Connection[str](settings, self)
        self._state = self.connection.state
        self._loop = asyncio.get_running_loop()
        self._children = children
        self._machines = machines
        self._busy = dict.fromkeys(children, 0)
        self._numbers = count()
        self._waiting: dict[Task[str], AppCall] = {}
        self._failed: dict[_Identity, tuple[Task[str], AppCall]] = {}
        self.poll()

    def take(self, call: AppCall) -> None:
        task, earlier = self._failed.pop(call.identity, (None, None))
        if task and earlier:
            call.failed_on = earlier.failed_on
            self._state.fail(task, call.failed_on[-1])
        else:
            number = next(self._numbers)
            hints = call.resources or {}
            task = self._state.add_task(
                Workflow(self._state.now(), number),
                f"{call.name}-{number}",
                hints.get("raise_type", call.name),
                hints.get("raise_workload"),
            )
        self._waiting[task] = call
        if self.connection.has_control:
            self.connection.ready.add(task, {"task_id": task.id}, 0.0, 0.0)
        else:
            self.place_locally(task)
        self.connection.wake()

    def poll(self) -> int:
        for label, machine in self._machines.items():
            self._state.set_machine(machine, is_draining=self._is_broken(label))
        if all(map(self._is_broken, self._children)):
            self.control_changed()  # So that they fail with the executor's own error.
        return sum(
            max(0, machine["slots"] - self._busy[label])
            for label, machine in self._machines.items()
            if not self._is_broken(label)
        )

    def run(self, task: Task[str], assignment: bodies.Assignment) -> bool:
        label = assignment["machine_id"]
        if label not in self._children or self._is_broken(label):
            return False
        self._state.assigned(task, label)
        self._launch(task, label)
        return True

    def place_locally(self, task: Task[str]) -> None:
        """Run the task on the child that has the least work for its slots."""
        self.connection.ready.discard(task)
        label = min(
            self._children,
            key=lambda label: (
                self._is_broken(label),
                self._waiting[task].failed_on.count(label),
                (self._busy[label] + 1) / self._machines[label]["slots"],
            ),
        )
        self._state.queue(task, label)
        self._launch(task, label)

    def control_changed(self) -> None:
        for task in self.connection.ready:
            self.place_locally(task)

    def _is_broken(self, label: str) -> bool:
        return bool(getattr(self._children[label], "bad_state_is_set", False))

    def _launch(self, task: Task[str], label: str) -> None:
        call = self._waiting.pop(task)
        if not call.future.set_running_or_notify_cancel():
            self._state.cancel(task)
            self.connection.wake()
            return
        self._busy[label] += 1
        resources = {k: value for k, value in (call.resources or {}).items() if k not in _HINTS}
        try:
            inner = self._children[label].submit(
                call.function, resources, *call.args, **call.kwargs
            )
        except Exception as error:
            inner = Future()
            inner.set_exception(error)

        def forward_result(inner: Future[Any]) -> None:
            try:
                result, error = inner.result(), None
            except BaseException as raised:
                result, error = None, raised
            # An app's own failure comes back as a result.
            has_failed = error is not None or isinstance(result, RemoteExceptionWrapper)
            # Before Parsl hears of it, so that the engine knows a retry when it comes.
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._end, task, call, label, has_failed)
            if error is None:
                call.future.set_result(result)
            else:
                call.future.set_exception(error)

        inner.add_done_callback(forward_result)

    def _end(self, task: Task[str], call: AppCall, label: str, has_failed: bool) -> None:
        self._busy[label] -= 1
        if has_failed:
            call.failed_on += (label,)
            self._give_up(call.identity)
            self._failed[call.identity] = task, call
            self._state.reset(task)
            self._loop.call_later(_SECONDS_FOR_A_RETRY, self._give_up, call.identity, call)
        else:
            self._state.finish(task, label)
        self.connection.wake()

    def _give_up(self, identity: _Identity, only: AppCall | None = None) -> None:
        task, call = self._failed.get(identity, (None, None))
        if task and only in (None, call):
            del self._failed[identity]
            self._state.cancel(task)
            self.connection.wake()

    async def close(self) -> None:
        for identity in list(self._failed):
            self._give_up(identity)
        await self.connection.close()
