"""A workflow engine on the adapter kit. Its tasks only take time, and it obeys every order."""

import time
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from raise_client.adapters import Session, Settings, Start
from simulator_client.bench.operations.soak.ledger import Ending, Key, Ledger
from simulator_client.bench.operations.soak.workload import NODES, SHARES, TaskPlan, draw_tasks

_FAILURE_RATE = 0.01


class _Attempt(NamedTuple):
    node_id: str
    start: float
    end: float


@dataclass
class _Workflow:
    id: str
    owner: str
    arrival: float
    tasks: dict[str, TaskPlan]
    finished: dict[str, _Attempt] = field(default_factory=dict)

    @property
    def is_finished(self) -> bool:
        return len(self.finished) == len(self.tasks)

    def is_ready(self, task: TaskPlan) -> bool:
        return task.id not in self.finished and all(p in self.finished for p in task.parents)


class Engine:
    """Keeps `backlog` workflows under way, so that a slow service slows the arrivals too.

    Its state and its running tasks outlast its session, as Airflow's do. It shares its nodes, so
    it starts nothing while the service is away. The caller has a lock for all methods.
    """

    def __init__(self, settings: Settings, backlog: int, ledger: Ledger, random: Random) -> None:
        self.name = settings.engine
        self._settings, self._backlog = settings, backlog
        self._ledger, self._random = ledger, random
        self._session: Session[Key] | None = None
        # A finished workflow stays until the service is seen to have it as finished.
        self._workflows: dict[str, _Workflow] = {}
        self._submitted = 0
        self._running: dict[Key, _Attempt] = {}
        self._to_offer: dict[Key, None] = {}
        self.answers_with_starts = 0

    @property
    def is_idle(self) -> bool:
        return not self._workflows

    def finished_workflows(self) -> list[str]:
        return [each.id for each in self._workflows.values() if each.is_finished]

    def forget(self, workflow_id: str) -> None:
        del self._workflows[workflow_id]

    def connect(self) -> None:
        """Open a new session, which begins with a sync of all that the engine has."""
        session = Session[Key](self._settings)
        self._to_offer.clear()
        for workflow in self._workflows.values():
            self._add(session, workflow)
        session.start()
        self._session = session

    def disconnect(self) -> Session[Key] | None:
        """Stop reporting and taking orders, and return the session for the caller to close."""
        session, self._session = self._session, None
        return session

    def take_orders(self, lost_nodes: Container[str]) -> None:
        """Start what is ordered. The service hears of it with the next step."""
        starts = self._ledger.starts
        for order in self._session.take_orders() if self._session else ():
            key = order.task.key
            if not isinstance(order, Start) or order.refusal:
                self._ledger.violate("tasks refused or cancelled", f"{key}: {order}")
            elif order.machine_id is None or order.machine_id in lost_nodes:
                self._to_offer[key] = None
            else:
                self._ledger.start(key, order.machine_id, order.gpus)
                plan, now = self._workflows[key[0]].tasks[key[1]], time.time()
                end = now + plan.seconds / NODES[order.machine_id].speed
                self._running[key] = _Attempt(order.machine_id, now, end)
        self.answers_with_starts += self._ledger.starts > starts

    def step(self, takes_new_work: bool) -> None:
        """End the attempts that are due, report those that run, and offer what is ready."""
        now = time.time()
        due = [key for key, attempt in self._running.items() if attempt.end <= now]
        if (session := self._session) is None:
            self._end(due)
            return
        with session.batch():
            self._end(due)
            for key in self._running:
                session.started(session.tasks[key])
            unfinished = sum(not each.is_finished for each in self._workflows.values())
            if takes_new_work and unfinished < self._backlog:
                self._submit(session)
            if session.has_control:
                for key in self._to_offer:
                    session.offer(session.tasks[key])
                self._to_offer.clear()

    def lose_node(self, node_id: str) -> None:
        for key in [key for key, each in self._running.items() if each.node_id == node_id]:
            del self._running[key]
            self._ledger.end(key, node_id, "lost with their node")
        if self._session:
            self._to_offer |= {task.key: None for task in self._session.lose_machine(node_id)}

    def _submit(self, session: Session[Key]) -> None:
        self._submitted += 1
        tasks, owner = draw_tasks(self._random), self._random.choice([*SHARES])
        by_id = {task.id: task for task in tasks}
        workflow = _Workflow(f"{self.name}-{self._submitted}", owner, time.time(), by_id)
        self._workflows[workflow.id] = workflow
        self._ledger.add_workflow(workflow.id, tasks)
        self._add(session, workflow)

    def _add(self, session: Session[Key], workflow: _Workflow) -> None:
        """Tell a session of a workflow, and of its tasks as they stand."""
        added = session.add_workflow(workflow.id, owner=workflow.owner, time=workflow.arrival)
        for plan in workflow.tasks.values():
            session.add_task(
                added,
                (workflow.id, plan.id),
                id=plan.id,
                parents=[(workflow.id, parent) for parent in plan.parents],
                type=plan.type,
                size=plan.size,
                slots=plan.need.slots,
                resources=plan.need.resources,
            )
        session.announce(added)
        for key, task in added.tasks.items():
            if ran := workflow.finished.get(task.id):
                _report_finish(session, key, ran)
            elif key in self._running:
                session.placed(task, self._running[key].node_id)
                session.started(task)
            elif workflow.is_ready(workflow.tasks[task.id]):
                self._to_offer[key] = None

    def _end(self, keys: Iterable[Key]) -> None:
        for key in keys:
            attempt, workflow = self._running.pop(key), self._workflows[key[0]]
            ending: Ending = "failed" if self._random.random() < _FAILURE_RATE else "finished"
            self._ledger.end(key, attempt.node_id, ending)
            if ending == "failed":
                self._to_offer[key] = None
                if self._session:
                    self._session.failed(self._session.tasks[key])
                continue
            workflow.finished[key[1]] = attempt
            children = (task for task in workflow.tasks.values() if key[1] in task.parents)
            self._to_offer |= {(key[0], t.id): None for t in children if workflow.is_ready(t)}
            if self._session:
                _report_finish(self._session, key, attempt)


def _report_finish(session: Session[Key], key: Key, attempt: _Attempt) -> None:
    node_id, start, end = attempt
    session.finished(session.tasks[key], node_id, started_at=start, run_time=end - start)
