"""One decision laid out in seconds: the machines worth scoring, and what each would lead to."""

from bisect import bisect_left
from struct import Struct

import numpy as np

from service.core.forecast.table import MAX_SPEED_BANDS
from service.core.placement import Option, PlacementContext
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.arrays import Doubles, Floats, Ints, squash
from service.policies.compiled import compiled
from service.policies.features.candidate_features import (
    LOOKAHEAD_TASKS,
    DecisionFacts,
    describe_candidates,
)

# The share of the workflow's and the pool's spans in a decision's unit of time. It keeps a tiny
# task's differences from looking large.
SPAN_SHARE = 0.002

_pack_three = Struct("3d").pack


class Situation:
    """A decision's candidates, which are the first machine to finish in each speed band."""

    def __init__(self, context: PlacementContext) -> None:
        self.context = context
        self.pool = pool = context.pool
        self.task = task = context.task
        self.workflow = workflow = context.workflow
        self.now = now = context.now
        self.fastest = fastest = pool.fleet.fastest
        self.projected_finish = pool.projected_finish(workflow, now)
        self.timelines = pool.forecast.timelines(now)
        # Times are scored against this, so that the pool's units do not matter.
        self.typical_span = pool.typical_span
        spans = workflow.critical_path / fastest + self.typical_span
        self.unit = task.workload / fastest + SPAN_SHARE * spans
        # The prior is zero for the candidate that finishes first, and lower for later ones.
        self._rows, self.prior = first_of_each_band(
            context.finishes, context.table.bands, self.unit
        )
        self.candidates = [*map(context.option, self._rows.tolist())]
        # The last task in each candidate's queue, or this task for an idle one.
        self.tails = [(self.timelines[c.machine.id].tasks or [task])[-1] for c in self.candidates]
        # By workflow, what `DefaultFeatures` has packed of it, for the second graph to use again.
        self.about_workflows: dict[str, bytes] = {}
        self._means: tuple[float, float] | None = None

    def workflow_of(self, task: Task) -> Workflow:
        is_own = task.workflow_id == self.workflow.id
        return self.workflow if is_own else self.pool.running[task.workflow_id]

    def mean_speed_and_busy_seconds(self) -> tuple[float, float]:
        if self._means is None:
            machines = self.pool.fleet.machines
            self._means = (
                sum([machine.speed for machine in machines]) / len(machines),
                sum([machine.busy_seconds for machine in machines]) / len(machines),
            )
        return self._means

    def delay(self, candidate: Option) -> float:
        """Return how far this candidate would push out the workflow's projected finish."""
        own_path = candidate.finish + self.task.path_after / self.fastest
        return max(0.0, own_path - self.projected_finish)

    def candidate_features(self) -> Floats:
        now, tasks, table = self.now, self.workflow.tasks, self.context.table
        own, upcoming = self.task, []
        for _, position in self.workflow.paths.frontier[:LOOKAHEAD_TASKS]:
            if (task := tasks[position]) is not own:
                wait = task.earliest_start(now) - now if task.unfinished_parents else 0.0
                upcoming.append(_pack_three(wait, task.workload, task.path_after))
        return describe_rows(
            self._rows,
            self.context.starts,
            self.context.finishes,
            table.speeds,
            table.bands,
            table.first_slots,
            table.slot_free_at,
            float(now),
            np.frombuffer(b"".join(upcoming)),
            self._facts(),
        )

    def _facts(self) -> DecisionFacts:
        pool, task, paths = self.pool, self.task, self.workflow.paths
        return DecisionFacts(
            fastest=float(self.fastest),
            capacity=float(pool.fleet.capacity),
            unit=self.unit,
            path_after=float(task.path_after),
            work_after=task.work_after,
            remaining_span=float(self.projected_finish - self.now),
            unplaced_work=paths.unplaced_work,
            frontier_tasks=float(len(paths.frontier)),
            more_urgent_tasks=float(bisect_left(paths.frontier, task.urgency)),
            other_unplaced_work=pool.unplaced_work - paths.unplaced_work,
            other_workflows=len(pool.running) - 1.0,
            typical_span=self.typical_span,
            span_inequality=pool.arrivals.span_inequality,
            arrival_rate=pool.arrival_rate(self.now),
            recent_load=pool.recent_load(self.now),
            scatter=pool.estimates.scatter,
        )


@compiled
def first_of_each_band(finishes: Doubles, bands: Ints, unit: float) -> tuple[Ints, Floats]:
    """Return each band's first row to finish, and its prior. Rows are in order, as `eft` ties."""
    rows, earliest = np.full(MAX_SPEED_BANDS, -1), np.full(MAX_SPEED_BANDS, np.inf)
    for row in range(len(finishes)):
        if finishes[row] < earliest[bands[row]]:
            rows[bands[row]], earliest[bands[row]] = row, finishes[row]
    # Sorted by hand, since NumPy's sort takes seconds to compile.
    ordered, lateness, count = np.empty(MAX_SPEED_BANDS, np.int64), np.empty(MAX_SPEED_BANDS), 0
    for band in range(MAX_SPEED_BANDS):
        if rows[band] >= 0:
            place = 0
            for other in rows:
                place += 0 <= other < rows[band]
            ordered[place], lateness[place] = rows[band], (earliest[band] - earliest.min()) / unit
            count += 1
    return ordered[:count], -squash(lateness[:count])


@compiled
def describe_rows(
    rows: Ints,
    starts: Doubles,
    finishes: Doubles,
    speeds: Doubles,
    bands: Ints,
    first_slots: Ints,
    slot_free_at: Doubles,
    now: float,
    upcoming: Doubles,
    facts: DecisionFacts,
) -> Floats:
    candidates, candidate_of_band = np.empty((len(rows), 3)), np.zeros(MAX_SPEED_BANDS)
    for place in range(len(rows)):
        row = rows[place]
        candidate_of_band[bands[row]], candidates[place, 0] = place, speeds[row]
        candidates[place, 1], candidates[place, 2] = starts[row] - now, finishes[row] - now
    slots, count = np.empty((len(slot_free_at), 3)), 0
    for row in range(len(finishes)):
        if finishes[row] < np.inf:
            for slot in range(first_slots[row], first_slots[row + 1]):
                slots[count, 0], slots[count, 1] = candidate_of_band[bands[row]], speeds[row]
                slots[count, 2] = slot_free_at[slot] - now
                count += 1
    return describe_candidates(candidates, slots[:count], upcoming.copy().reshape(-1, 3), facts)
