"""The result of simulating a pool forward: when each workflow and task should finish."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from service.core.workflow import Workflow


class Terms(NamedTuple):
    """What a forecast of a workflow rests on, beside the progress of the pool."""

    arrival: float
    task_count: int
    priority: float
    deadline: float | None


def terms_of(workflow: Workflow) -> Terms:
    return Terms(workflow.arrival, workflow.task_count, workflow.priority, workflow.deadline)


class ExpectedRun(NamedTuple):
    start: float
    finish: float
    machine_id: str


class Finish(Struct, gc=False):
    """One workflow's forecast. The times are None if some task could get no machine."""

    terms: Terms
    expected: float | None
    earliest: float | None
    latest: float | None
    # The unfinished tasks of which neither a hint nor an earlier run tells the run time.
    unknown_run_times: int = 0
    # The position of a task that got no machine.
    blocked_at: int | None = None
    # By the tasks' positions: a start and a finish as doubles, and a place in `machine_ids`, or -1.
    times: bytes = b""
    places: bytes = b""
    machine_ids: tuple[str, ...] = ()

    def run_of(self, position: int) -> ExpectedRun | None:
        """Return where and when a task ran in the simulation, if it did."""
        places, times = memoryview(self.places).cast("i"), memoryview(self.times).cast("d")
        if position >= len(places) or places[position] < 0:
            return None
        machine_id = self.machine_ids[places[position]]
        return ExpectedRun(times[2 * position], times[2 * position + 1], machine_id)

    def set_runs(self, runs: Sequence[ExpectedRun | None]) -> None:
        """Keep the tasks' runs as arrays, so that a million cost the server few objects."""
        ids = dict.fromkeys(run.machine_id for run in runs if run)
        places = {machine_id: place for place, machine_id in enumerate(ids)}
        self.machine_ids = tuple(ids)
        self.places = array("i", [places[run.machine_id] if run else -1 for run in runs]).tobytes()
        self.times = array("d", [t for run in runs for t in (run or (0.0, 0.0))[:2]]).tobytes()


# By workflow id.
Finishes = dict[str, Finish]
