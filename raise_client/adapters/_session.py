"""A session's threads: the calls, the long poll, outages, and the sync after them."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from typing import Self

from raise_client import (
    ConflictError,
    DeadlineError,
    NotFoundError,
    RaiseError,
    RefusedError,
)
from raise_client.adapters._answers import AnsweredMirror, logger
from raise_client.adapters._outbox import Outbox, count_items, state_of
from raise_client.adapters._settings import LONGEST_LOOKAHEAD, Settings
from raise_client.adapters._stalls import StallWarner
from raise_client.adapters._work import Cancel, Key, Start, Task, Workflow

_FIRST_RETRY, _LAST_RETRY = 0.5, 8.0
_SECONDS_BETWEEN_READS = 10.0
# A long poll opens after this much quiet. A busy engine's own calls bring the news.
_QUIET_SECONDS = 0.25
_POLL_SECONDS = 20.0
_SHORTEST_WAIT = 0.002
# A call's deadline grows with what it sends.
_SECONDS_PER_ITEM = 0.0003


class Session(AnsweredMirror[Key]):
    """An engine's session with the service. Report to it, and carry out what `take_orders` gives.

    It talks to the service on threads of its own, between `start` and `close`. While the service
    is away, each offered task comes back as a `Start` without a machine. `on_orders` is called on
    one of those threads when orders wait or `has_control` changes, and should only wake the engine.

    After a failed call it tries again every 0.5 to 8 s, and then sends the engine's whole state. It
    also syncs if the pool has lost its state or one of the engine's machines. If all of the
    engine's tasks wait for a minute, it logs why the first one waits.
    """

    def __init__(self, settings: Settings, on_orders: Callable[[], object] | None = None) -> None:
        super().__init__(settings)
        self._on_orders = on_orders
        self._client = settings.client()
        self._stalls = StallWarner(self._client)
        self._lookahead = min(settings.lookahead, LONGEST_LOOKAHEAD)
        self._cursor: int | None = None
        self._polled_cursor = -1
        self._is_down = self._is_stopped = self._is_closing = self._is_polling = False
        self._has_renamed = self._has_synced = False
        self._retry_seconds, self._least_wait = _FIRST_RETRY, _SHORTEST_WAIT
        # These are times of `time.monotonic`.
        self._next_try = self._next_read = self._last_call = 0.0
        self._ask_again_by = self._overdue_at = inf
        self._last_refusal = -inf
        self._first_try_is_over = threading.Event()
        self._caller = threading.Thread(target=self._run, name="raise-client", daemon=True)

    def start(self, wait: bool = False) -> None:
        """Begin with a sync. Record first what the engine has kept from before a restart.

        With `wait`, return once that has succeeded or failed, so that `machines` has the pool's.
        """
        self._caller.start()
        if wait:
            self._first_try_is_over.wait(4 * self.settings.timeout)

    def take_orders(self, wait: float = 0.0) -> list[Start[Key] | Cancel[Key]]:
        """Return the new orders, waiting up to `wait` seconds for one. Call it every second."""
        with self._lock:
            if wait > 0 and not self._orders:
                self._has_orders.wait(wait)
            if time.monotonic() > self._overdue_at:
                # A socket's timeout misses some hangs, such as a name lookup's.
                self._overdue_at = inf
                self._start_outage(DeadlineError("deadline", "a call is far past its deadline"))
            orders, self._orders = list(self._orders.values()), {}
            return orders

    def stop(self) -> None:
        """Leave all placing to the engine, for good. Reports still go to the service."""
        with self._lock:
            self._is_stopped = True
            self._hand_back()

    def close(self, *, cancel: bool = True) -> None:
        """Stop, and wait until the last reports are sent or their deadline has passed.

        Unfinished workflows are cancelled, since nobody would report their end. An engine that
        takes them up again after a restart passes `cancel=False`.
        """
        with self._lock:
            self.stop()
            for workflow in list(self._workflows.values()) if cancel else ():
                self.cancel_workflow(workflow)
            self._is_closing = True
            self._has_news.notify_all()
        if self._caller.is_alive():
            self._caller.join(8 * self.settings.timeout + _SECONDS_PER_ITEM * self._finished_tasks)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self) -> None:
        try:
            while self._wait_for_a_reason_to_call():
                self._call()
                self._stalls.check(self._stalled_task())
            # Even in an outage, one last try may save the pool from holding room for ever.
            for _ in range(2):
                if self._outbox is None or self._outbox:
                    self._call()
                if self._is_down:
                    self._warn_of_leftovers()
                    break
        except Exception:
            logger.exception("raise_client has failed; %s places its tasks", self.settings.engine)
            with self._lock:
                self._outbox = None
                self.stop()
            self._tell_engine()
        finally:
            self._client.close()

    def _stalled_task(self) -> Task[Key] | None:
        with self._lock:
            return None if self._on_machine else next(iter(self._offers), None)

    def _warn_of_leftovers(self) -> None:
        if self._has_synced:
            logger.warning(
                "the scheduling service did not hear how %s ended; if the pool %r still has its "
                "workflows running, `raise-scheduler cancel --stopped` frees their room",
                self.settings.engine,
                self.settings.pool,
            )

    def _wait_for_a_reason_to_call(self) -> bool:
        with self._lock:
            while not self._is_closing:
                now, due = time.monotonic(), self._next_try
                if self._outbox is not None:
                    if self._outbox or self._polled_cursor > (self._cursor or 0):
                        return True
                    due = min(self._ask_again_by, self._next_read)
                if now >= due:
                    return True
                if self._outbox is not None and self._workflows and not self._is_polling:
                    if now >= self._last_call + _QUIET_SECONDS:
                        self._is_polling = True
                        threading.Thread(target=self._poll, name="raise-poll", daemon=True).start()
                    else:
                        due = min(due, self._last_call + _QUIET_SECONDS)
                self._has_news.wait(due - now)
            return False

    def _call(self) -> None:
        had_control, is_sync = self.has_control, self._outbox is None
        try:
            (self._sync if is_sync else self._dispatch)()
        except RaiseError as error:
            with self._lock:
                self._recover_from(error, is_sync)
        self._first_try_is_over.set()
        if self._orders or had_control != self.has_control:
            self._tell_engine()

    def _tell_engine(self) -> None:
        if self._on_orders:
            self._on_orders()

    def _dispatch(self) -> None:
        waiting = self._outbox
        reads = bool(waiting and waiting.has_machine_news) or time.monotonic() >= self._next_read
        if reads:
            self._read_machines()
        with self._lock:
            outbox = self._outbox
            if outbox is None or (outbox.has_machine_news and not reads):
                return
            if reads and self._machines.lacks_some:
                raise ConflictError("machine_lost", "its pool has lost some of our machines")
            body, finished = outbox.body(), list(self._finished)
            self._outbox, self._polled_cursor, now = Outbox(), -1, self._now()
            if outbox.has_machine_news:
                body["machines"], events = self._machines.take_news(now, is_sync=False)
                body["events"] += events
            body |= {"engine": self.settings.engine, "lookahead": self._lookahead, "time": now}
        if taken := [each for each in outbox.workflows if each.is_named and self._is_taken(each)]:
            with self._lock:
                self._rename(taken)
                self._outbox, self._next_try = None, 0.0
            return
        with self._deadline(count_items(body)) as seconds:
            answer = self._client.dispatch(after=self._cursor, timeout=seconds, **body)
        with self._lock:
            if self._outbox is None:
                return
            self._take_in(answer)
            self._note_received(outbox.workflows, finished)
            self._cursor, self._last_call = answer["cursor"], time.monotonic()
            self._has_renamed = False
            self._retry_seconds = max(0.99 * self._retry_seconds, _FIRST_RETRY)
            self._plan_next_call(answer["ask_again_by"], bool(outbox or answer["assignments"]))

    def _is_taken(self, workflow: Workflow[Key]) -> bool:
        """Say whether the pool has the id. It would take a like workflow for a repeat of that."""
        with self._deadline(len(workflow.tasks)) as seconds, suppress(NotFoundError):
            return bool(self._client.workflow(workflow.id, limit=0, wait=0, timeout=seconds))
        return False

    def _plan_next_call(self, ask_again_by: float | None, had_news: bool) -> None:
        # The wait grows while calls bring nothing, or a skewed clock would keep them coming.
        self._least_wait = _SHORTEST_WAIT if had_news else min(2 * self._least_wait, 1.0)
        seconds = inf if ask_again_by is None else ask_again_by - time.time()
        self._ask_again_by = time.monotonic() + max(seconds, self._least_wait)

    def _poll(self) -> None:
        """Wait for news, and leave it to the next call, whose answer lists the same again."""
        cursor: int | None = None
        with suppress(RaiseError):
            with self._lock:
                engine, after, now = self.settings.engine, self._cursor, self._now()
            answer = self._client.dispatch(
                engine=engine, after=after, lookahead=self._lookahead, wait=_POLL_SECONDS, time=now
            )
            cursor = answer["cursor"]
        with self._lock:
            self._is_polling, self._last_call = False, time.monotonic()
            if cursor is None:
                self._ask_again_by = 0.0  # An ordinary call finds out what is wrong.
            else:
                self._polled_cursor = cursor
            self._has_news.notify_all()

    def _read_machines(self) -> None:
        machines = []
        with self._deadline(len(self._machines.in_pool)) as seconds, suppress(NotFoundError):
            machines = self._client.status(timeout=seconds)["machines"]
        with self._lock:
            self._machines.read(machines)
            self._next_read = time.monotonic() + _SECONDS_BETWEEN_READS

    def _sync(self) -> None:
        self._read_machines()
        engine = self.settings.engine
        with self._lock:
            self._machines.forget_sent()
            now = self._now()
            machines, events = self._machines.take_news(now, is_sync=True)
            known = {*self._machines.in_pool}
            if not (known or self.settings.owns_machines):
                raise RaiseError("no_machines", f"the pool {self.settings.pool!r} has no machines")
            running = [each for each in self._workflows.values() if each.is_announced]
            # A cancelled workflow is left out, which cancels it in the service.
            listed = {w.id: w for w in (*self._finished, *running) if not w.is_cancelled}
            workflows = [state_of(each, known) for each in listed.values()]
            for task in self.tasks.values():
                task.assignment_id = None  # The service may no longer know it.
            finished = list(self._finished)
            self._outbox = Outbox(offers=dict(self._offers))
            self._cursor, self._polled_cursor = None, -1
        with self._deadline(count_items({"workflows": workflows})) as seconds:
            self._client.dispatch(
                engine=engine, clock="wall", machines=machines, events=events, time=now
            )
            self._client.sync(None, workflows, engine=engine, time=now, timeout=seconds)
        with self._lock:
            if self._outbox is None:
                return
            self._note_received(listed.values(), finished)
            if self._is_down:
                logger.info("the scheduling service is back, and has the state of %s", engine)
            self._is_down, self._has_synced, self._ask_again_by = False, True, 0.0
            self.has_control = not (self.settings.shadow or self._is_stopped)

    @contextmanager
    def _deadline(self, items: int) -> Iterator[float]:
        """Yield the seconds that a call with so many items has, and watch that it keeps to them."""
        seconds = self.settings.timeout + _SECONDS_PER_ITEM * items
        self._overdue_at = time.monotonic() + 3 * seconds + 1
        try:
            yield seconds
        finally:
            self._overdue_at = inf

    def _recover_from(self, error: RaiseError, is_sync: bool) -> None:
        """Sync at once after a first refusal, since the states differ. Otherwise fall back."""
        has_renamed = is_sync and isinstance(error, ConflictError) and self._rename_workflows()
        is_first = False
        if isinstance(error, RefusedError) and not is_sync:
            # Two owners of one pool would otherwise take it from each other without a pause.
            is_first = time.monotonic() > self._last_refusal + _SECONDS_BETWEEN_READS
            self._last_refusal = time.monotonic()
        if has_renamed or (is_first and error.code != "foreign_machine"):
            self._outbox, self._next_try = None, 0.0
        else:
            self._start_outage(error)

    def _rename_workflows(self) -> bool:
        """Give new ids to the workflows whose own may be taken. Return whether to sync at once."""
        workflows = [*self._finished, *self._workflows.values()]
        new = [each for each in workflows if each.is_sent and not each.is_accepted]
        self._rename(new or workflows)
        is_due, self._has_renamed = not self._has_renamed, True
        return is_due

    def _start_outage(self, error: RaiseError) -> None:
        if not self._is_down:
            logger.warning(
                "cannot use the scheduling service, so %s places its tasks until it is back: %s",
                self.settings.engine,
                error,
            )
        self._is_down, self._outbox = True, None
        self._has_renamed = False
        self._next_try = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY)
        self._hand_back()
