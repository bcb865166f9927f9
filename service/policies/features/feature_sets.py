"""How tasks and candidates become numbers, in the default way and in the paper's."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from struct import Struct

import numpy as np

from service.core.machines import Machine
from service.core.placement import Option
from service.core.task import Task
from service.policies.architecture import FeatureSetName
from service.policies.arrays import Doubles, Floats, squash
from service.policies.compiled import compiled
from service.policies.features.layouts import LAYOUTS
from service.policies.features.situation import Situation

_NODE_WIDTH, _FACTS = LAYOUTS["default"].node_width, 9
# A task's six facts, and then its workflow's three.
_pack_task, _pack_workflow = Struct("6d24s").pack, Struct("3d").pack


class FeatureSet(ABC):
    name: FeatureSetName

    @property
    def stored_name(self) -> str:
        return LAYOUTS[self.name].stored_name

    @abstractmethod
    def nodes(
        self,
        situation: Situation,
        tasks: Iterable[Task],
        unit: float,
        candidates: Iterable[Option] = (),
    ) -> Floats:
        """Return a row for each task as it stands, then for the task to place on each candidate."""

    @abstractmethod
    def candidates(self, situation: Situation) -> Floats:
        """Return a row for each candidate, which goes straight to the networks' last layers."""


class DefaultFeatures(FeatureSet):
    name = "default"

    def candidates(self, situation: Situation) -> Floats:
        return situation.candidate_features()

    def nodes(
        self,
        situation: Situation,
        tasks: Iterable[Task],
        unit: float,
        candidates: Iterable[Option] = (),
    ) -> Floats:
        # Python only gathers the facts, since arithmetic here would cost more than the actors.
        own, now, fastest = situation.task, situation.now, situation.fastest
        pool, workflow, timelines = situation.pool, situation.workflow, situation.timelines
        machines = pool.fleet.by_id
        about_own = _pack_workflow(True, situation.projected_finish, workflow.paths.unplaced_work)
        facts, about_workflows = [], situation.about_workflows
        about_workflows[workflow.id] = about_own
        for task in tasks:
            if task.workflow_id not in about_workflows:
                other = pool.running[task.workflow_id]
                about_workflows[other.id] = _pack_workflow(
                    False, pool.projected_finish(other, now), other.paths.unplaced_work
                )
            if task.machine_id:
                timeline = timelines[task.machine_id]
                speed, time = (
                    machines[task.machine_id].speed,
                    timeline.finishes[timeline.places[task]],
                )
            else:
                speed, time = 0.0, task.parents_finish_at
            facts.append(
                _pack_task(
                    task is own,
                    speed,
                    time,
                    task.unfinished_parents,
                    task.workload,
                    task.path_after,
                    about_workflows[task.workflow_id],
                )
            )
        rest = own.unfinished_parents, own.workload, own.path_after, about_own
        for machine, _, finish in candidates:
            facts.append(_pack_task(True, machine.speed, finish, *rest))
        capacity = pool.fleet.capacity
        return _default_nodes(
            np.frombuffer(b"".join(facts)), float(now), float(fastest), float(capacity), unit
        )


@compiled
def _default_nodes(
    facts: Doubles, now: float, fastest: float, capacity: float, unit: float
) -> Floats:
    """Return the nodes' features. A task without a machine has speed 0, and its release as time."""
    ratios = np.empty((len(facts) // _FACTS, _NODE_WIDTH))
    for row in range(len(ratios)):
        (
            is_own,
            speed,
            finish,
            unfinished_parents,
            workload,
            path_after,
            in_own_workflow,
            projected_finish,
            unplaced_work,
        ) = facts[_FACTS * row : _FACTS * (row + 1)]
        has_machine = speed > 0
        if not has_machine:
            start = finish if unfinished_parents and finish > now else now
            speed, finish = fastest, start + workload / fastest
        seconds_after = path_after / fastest
        values = (
            is_own,
            in_own_workflow,
            1.0 if has_machine else 0.0,
            unfinished_parents,
            workload / speed / unit,
            (finish - now) / unit,
            seconds_after / unit,
            (projected_finish - finish - seconds_after) / unit,
            fastest / speed - 1,
            unplaced_work / capacity / unit,
        )
        for column, value in enumerate(values):
            ratios[row, column] = value
    return squash(ratios)


class PaperFeatures(FeatureSet):
    """The seven of the paper's appendix E, with times counted from now and without units."""

    name = "paper"

    def candidates(self, situation: Situation) -> Floats:
        return np.zeros((len(situation.candidates), 0), np.float32)

    def nodes(
        self,
        situation: Situation,
        tasks: Iterable[Task],
        unit: float,
        candidates: Iterable[Option] = (),
    ) -> Floats:
        fleet, forecast, now = situation.pool.fleet, situation.pool.forecast, situation.now
        rows = [
            self._row(situation, task, fleet.machine_of(task), forecast.finish(task, now), unit)
            for task in tasks
        ]
        rows += [
            self._row(situation, situation.task, c.machine, c.finish, unit) for c in candidates
        ]
        return squash(np.array(rows, float))

    def _row(
        self, situation: Situation, task: Task, machine: Machine | None, finish: float, unit: float
    ) -> tuple[float, ...]:
        now, fastest, pool = situation.now, situation.fastest, situation.pool
        if machine:
            speed, busy_seconds = machine.speed, machine.busy_seconds
        else:
            speed, busy_seconds = situation.mean_speed_and_busy_seconds()
            finish = task.earliest_start(now) + task.workload / speed
        elapsed = now - (pool.first_arrival or 0.0)
        return (
            1.0 if task is situation.task else 2.0 if machine else 0.0,
            task.workload / fastest / unit,
            situation.workflow_of(task).paths.unfinished_work / fastest / unit,
            task.workload / speed / unit,
            (finish - now) / unit,
            speed / fastest,
            min(1.0, busy_seconds / elapsed) if elapsed > 0 else 0.0,
        )


FEATURE_SETS: dict[FeatureSetName, FeatureSet] = {
    "default": DefaultFeatures(),
    "paper": PaperFeatures(),
}
