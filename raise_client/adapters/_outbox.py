"""The changes that the service lacks, and the bodies of the calls that tell it."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic

from raise_client import bodies
from raise_client.adapters._work import Key, Task, Workflow


@dataclass
class Outbox(Generic[Key]):
    """What has changed since the last call. Each dict of None is an ordered set."""

    has_machine_news: bool = False
    workflows: dict[Workflow[Key], None] = field(default_factory=dict)
    tasks: dict[Workflow[Key], list[Task[Key]]] = field(default_factory=dict)
    events: list[bodies.Event] = field(default_factory=list)
    offers: dict[Task[Key], bodies.Offer] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any((self.has_machine_news, self.workflows, self.tasks, self.events, self.offers))

    def body(self) -> dict[str, Any]:
        """Return the work's part of a `/dispatch` call."""
        return {
            "workflows": [
                _submission(each, map(_declaration, each.tasks.values())) for each in self.workflows
            ],
            "tasks": [
                {"workflow_id": workflow.id, "tasks": [*map(_declaration, tasks)]}
                for workflow, tasks in self.tasks.items()
            ],
            "events": self.events,
            "ready": [
                {**offer, "workflow_id": task.workflow.id} for task, offer in self.offers.items()
            ],
        }


def state_of(workflow: Workflow[Key], machine_ids: Container[str]) -> Any:
    """Return a workflow as `/sync` takes it."""
    return _submission(workflow, (_state(task, machine_ids) for task in workflow.tasks.values()))


def count_items(body: Mapping[str, Any]) -> int:
    """Return how many tasks, events and offers a call has."""
    groups = (*body.get("workflows", ()), *body.get("tasks", ()))
    others = len(body.get("events", ())) + len(body.get("ready", ()))
    return sum(len(each["tasks"]) for each in groups) + others


def _submission(workflow: Workflow[Key], tasks: Iterable[object]) -> dict[str, Any]:
    workflow.is_sent = True
    terms = {"owner": workflow.owner, "priority": workflow.priority, "deadline": workflow.deadline}
    timing = {"time": workflow.time, "open": workflow.open}
    return {"id": workflow.id, "tasks": [*tasks], **terms, **timing}


def _declaration(task: Task[Key]) -> dict[str, object]:
    description, known = task.description, task.workflow.tasks
    # The parents are fixed when the task is first sent, since the service refuses any change.
    if "parents" not in description:
        description["parents"] = [*{known[key].id: None for key in task.parents if key in known}]
    return {
        "id": task.id,
        **{name: value for name, value in description.items() if value or value == 0},
    }


def _state(task: Task[Key], machine_ids: Container[str]) -> dict[str, object]:
    state = _declaration(task)
    if task.status == "finished":
        state |= {"status": "finished", "machine_id": task.ran_on}
        return state | {"started_at": task.started_at, "finished_at": task.finished_at}
    if task.machine_id is not None and task.machine_id in machine_ids:
        state |= {"status": task.status, "machine_id": task.machine_id}
        return state | {"started_at": task.started_at, "gpus": task.gpus or None}
    return state | {"status": "cancelled" if task.status == "cancelled" else "pending"}
