"""Each request's path: check it, decide, journal, apply.

Every method runs from start to end on the event loop's thread, so requests never interleave.
"""

import logging
import time
from collections.abc import Sequence

from service.api.metrics import Metrics
from service.api.schemas import EventIn
from service.core import commands
from service.core.commands import Completion, IgnoredReason
from service.core.dag import Dag
from service.core.events import Clock, Event, MachineSpec, TaskAssigned, TaskFinished
from service.core.pool import Pool
from service.core.workflow import Task
from service.learning.background import BackgroundLearning
from service.policies.base import Decision
from service.policies.rules import RULES
from service.settings import Settings
from service.storage.base import BufferedTransition
from service.storage.journaled_pool import JournaledPool
from service.storage.opening import open_store

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_FAILURE_LOGS = 60.0


class Scheduler:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        """Open the store and resume every pool from its journal."""
        self.settings = settings
        self.store = open_store(settings.data_dir, settings.redis_url)
        self._metrics = metrics
        self._pools: dict[str, JournaledPool] = {}
        self._next_failure_log = 0.0
        try:
            uses_model = settings.policy not in RULES
            self.learning = BackgroundLearning(settings, self.store) if uses_model else None
            for name in self.store.pools():
                self._journal(name)
        except BaseException:
            self.store.close()
            raise
        if self.learning:
            self.learning.start()

    def close(self) -> None:
        if self.learning:
            self.learning.stop()
        self.store.close()

    @property
    def pool_names(self) -> list[str]:
        return sorted(self._pools)

    def pool(self, name: str) -> Pool:
        """An unknown pool reads as an empty one."""
        return self._journal(name).current()

    def declare_machines(
        self, name: str, machines: Sequence[MachineSpec], clock: Clock | None
    ) -> Pool:
        journal = self._journal(name)
        if event := commands.declare_machines(journal.current(), machines, clock):
            self._commit(journal, [event])
        return journal.current()

    def submit_workflow(self, name: str, workflow_id: str, dag: Dag, given: float | None) -> Pool:
        journal = self._journal(name)
        pool = journal.current()
        arrival = commands.event_time(pool, given, time.time())
        if event := commands.submit_workflow(pool, workflow_id, dag, arrival):
            self._commit(journal, [event])
        return pool

    def assign(
        self, name: str, workflow_id: str, task_id: str, given: float | None
    ) -> TaskAssigned:
        journal = self._journal(name)
        pool = journal.current()
        task = commands.task_to_assign(pool, workflow_id, task_id)
        # A request may arrive late, but no task can start in the past.
        now = max(pool.now, commands.event_time(pool, given, time.time()))
        if task.assignment:
            return task.assignment
        decision, transition = self._decide(name, pool, task, now)
        event = commands.assign_task(
            pool, task, decision.machine, now, decision.policy, decision.model_version
        )
        self._commit(journal, [event], transition)
        self._metrics.count_assignment(decision, early=task.unfinished_parents > 0)
        return event

    def report(self, name: str, events: Sequence[EventIn]) -> list[TaskFinished | IgnoredReason]:
        journal = self._journal(name)
        pool, wall_time = journal.current(), time.time()
        outcomes = commands.finish_tasks(
            pool,
            (
                Completion(
                    event.workflow_id,
                    event.task_id,
                    event.assignment_id,
                    commands.event_time(pool, event.time, wall_time),
                )
                for event in events
            ),
        )
        if finishes := [outcome for outcome in outcomes if isinstance(outcome, TaskFinished)]:
            self._commit(journal, finishes)
        for outcome in outcomes:
            self._metrics.events.labels(outcome if isinstance(outcome, str) else "applied").inc()
        return outcomes

    def _decide(
        self, name: str, pool: Pool, task: Task, now: float
    ) -> tuple[Decision, BufferedTransition | None]:
        if self.learning is None:
            return RULES[self.settings.policy].decide(pool, task, now), None
        model, ensemble = self.learning.served(name)
        decision = ensemble.decide(pool, task, now)
        if decision.failure and time.monotonic() >= self._next_failure_log:
            self._next_failure_log = time.monotonic() + _SECONDS_BETWEEN_FAILURE_LOGS
            logger.error("pool %r: the model failed; eft answers", name, exc_info=decision.failure)
        if decision.transition is None:
            return decision, None
        number = pool.assignment_count + 1
        droppable = self.learning.droppable_through(model, number)
        return decision, BufferedTransition(number, decision.transition.encode(), droppable)

    def _journal(self, name: str) -> JournaledPool:
        journal = self._pools.get(name)
        if journal is None:
            journal = JournaledPool(name, self.store)
            journal.current()
            self._adopt(journal)
        return journal

    def _adopt(self, journal: JournaledPool) -> None:
        """A pool exists from its first entry, so that a refused request leaves nothing behind."""
        if journal.name not in self._pools and not journal.is_empty:
            self._pools[journal.name] = journal
            if self.learning:
                self.learning.served(journal.name)

    def _commit(
        self,
        journal: JournaledPool,
        events: Sequence[Event],
        transition: BufferedTransition | None = None,
    ) -> None:
        for workflow in journal.commit(events, transition):
            self._metrics.count_finished(journal.name, journal.current(), workflow)
        self._adopt(journal)
