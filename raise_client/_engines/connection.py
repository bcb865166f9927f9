"""Syncs an engine with the service, and lets the engine place its own tasks during an outage."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from math import inf
from typing import Any, Generic, Protocol

from raise_client import (
    Client,
    ConfigurationError,
    ConflictError,
    DeadlineError,
    RaiseError,
    bodies,
)
from raise_client._engines.engine_state import EngineState, Key, Request, Task, as_hint, as_id
from raise_client._engines.ready_queue import ReadyQueue

logger = logging.getLogger("raise_client")

# The engine is polled this often even if nothing happens.
_TICK_SECONDS = 0.25
_LOWEST_SPEED = 1e-9
_SHORTEST_WAIT = 0.002
_FIRST_RETRY, _LAST_RETRY = 0.5, 8.0
_SECONDS_BETWEEN_CHECKS = 10.0
# A round's deadline grows with what it sends.
_SECONDS_PER_REQUEST, _SECONDS_PER_ITEM = 0.01, 0.0003


@dataclass(frozen=True)
class Settings:
    url: str | Sequence[str]
    pool: str
    api_key: str | None = field(repr=False)
    timeout: float
    shadow: bool
    defer: bool
    lookahead: float

    def __post_init__(self) -> None:
        self.client().close()  # Refuses a wrong setting where the user wrote it.
        if as_hint(self.lookahead) is None:
            raise ConfigurationError("invalid_setting", "lookahead must be 0 or more seconds")

    def client(self) -> Client:
        # One retry covers a connection that was closed while idle, and a replica that has gone.
        return Client(
            self.url, pool=self.pool, api_key=self.api_key, timeout=self.timeout, retries=1
        )


def checked_speeds(speeds: Mapping[Any, float] | None) -> dict[str, float]:
    for name, speed in (speeds or {}).items():
        if (as_hint(speed) or 0.0) < _LOWEST_SPEED:
            raise ConfigurationError("invalid_setting", f"the speed of {name!r} must be above 0")
    return {as_id(name): float(speed) for name, speed in (speeds or {}).items()}


class Engine(Protocol[Key]):
    """What a connection needs from an engine's adapter."""

    name: str

    def poll(self) -> int:
        """Record the changes that no hook reports, and return the number of free slots."""

    def run(self, task: Task[Key], assignment: bodies.Assignment) -> bool:
        """Start a ready task. Return False if its machine can no longer take it."""

    def place_locally(self, task: Task[Key]) -> None:
        """Take a task out of the ready queue, and place it without the service."""

    def control_changed(self) -> None:
        """React to a change of `has_control`. If it is now false, empty the ready queue."""


class Connection(Generic[Key]):
    """Reports and offers in rounds on the engine's event loop. Requests run on another thread."""

    def __init__(self, settings: Settings, engine: Engine[Key]) -> None:
        self.state = EngineState[Key]()
        self.ready = ReadyQueue[Key]()
        # Whether ready tasks should wait for the service's answer.
        self.has_control = not settings.shadow
        self._settings = settings
        self._engine = engine
        self._client = settings.client()
        self._thread = ThreadPoolExecutor(1, "raise-client")
        self._woken = asyncio.Event()
        self._is_down = self._is_closing = False
        self._failure: Exception | None = None
        self._offer_again_by = inf
        self._next_try = self._next_check = 0.0
        self._retry_seconds = _FIRST_RETRY
        self._running = asyncio.create_task(self._run())

    def wake(self) -> None:
        """Start a round soon, because something has changed."""
        self._offer_again_by = 0.0
        self._woken.set()

    def stop(self) -> None:
        """Leave all placing to the engine, for good. The outbox is still sent."""
        self._is_closing = True
        self._set_control(False)
        self._woken.set()

    def fail(self, error: Exception) -> None:
        """Stop at the next round. Unlike `stop`, this is safe inside the engine's own hooks."""
        self._failure = self._failure or error
        self._woken.set()

    @property
    def has_ended(self) -> bool:
        return self._running.done()

    async def close(self) -> None:
        self.stop()
        await self._running

    async def _run(self) -> None:
        try:
            while not self._is_closing:
                self._woken.clear()
                await self._round()
                await self._sleep()
            if self.state.is_synced:
                await self._round()
        except Exception:
            logger.exception("raise_client has failed; %s places its tasks", self._engine.name)
        finally:
            self.stop()
            self._thread.submit(self._client.close)
            self._thread.shutdown(wait=False)

    async def _sleep(self) -> None:
        seconds = min(max(self._offer_again_by - time.time(), _SHORTEST_WAIT), _TICK_SECONDS)
        timer = asyncio.get_running_loop().call_later(seconds, self._woken.set)
        await asyncio.sleep(0)  # A round may have had nothing to wait for.
        await self._woken.wait()
        timer.cancel()

    async def _round(self) -> None:
        if self._failure:
            raise self._failure
        free_slots = self._engine.poll()
        is_due, is_synced = time.time() >= self._offer_again_by, self.state.is_synced
        if is_due:
            self._offer_again_by = inf
        # An idle engine gets no refusal to show that the service has lost its machines.
        needs_check = self.state.has_outbox or time.monotonic() >= self._next_check
        if is_synced and needs_check and self.state.is_idle and self.state.machines:
            is_synced = False
        try:
            if is_synced:
                await self._report_and_offer(free_slots, is_due)
            elif self.state.machines and time.monotonic() >= self._next_try:
                await self._send([self.state.take_sync_request()])
                self._end_outage()
        except ConfigurationError:
            raise
        except RaiseError as error:
            if isinstance(error, ConflictError):
                self.state.rename_workflows()
            self._start_outage(error)

    async def _report_and_offer(self, free_slots: int, is_due: bool) -> None:
        state = self.state
        can_place = is_due and len(state.machines) > len(state.draining)
        front = self.ready.front(free_slots) if can_place else {}
        for task in front:
            state.announce(task.workflow)
        requests = state.take_outbox()
        if front:
            offers = [{**offer, "workflow_id": t.workflow.id} for t, offer in front.items()]
            how = {"defer": self._settings.defer, "lookahead": self._settings.lookahead}
            requests.append(("/assign/batch", {"tasks": offers, **how, "time": state.now()}))
        has_more, machines = len(self.ready) > len(front), {*state.machines}
        answer = await self._send(requests) if requests else None
        if answer and front:
            for foreign in {each["machine_id"] for each in answer["assignments"]} - machines:
                raise RaiseError(
                    "unknown_machine",
                    f"its pool has a machine {foreign!r} that is not ours; "
                    "give each cluster a pool of its own",
                )
            self._apply(answer, {(task.workflow.id, task.id): task for task in front})
            self._schedule_next_offer(answer, free_slots, has_more)
        if answer:
            self._retry_seconds = max(0.99 * self._retry_seconds, _FIRST_RETRY)

    def _apply(self, batch: bodies.Batch, offered: dict[tuple[str, str], Task[Key]]) -> None:
        for assignment in batch["assignments"]:
            task = offered[assignment["workflow_id"], assignment["task_id"]]
            if task in self.ready and self._engine.run(task, assignment):
                self.ready.discard(task)
            elif task.status == "pending":
                # The task or the machine has changed since we asked.
                self.state.reset(task)
                self.wake()
        for refusal in batch["unplaceable"]:
            if refusal["code"] != "no_machine_fits":
                raise RaiseError(refusal["code"], refusal["detail"])
            task = offered[refusal["workflow_id"], refusal["task_id"]]
            if task in self.ready:
                self._engine.place_locally(task)

    def _schedule_next_offer(self, batch: bodies.Batch, free_slots: int, has_more: bool) -> None:
        for deferred in batch["deferred"]:
            self._offer_again_by = min(self._offer_again_by, deferred["offer_again_by"])
        leaves_slots_idle = has_more and free_slots > len(batch["assignments"])
        if not leaves_slots_idle:
            self.ready.narrow()
        if (has_more and not batch["deferred"]) or (leaves_slots_idle and self.ready.widen()):
            self.wake()

    async def _send(self, requests: list[Request]) -> Any:
        """Send the requests in order within one deadline, and return the last answer."""
        seconds = self._settings.timeout + sum(
            _SECONDS_PER_REQUEST + _SECONDS_PER_ITEM * _items_in(body) for _, body in requests
        )

        def send() -> Any:
            deadline, answer = time.monotonic() + seconds, None
            for path, body in requests:
                answer = self._client.request(path, body, timeout=deadline - time.monotonic())
            return answer

        sending = self._thread.submit(send)
        waiting = asyncio.wrap_future(sending)
        # The thread keeps the deadline, so a busy loop is never taken for a slow service. This
        # later one is for what a socket's timeout misses, such as a hung name lookup.
        await asyncio.wait([waiting], timeout=2 * seconds)
        if waiting.done():
            return waiting.result()
        waiting.cancel()
        if sending.done() and not sending.cancelled():
            return sending.result()
        raise DeadlineError("deadline", f"no answer in {2 * seconds:.2g} s")

    def _start_outage(self, error: RaiseError) -> None:
        if not self._is_down:
            logger.warning(
                "cannot use the scheduling service, so %s places its tasks until it is back: %s",
                self._engine.name,
                error,
            )
        self._is_down = True
        self._next_try = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY)
        self.state.require_sync()
        self._set_control(False)

    def _end_outage(self) -> None:
        if self._is_down:
            logger.info("the scheduling service is back, and has %s's state", self._engine.name)
        self._is_down, self._next_check = False, time.monotonic() + _SECONDS_BETWEEN_CHECKS
        self._set_control(not (self._settings.shadow or self._is_closing))
        self.wake()

    def _set_control(self, has_control: bool) -> None:
        if has_control != self.has_control:
            self.has_control = has_control
            self._engine.control_changed()


def _items_in(body: dict[str, Any]) -> int:
    in_workflows = sum(len(workflow["tasks"]) for workflow in body.get("workflows", ()))
    return in_workflows + sum(len(value) for value in body.values() if isinstance(value, list))
