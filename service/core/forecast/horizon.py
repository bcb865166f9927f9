"""Each workflow's earliest finish, given its tasks that are on machines."""

from collections.abc import Collection, Mapping
from math import inf

from service.core.forecast.timeline import Timeline
from service.core.task import Task

# With more placed tasks than this, a workflow's horizon is also cached for each machine.
_MANY_TASKS = 200


class Horizons:
    """For each workflow, the latest end of a path that starts with a task on a machine.

    Such a path ends at the task's expected finish, plus its longest path at the fastest speed. A
    horizon is worked out when it is read, and kept until one of its timelines is replaced.
    """

    def __init__(self, timelines: Mapping[str, Timeline]) -> None:
        self._timelines = timelines
        self._fastest = 1.0
        self._latest: dict[str, float] = {}
        self._by_machine: dict[str, dict[str, float]] = {}
        # For each machine, the timeline last seen, its length then, and the workflows in it.
        self._seen: dict[str, tuple[Timeline, int, set[str]]] = {}

    def of(self, workflow_id: str, placed: Collection[Task], fastest: float) -> float:
        if fastest != self._fastest:
            self._fastest, self._latest, self._by_machine = fastest, {}, {}
        if placed and workflow_id not in self._latest:
            if len(placed) <= _MANY_TASKS:
                self._latest[workflow_id] = self._latest_of(placed)
            else:
                on_machines = (self._latest_on(each, workflow_id) for each in self._timelines)
                self._latest[workflow_id] = max(on_machines)
        return self._latest.get(workflow_id, -inf)

    def update(self, machine_id: str) -> None:
        """Take in a machine's new timeline, or the tasks that its old one has gained."""
        timeline = self._timelines[machine_id]
        seen, length, workflow_ids = self._seen.get(machine_id, (None, 0, set()))
        if seen is timeline:
            for task in timeline.tasks[length:]:
                workflow_ids.add(task.workflow_id)
                self._by_machine.get(machine_id, {}).pop(task.workflow_id, None)
                if (latest := self._latest.get(task.workflow_id)) is not None:
                    self._latest[task.workflow_id] = max(latest, self._latest_of([task]))
        else:
            self.remove(machine_id)
            workflow_ids = {task.workflow_id for task in timeline.tasks}
            self._forget(workflow_ids)
        self._seen[machine_id] = timeline, len(timeline.tasks), workflow_ids

    def remove(self, machine_id: str) -> None:
        self._by_machine.pop(machine_id, None)
        if seen := self._seen.pop(machine_id, None):
            self._forget(seen[-1])

    def _forget(self, workflow_ids: set[str]) -> None:
        for workflow_id in workflow_ids:
            self._latest.pop(workflow_id, None)

    def _latest_on(self, machine_id: str, workflow_id: str) -> float:
        if workflow_id not in self._seen[machine_id][-1]:
            return -inf
        cached = self._by_machine.setdefault(machine_id, {})
        if workflow_id not in cached:
            own = [t for t in self._timelines[machine_id].tasks if t.workflow_id == workflow_id]
            cached[workflow_id] = self._latest_of(own)
        return cached[workflow_id]

    def _latest_of(self, tasks: Collection[Task]) -> float:
        latest = -inf
        for task in tasks:
            if task.machine_id and not task.outcome:
                timeline = self._timelines[task.machine_id]
                end = timeline.finishes[timeline.places[task]] + task.path_after / self._fastest
                if end > latest:
                    latest = end
        return latest
