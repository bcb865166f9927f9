"""How tasks and candidates become numbers, in the default way and in the paper's."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from service.core.machines import Machine
from service.core.task import Task
from service.policies import candidate_features
from service.policies.architecture import FeatureSetName
from service.policies.arrays import Floats, squash
from service.policies.situation import Situation

# Stored models and transitions name the version that they were made with. A change of meaning
# needs a new version beside this one.
FEATURE_VERSION = 1


class FeatureSet(ABC):
    name: FeatureSetName
    node_width: int
    candidate_width: int

    @property
    def stored_name(self) -> str:
        return f"{self.name}/{FEATURE_VERSION}"

    def nodes(self, situation: Situation, tasks: Iterable[Task], unit: float) -> Floats:
        """A row for each task, as it stands now."""
        values: list[float] = []
        for task in tasks:
            values += self._row(situation, task, task.machine, task.finish, unit)
        return squash(np.array(values, float)).reshape(-1, self.node_width)

    def focus_rows(self, situation: Situation) -> Floats:
        """A row for each candidate: the task being placed, as it would stand there."""
        task, unit = situation.task, situation.unit
        values: list[float] = []
        for candidate in situation.candidates:
            values += self._row(situation, task, candidate.machine, candidate.finish, unit)
        return squash(np.array(values, float)).reshape(-1, self.node_width)

    @abstractmethod
    def candidates(self, situation: Situation) -> Floats:
        """A row for each candidate, which goes straight to the networks' last layers."""

    @abstractmethod
    def _row(
        self, situation: Situation, task: Task, machine: Machine | None, finish: float, unit: float
    ) -> tuple[float, ...]:
        """`finish` counts only where there is a machine."""


class DefaultFeatures(FeatureSet):
    name = "default"
    node_width = 10
    candidate_width = len(candidate_features.NAMES)

    def candidates(self, situation: Situation) -> Floats:
        return situation.candidate_features()

    def _row(
        self, situation: Situation, task: Task, machine: Machine | None, finish: float, unit: float
    ) -> tuple[float, ...]:
        now, fastest, workflow = situation.now, situation.fastest, task.workflow
        speed = machine.speed if machine else fastest
        run_time, seconds_after = task.workload / speed, task.path_after / fastest
        if machine is None:
            finish = task.earliest_start(now) + run_time
        return (
            1.0 if task is situation.task else 0.0,
            1.0 if workflow is situation.task.workflow else 0.0,
            1.0 if machine else 0.0,
            float(task.unfinished_parents),
            run_time / unit,
            (finish - now) / unit,
            seconds_after / unit,
            (workflow.projected_finish(now, fastest) - finish - seconds_after) / unit,
            fastest / speed - 1,
            workflow.unplaced_work / situation.pool.fleet.capacity / unit,
        )


class PaperFeatures(FeatureSet):
    """The seven of the paper's appendix E, with times counted from now and without units."""

    name = "paper"
    node_width = 7
    candidate_width = 0

    def candidates(self, situation: Situation) -> Floats:
        return np.zeros((len(situation.candidates), 0), np.float32)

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
            task.workflow.unfinished_work / fastest / unit,
            task.workload / speed / unit,
            (finish - now) / unit,
            speed / fastest,
            min(1.0, busy_seconds / elapsed) if elapsed > 0 else 0.0,
        )


FEATURE_SETS: dict[FeatureSetName, FeatureSet] = {
    "default": DefaultFeatures(),
    "paper": PaperFeatures(),
}
