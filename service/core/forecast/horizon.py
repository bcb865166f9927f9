"""Each workflow's earliest finish, given its tasks that are on machines."""

from math import inf

from service.core.forecast.timeline import Timeline


class Horizons:
    """For each workflow, the latest end of a path that starts with a task on a machine.

    Such a path ends at the task's expected finish, plus its longest path at the fastest speed.
    """

    def __init__(self, fastest: float) -> None:
        self.fastest = fastest
        # By workflow, and then by machine, so that one machine's change costs only its own queue.
        self._ends: dict[str, dict[str, float]] = {}
        self._latest: dict[str, float] = {}
        # For each machine, its timeline and how many of that timeline's tasks are counted.
        self._counted: dict[str, tuple[Timeline, int]] = {}

    def of(self, workflow_id: str) -> float:
        if workflow_id not in self._ends:
            return -inf
        if workflow_id not in self._latest:
            self._latest[workflow_id] = max(self._ends[workflow_id].values())
        return self._latest[workflow_id]

    def update(self, machine_id: str, timeline: Timeline) -> None:
        """Count a machine's new timeline, or the tasks that its old one has gained."""
        counted, count = self._counted.get(machine_id, (timeline, 0))
        if counted is not timeline:
            self.remove(machine_id)
            count = 0
        for task, finish in zip(timeline.tasks[count:], timeline.finishes[count:], strict=True):
            if not task.outcome:
                end = finish + task.path_after / self.fastest
                ends = self._ends.setdefault(task.workflow_id, {})
                if end > ends.get(machine_id, -inf):
                    ends[machine_id] = end
                    if end > self._latest.get(task.workflow_id, inf):
                        self._latest[task.workflow_id] = end
        self._counted[machine_id] = timeline, len(timeline.tasks)

    def remove(self, machine_id: str) -> None:
        if machine_id not in self._counted:
            return
        timeline, _ = self._counted.pop(machine_id)
        for workflow_id in {task.workflow_id for task in timeline.tasks} & self._ends.keys():
            ends = self._ends[workflow_id]
            if ends.pop(machine_id, -inf) == self._latest.get(workflow_id):
                del self._latest[workflow_id]
            if not ends:
                del self._ends[workflow_id]
