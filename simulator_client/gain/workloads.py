"""Turns recorded run times into workloads, which are seconds on a machine of speed 1."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from service.core.specs import MachineSpec
from simulator_client.files.histories.history import TaskRecord


def workloads_of(tasks: Sequence[TaskRecord], machines: Sequence[MachineSpec]) -> list[float]:
    """Return each task's run time times its machine's speed, or an estimate if that is unknown."""
    speeds = {machine.id: machine.speed or 1.0 for machine in machines}
    workloads = [task.seconds * speeds.get(task.machine or "", 1.0) for task in tasks]
    unplaced: defaultdict[str, list[int]] = defaultdict(list)
    for index, task in enumerate(tasks):
        if not task.seconds:
            workloads[index] = task.workload or 0.0
        elif task.machine not in speeds:
            unplaced[task.type].append(index)
    if unplaced:
        speed, variance = _unknown_machine(tasks, machines)
        for indices in unplaced.values():
            seconds = _without_scatter(np.array([workloads[i] for i in indices]), variance)
            for index, each in zip(indices, seconds.tolist(), strict=True):
                workloads[index] = each * speed
    return workloads


def _unknown_machine(
    tasks: Sequence[TaskRecord], machines: Sequence[MachineSpec]
) -> tuple[float, float]:
    """Return the speed that keeps the mean run time, and the variance of the speeds' logarithms."""
    speeds = np.array([machine.speed or 1.0 for machine in machines])
    slots = np.array([machine.slots for machine in machines])
    times = [time for task in tasks for time in (task.start, task.end) if time is not None]
    capacity = slots.sum() * (max(times) - min(times)) if times else 0.0
    held = sum(task.seconds * (task.cores or 1) for task in tasks)
    # Idle slots get equal numbers of tasks. Busy ones get them in proportion to their speeds.
    shares = slots * speeds ** (min(1.0, held / capacity) if capacity else 1.0)
    logs = np.log(speeds)
    variance = np.average((logs - np.average(logs, weights=shares)) ** 2, weights=shares)
    return float(1 / np.average(1 / speeds, weights=shares)), float(variance)


def _without_scatter(seconds: np.ndarray, variance: float) -> np.ndarray:
    """Draw one type's times together by the scatter that machines caused, and keep their mean.

    The simulation adds that scatter again.
    """
    logs = np.log(seconds)
    if len(logs) < 2 or not (observed := logs.var(ddof=1)):
        return seconds
    narrowed = np.exp((logs - logs.mean()) * np.sqrt(max(0.0, 1 - variance / observed)))
    return np.asarray(narrowed * seconds.mean() / narrowed.mean())
