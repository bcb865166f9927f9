"""Predicts which of a pool's routine requests are quick enough to run on the event loop.

A small request can do much work, such as listing 100,000 cancels or filling 300 new machines. That
work is left over from another kind of request, or the caller's last request was slow too, or much
room is free while many tasks wait.
"""

import time
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from service.core.pool import Pool
from service.core.resources import SLOTS
from service.core.task import TaskKey

_Result = TypeVar("_Result")

# In CPU time, so that a busy host or another pool's thread does not make a request count as slow.
QUICK_SECONDS = 0.02
_MOST_PLACED = 32
# Engines may have a new name for each run.
_MOST_CALLERS = 10_000


def has_short_cycle(pool: Pool, ending: Iterable[TaskKey] = (), lookahead: float = 0.0) -> bool:
    """Say whether a cycle over the line could place only a few tasks, once these have ended."""
    if len(pool.line) <= _MOST_PLACED:
        return True
    workflows = ((pool.running.get(workflow_id), task_id) for workflow_id, task_id in ending)
    tasks = (workflow.by_id.get(task_id) for workflow, task_id in workflows if workflow)
    freed = sum(task.spec.slots for task in tasks if task and task.machine_id)
    held = sum(owner.held.get(SLOTS, 0) for owner in pool.owners.by_name.values())
    return not lookahead and pool.fleet.slot_count - held + freed <= _MOST_PLACED


class QuickCallers:
    """The callers whose latest request was quick, in a pool that has had only such ones since."""

    def __init__(self) -> None:
        self._by_pool: dict[str, set[Hashable]] = {}

    def includes(self, pool: str, caller: Hashable) -> bool:
        return caller in self._by_pool.get(pool, ())

    def time(self, pool: str, caller: Hashable, work: Callable[[], _Result]) -> _Result:
        """Do a caller's work, and note whether it was quick. A refusal proves nothing."""
        started = time.thread_time()
        try:
            result = work()
            callers = self._by_pool.setdefault(pool, set())
            if len(callers) < _MOST_CALLERS:
                callers.add(caller)
            else:
                callers.clear()
            return result
        finally:
            if time.thread_time() - started > QUICK_SECONDS:
                self.forget(pool)

    def forget(self, pool: str) -> None:
        self._by_pool.pop(pool, None)
