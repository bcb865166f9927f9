"""The tasks that wait for `/dispatch` to place them."""

from collections import Counter
from collections.abc import Iterable

from service.core.fleet import Fleet
from service.core.line.groups import Group
from service.core.line.index import FindMachine, LineIndex
from service.core.task import Offer, Task
from service.core.workflow import Workflow


class WaitingLine:
    """Only `Pool.apply` changes who waits. The groups catch up with that when they are read."""

    def __init__(self, fleet: Fleet) -> None:
        self.tasks: dict[Task, Workflow] = {}
        # How many tasks each engine has waiting.
        self.engines: Counter[str | None] = Counter()
        self._fleet = fleet
        self._index = LineIndex(fleet)
        self._stale_tasks: set[Task] = set()
        self._stale_workflows: set[Workflow] = set()

    def __len__(self) -> int:
        return len(self.tasks)

    def workflows_of(self, engine: str) -> set[Workflow]:
        return {workflow for workflow in self.tasks.values() if workflow.engine == engine}

    def join(self, workflow: Workflow, task: Task, offer: Offer) -> None:
        self.engines[workflow.engine] += task not in self.tasks
        task.offer, self.tasks[task] = offer, workflow
        self._stale_tasks.add(task)

    def leave(self, task: Task) -> None:
        if (workflow := self.tasks.pop(task, None)) is None:
            return
        task.offer = None
        self.engines[workflow.engine] -= 1
        if not self.engines[workflow.engine]:
            del self.engines[workflow.engine]
        if task in self._index:
            self._stale_tasks.add(task)
        else:
            self._stale_tasks.discard(task)

    def note_changed(self, workflow: Workflow, tasks: Iterable[Task] = ()) -> None:
        """Note that what the workflow, or these tasks of it, are sorted by may have changed."""
        if self._index.has_groups_of(workflow):
            self._stale_workflows.add(workflow)
        self._stale_tasks.update(task for task in tasks if task.offer)

    def groups(self, find_machine: FindMachine) -> list[Group]:
        """Return the groups, in no set order. They stay as they are until the next call."""
        self._index.update(self.tasks, self._stale_tasks, self._stale_workflows, find_machine)
        self._stale_tasks, self._stale_workflows = set(), set()
        return list(self._index.groups.values())

    def unplaceable(self, find_machine: FindMachine) -> list[Task]:
        """Return the waiting tasks that no machine could have, in no set order."""
        self.groups(find_machine)
        return [task for tasks in self._index.unplaceable() for task in tasks]

    def validate(self, find_machine: FindMachine) -> None:
        """Check the groups against ones that are worked out afresh."""

        def contents(groups: Iterable[Group]) -> dict[object, list[list[Task]]]:
            return {
                group.key: [
                    [task for _, task in (*group.shortest(), group.longest_waiting())],
                    *map(list, (*group.smallest(), *group.oldest(), *group.soonest_due(0.0))),
                ]
                for group in groups
            }

        assert self.engines == Counter(workflow.engine for workflow in self.tasks.values())
        fresh = LineIndex(self._fleet)
        fresh.update(self.tasks, self.tasks, (), find_machine)
        assert contents(self.groups(find_machine)) == contents(fresh.groups.values())
