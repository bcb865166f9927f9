"""Teaches a live pool the run times in a history."""

from collections import defaultdict, deque
from typing import Any, NamedTuple

from raise_client import Client
from service.core.errors import InvalidInputError
from service.core.forecast.estimates import MAX_TYPES
from service.core.limits import MAX_TASKS_TAUGHT
from simulator_client.files.histories.history import History
from simulator_client.gain.cluster import Cluster

# The model's memory is about this long, so only each type's latest tasks are sent.
_TASKS_A_TYPE = 100
_SHORTEST, _LONGEST = 1e-3, 1e9


class Taught(NamedTuple):
    learned: int
    already_known: int


def teach(client: Client, history: History, cluster: Cluster) -> Taught:
    """Send each type's latest successes, as they would have run on the median machine."""
    speeds = {machine.id: machine.speed or 1.0 for machine in cluster.machines}
    usual = sorted(speeds.values())[len(speeds) // 2]
    by_type: defaultdict[str, deque[dict[str, Any]]] = defaultdict(
        lambda: deque(maxlen=_TASKS_A_TYPE)
    )
    runs = sorted(history.runs, key=lambda run: run.tasks[0].start or 0.0)
    for number, run in enumerate(runs):
        for task in run.tasks:
            # Where only these two times are known, the queue is part of the time between them.
            has_queue = task.runtime is None and task.start == task.submit
            is_timed = task.seconds and not (has_queue and history.placer != "queue")
            if task.type and is_timed and not task.failed:
                seconds = task.seconds * speeds.get(task.machine or "", usual) / usual
                run_time = min(max(seconds, _SHORTEST), _LONGEST)
                past = {"run_time": run_time, "size": task.size, "workflow_id": str(number)}
                by_type[task.type].append({"type": task.type, **past})
    if not by_type:
        raise InvalidInputError(
            "no_runtimes", "no task in the history has a type and a measured run time"
        )
    # A pool keeps only so many types, and those in use must not be pushed out.
    commonest = sorted(by_type.values(), key=len, reverse=True)[: MAX_TYPES // 2]
    batches: list[list[dict[str, Any]]] = [[]]
    for tasks in commonest:
        if len(batches[-1]) + len(tasks) > MAX_TASKS_TAUGHT:
            batches.append([])
        batches[-1] += tasks
    answers = [client.request("/run-times", {"tasks": batch}) for batch in batches]
    return Taught(*(sum(len(answer[field]) for answer in answers) for field in Taught._fields))
