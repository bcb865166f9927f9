"""Turns the service's answers into orders for the engine."""

import logging

from raise_client import ConflictError, bodies
from raise_client.adapters._mirror import Mirror
from raise_client.adapters._work import Cancel, Key, Start, Task

logger = logging.getLogger("raise_client")

# A task that is refused for one of these waits, since the machine may take work again.
_TEMPORARY_REASONS = {"draining", "cordoned"}


class AnsweredMirror(Mirror[Key]):
    """A mirror that takes in answers. The caller holds the lock.

    The engine went on while the call was under way, so each part of an answer may be out of date.
    """

    def _take_in(self, answer: bodies.Dispatched) -> None:
        for assignment in answer["assignments"]:
            self._assign(assignment)
        for refusal in answer["unplaceable"]:
            self._refuse(refusal)
        for ref in answer["cancel"]:
            self._pass_on_cancel(ref)
        for ref in answer["place_again"]:
            self._place_again(ref)

    def _find(self, ref: bodies.TaskRef) -> Task[Key] | None:
        workflow = self._workflows.get(ref["workflow_id"])
        return workflow.by_id.get(ref["task_id"]) if workflow else None

    def _assign(self, assignment: bodies.Assignment) -> None:
        task, machine_id = self._find(assignment), assignment["machine_id"]
        if task and task.status == "pending":
            self._decline(task, assignment)
        # If the task has changed in any other way, a report on its way corrects the service.
        if task is None or task.status != "offered":
            return
        is_known = machine_id in self._machines.known
        if self.settings.owns_machines and not (is_known or machine_id in self._machines.in_pool):
            raise ConflictError(
                "foreign_machine",
                f"its pool has a machine {machine_id!r} that is not ours; "
                "give each cluster a pool of its own",
            )
        news = self._news()
        if task in news.offers or (self.settings.owns_machines and not is_known):
            # It was offered anew meanwhile, or its machine has gone.
            self._decline(task, assignment)
            news.offers[task] = self._offers[task]
            return
        news.has_machine_news |= not is_known  # So that the pool's machines are read again.
        self._set(task, "assigned", machine_id)
        task.assignment_id, task.gpus = assignment["assignment_id"], tuple(assignment["gpus"])
        self._order(Start(task, machine_id, task.gpus, assignment["expected_start"]))

    def _decline(self, task: Task[Key], assignment: bodies.Assignment) -> None:
        self._report(task, {"type": "task_reset", "assignment_id": assignment["assignment_id"]})

    def _refuse(self, refusal: bodies.Unplaceable) -> None:
        task, news = self._find(refusal), self._news()
        if task is None or task.status != "offered" or task in news.offers:
            return
        if refusal["code"] != "no_machine_fits":
            raise ConflictError(refusal["code"], refusal["detail"])
        if news.has_machine_news:
            news.offers[task] = self._offers[task]  # A machine that fits may have come.
        elif self._machines.known and not _TEMPORARY_REASONS & refusal["reasons"].keys():
            self.reset(task)
            self._order(Start(task, refusal=refusal["detail"]))

    def _pass_on_cancel(self, ref: bodies.TaskRef) -> None:
        task = self._find(ref)
        if task and not task.has_ended:
            if task.status == "offered":
                # It is out of the line, and must not be handed back if an outage comes first.
                self._set(task, "pending")
            elif isinstance(self._orders.get(task), Start):
                self.reset(task)  # The engine will never hear of its start.
            self._order(Cancel(task))
        elif not (task and task.machine_id):
            event: bodies.Event = {"type": "task_cancelled", "time": self._now()}
            event |= {"workflow_id": ref["workflow_id"], "task_id": ref["task_id"]}
            self._news().events.append(event)

    def _place_again(self, ref: bodies.TaskRef) -> None:
        task = self._find(ref)
        if task and task.status == "offered":
            self._news().offers[task] = self._offers[task]
        elif task and task.machine_id in self._machines.known:
            raise ConflictError(
                "machine_lost",
                f"the pool has lost the machine {task.machine_id!r}, which is in use",
            )

    def _hand_back(self) -> None:
        """Leave all placing to the engine, beginning with the tasks that wait."""
        self.has_control = False
        for task in list(self._offers):
            self.reset(task)
            self._order(Start(task))
