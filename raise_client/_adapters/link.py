"""Keeps the service in step with an engine, and the engine going when the service is not there."""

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
from raise_client._adapters.mirror import Key, Mirror, Request, Task, as_hint, as_id
from raise_client._adapters.ready_line import ReadyLine

logger = logging.getLogger("raise_client")

# The engine is looked at this often even if nothing happens.
_TICK_SECONDS = 0.25
_LOWEST_SPEED = 1e-9
_SHORTEST_WAIT = 0.002
_FIRST_RETRY, _LAST_RETRY = 0.5, 8.0
_SECONDS_BETWEEN_CHECKS = 10.0
# A round's deadline grows with what it sends.
_SECONDS_A_LETTER, _SECONDS_AN_ITEM = 0.01, 0.0003


@dataclass(frozen=True)
class LinkSettings:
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
    name: str

    def look_around(self) -> int:
        """Tell the mirror of what no hook reports. Say how many slots are free."""

    def run(self, task: Task[Key], assignment: bodies.Assignment) -> bool:
        """Start a task of the line, unless that machine can no longer take it."""

    def place_itself(self, task: Task[Key]) -> None:
        """Take a task out of the line, and find it a machine."""

    def change_hands(self) -> None:
        """`is_in_charge` has changed. If it is now false, nothing may stay in the line."""


class Link(Generic[Key]):
    """It lives on the engine's event loop, and only its requests run on another thread."""

    def __init__(self, settings: LinkSettings, engine: Engine[Key]) -> None:
        self.mirror = Mirror[Key]()
        self.line = ReadyLine[Key]()
        # Whether ready tasks should wait for the service's answer.
        self.is_in_charge = not settings.shadow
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
        """Something has changed."""
        self._offer_again_by = 0.0
        self._woken.set()

    def stop(self) -> None:
        """Leave all placing to the engine, for good. The last news is still sent."""
        self._is_closing = True
        self._set_in_charge(False)
        self._woken.set()

    def fail(self, error: Exception) -> None:
        """Stop soon, for a caller that is in the middle of the engine's own work."""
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
                await self._try_a_round()
                await self._rest()
            if self.mirror.is_in_step:
                await self._try_a_round()
        except Exception:
            logger.exception("raise_client has failed; %s places its tasks", self._engine.name)
        finally:
            self.stop()
            self._thread.submit(self._client.close)
            self._thread.shutdown(wait=False)

    async def _rest(self) -> None:
        seconds = min(max(self._offer_again_by - time.time(), _SHORTEST_WAIT), _TICK_SECONDS)
        timer = asyncio.get_running_loop().call_later(seconds, self._woken.set)
        await asyncio.sleep(0)  # A round may have had nothing to wait for.
        await self._woken.wait()
        timer.cancel()

    async def _try_a_round(self) -> None:
        if self._failure:
            raise self._failure
        free_slots = self._engine.look_around()
        is_due, is_in_step = time.time() >= self._offer_again_by, self.mirror.is_in_step
        if is_due:
            self._offer_again_by = inf
        # An idle engine gets no refusal to show that the service has lost its machines.
        needs_check = self.mirror.has_news or time.monotonic() >= self._next_check
        if is_in_step and needs_check and self.mirror.is_idle and self.mirror.machines:
            is_in_step = False
        try:
            if is_in_step:
                await self._tell_and_ask(free_slots, is_due)
            elif self.mirror.machines and time.monotonic() >= self._next_try:
                await self._send([self.mirror.take_state()])
                self._come_back()
        except ConfigurationError:
            raise
        except RaiseError as error:
            if isinstance(error, ConflictError):
                self.mirror.rename_workflows()
            self._go_down(error)

    async def _tell_and_ask(self, free_slots: int, is_due: bool) -> None:
        mirror = self.mirror
        can_place = is_due and len(mirror.machines) > len(mirror.draining)
        front = self.line.front(free_slots) if can_place else {}
        for task in front:
            mirror.announce(task.workflow)
        letters = mirror.take_news()
        if front:
            offers = [{**offer, "workflow_id": t.workflow.id} for t, offer in front.items()]
            how = {"defer": self._settings.defer, "lookahead": self._settings.lookahead}
            letters.append(("/assign/batch", {"tasks": offers, **how, "time": mirror.now()}))
        has_more, machines = len(self.line) > len(front), {*mirror.machines}
        answer = await self._send(letters) if letters else None
        if answer and front:
            for stranger in {each["machine_id"] for each in answer["assignments"]} - machines:
                raise RaiseError(
                    "unknown_machine",
                    f"its pool has a machine {stranger!r} that is not ours; "
                    "give each cluster a pool of its own",
                )
            self._carry_out(answer, {(task.workflow.id, task.id): task for task in front})
            self._plan_next_offer(answer, free_slots, has_more)
        if answer:
            self._retry_seconds = max(0.99 * self._retry_seconds, _FIRST_RETRY)

    def _carry_out(self, batch: bodies.Batch, offered: dict[tuple[str, str], Task[Key]]) -> None:
        for assignment in batch["assignments"]:
            task = offered[assignment["workflow_id"], assignment["task_id"]]
            if task in self.line and self._engine.run(task, assignment):
                self.line.discard(task)
            elif task.status == "pending":
                # The task or the machine has changed since we asked.
                self.mirror.reset(task)
                self.wake()
        for refusal in batch["unplaceable"]:
            if refusal["code"] != "no_machine_fits":
                raise RaiseError(refusal["code"], refusal["detail"])
            task = offered[refusal["workflow_id"], refusal["task_id"]]
            if task in self.line:
                self._engine.place_itself(task)

    def _plan_next_offer(self, batch: bodies.Batch, free_slots: int, has_more: bool) -> None:
        for deferred in batch["deferred"]:
            self._offer_again_by = min(self._offer_again_by, deferred["offer_again_by"])
        leaves_slots_idle = has_more and free_slots > len(batch["assignments"])
        if not leaves_slots_idle:
            self.line.narrow()
        if (has_more and not batch["deferred"]) or (leaves_slots_idle and self.line.widen()):
            self.wake()

    async def _send(self, letters: list[Request]) -> Any:
        """In order, within one deadline. Gives the last answer."""
        seconds = self._settings.timeout + sum(
            _SECONDS_A_LETTER + _SECONDS_AN_ITEM * _items_in(body) for _, body in letters
        )

        def send() -> Any:
            deadline, answer = time.monotonic() + seconds, None
            for path, body in letters:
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

    def _go_down(self, error: RaiseError) -> None:
        if not self._is_down:
            logger.warning(
                "cannot use the scheduling service, so %s places its tasks until it is back: %s",
                self._engine.name,
                error,
            )
        self._is_down = True
        self._next_try = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY)
        self.mirror.fall_out_of_step()
        self._set_in_charge(False)

    def _come_back(self) -> None:
        if self._is_down:
            logger.info("the scheduling service is back, and has %s's state", self._engine.name)
        self._is_down, self._next_check = False, time.monotonic() + _SECONDS_BETWEEN_CHECKS
        self._set_in_charge(not (self._settings.shadow or self._is_closing))
        self.wake()

    def _set_in_charge(self, is_in_charge: bool) -> None:
        if is_in_charge != self.is_in_charge:
            self.is_in_charge = is_in_charge
            self._engine.change_hands()


def _items_in(body: dict[str, Any]) -> int:
    in_workflows = sum(len(workflow["tasks"]) for workflow in body.get("workflows", ()))
    return in_workflows + sum(len(value) for value in body.values() if isinstance(value, list))
