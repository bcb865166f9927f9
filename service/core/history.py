"""A pool's latest ends of tasks and workflows, for the console."""

from collections import deque
from typing import NamedTuple

_WORKFLOWS_KEPT, _TASKS_KEPT = 200, 600


class Flowtime(NamedTuple):
    finished_at: float
    flowtime: float
    lower_bound: float


class Run(NamedTuple):
    machine_id: str
    workflow_id: str
    task_id: str
    start: float
    finish: float


class History:
    def __init__(self) -> None:
        self.flowtimes: deque[Flowtime] = deque(maxlen=_WORKFLOWS_KEPT)
        self.runs: deque[Run] = deque(maxlen=_TASKS_KEPT)
