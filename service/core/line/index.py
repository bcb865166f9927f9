"""Sorts the waiting tasks into groups. Like the forecast, it is a cache, and is never stored."""

from collections.abc import Callable, Collection, Iterator, Mapping

from service.core.fleet import Fleet
from service.core.line.groups import Bundle, Group, GroupKey, Place, WorkflowRank, rounded_need
from service.core.machines import Machine
from service.core.specs import MachineSpec, Need
from service.core.task import Task
from service.core.workflow import Workflow

# Returns any one machine that could have a task with that need, however long it had to wait.
FindMachine = Callable[[Need], Machine | None]


class _SameNeed:
    """The tasks with exactly one need, and a machine that could have them, if there is any."""

    __slots__ = ("machine", "need", "rounded", "tasks")

    def __init__(self, need: Need, machine: Machine | None) -> None:
        self.need, self.rounded = need, rounded_need(need)
        self.machine: MachineSpec | None = machine.spec if machine else None
        self.tasks: set[Task] = set()


class LineIndex:
    """The groups. A task that no machine could have is in none, and so costs a cycle nothing."""

    def __init__(self, fleet: Fleet) -> None:
        self.groups: dict[GroupKey, Group] = {}
        self._fleet = fleet
        self._fleet_revision = fleet.revision
        self._usable = self._usable_machines()
        self._needs: dict[Need, _SameNeed] = {}
        self._need_of: dict[Task, _SameNeed] = {}
        self._places: dict[Task, Place] = {}
        self._bundles: dict[Workflow, tuple[WorkflowRank, dict[tuple[Group, float], Bundle]]] = {}

    def __contains__(self, task: Task) -> bool:
        return task in self._need_of

    def unplaceable(self) -> Iterator[set[Task]]:
        """Yield the tasks that no machine could have, need by need."""
        return (same.tasks for same in self._needs.values() if same.machine is None)

    def has_groups_of(self, workflow: Workflow) -> bool:
        return workflow in self._bundles

    def update(
        self,
        waiting: Mapping[Task, Workflow],
        tasks: Collection[Task],
        workflows: Collection[Workflow],
        find_machine: FindMachine,
    ) -> None:
        """Take in what has changed of these tasks and workflows, and of the machines."""
        if self._fleet_revision != self._fleet.revision:
            self._fleet_revision = self._fleet.revision
            tasks = [*tasks, *self._match_needs_to_machines(find_machine)]
        moved = [task for task in tasks if task not in waiting or not self._is_in_place(task)]
        # All leave first: a workflow that was packed and has come back sorts as its old self does.
        for task in moved:
            self._remove(task)
        for task in dict.fromkeys(moved):
            if workflow := waiting.get(task):
                self._add(workflow, task, find_machine)
        for workflow in workflows:
            self._sort_again(workflow)

    def _usable_machines(self) -> list[MachineSpec]:
        return [machine.spec for machine in self._fleet.machines if machine.takes_work]

    def _match_needs_to_machines(self, find_machine: FindMachine) -> list[Task]:
        """Return the tasks that have gained their first possible machine, or lost their last."""
        before, self._usable = self._usable, self._usable_machines()
        if before == self._usable:  # An engine may list its machines in every call.
            return []
        usable = {id(spec) for spec in self._usable}
        changed: list[Task] = []
        for same in self._needs.values():
            if id(same.machine) not in usable:
                machine = find_machine(same.need)
                if (machine is None) != (same.machine is None):
                    changed += same.tasks
                same.machine = machine.spec if machine else None
        return changed

    def _is_in_place(self, task: Task) -> bool:
        place, same = self._places.get(task), self._need_of.get(task)
        if not (place and same and same.machine and task.offer):
            return False
        was = place.workload, place.urgency, (place.offered_at, place.bundle.priority), same.need
        return was == (task.workload, task.urgency, task.offer, task.spec.need)

    def _add(self, workflow: Workflow, task: Task, find_machine: FindMachine) -> None:
        assert task.offer
        need = task.spec.need
        if (same := self._needs.get(need)) is None:
            same = self._needs[need] = _SameNeed(need, find_machine(need))
        same.tasks.add(task)
        self._need_of[task] = same
        if same.machine is None:
            return
        key = GroupKey(workflow.owner, workflow.engine or "", same.rounded)
        if (group := self.groups.get(key)) is None:
            group = self.groups[key] = Group(key)
        if workflow not in self._bundles:
            self._bundles[workflow] = WorkflowRank.of(workflow), {}
        rank, bundles = self._bundles[workflow]
        if (bundle := bundles.get((group, task.offer.priority))) is None:
            bundle = bundles[group, task.offer.priority] = Bundle(workflow, task.offer.priority)
            group.add_bundle(bundle, rank)
        self._places[task] = Place(group, bundle, task.workload, task.urgency, task.offer.time)
        group.add_task(self._places[task])

    def _remove(self, task: Task) -> None:
        if same := self._need_of.pop(task, None):
            same.tasks.remove(task)
            if not same.tasks:
                del self._needs[same.need]
        if (place := self._places.pop(task, None)) is None:
            return
        group, bundle = place.group, place.bundle
        group.remove_task(place)
        if not bundle.urgencies:
            rank, bundles = self._bundles[bundle.workflow]
            group.remove_bundle(bundles.pop((group, bundle.priority)), rank)
            if not bundles:
                del self._bundles[bundle.workflow]
        if not group:
            del self.groups[group.key]

    def _sort_again(self, workflow: Workflow) -> None:
        if workflow not in self._bundles:
            return
        (before, bundles), rank = self._bundles[workflow], WorkflowRank.of(workflow)
        if rank != before:
            for (group, _), bundle in bundles.items():
                group.remove_bundle(bundle, before)
                group.add_bundle(bundle, rank)
            self._bundles[workflow] = rank, bundles
