"""One decision laid out in seconds: the machines worth scoring, and what each would lead to."""

from bisect import bisect_right
from functools import cached_property
from heapq import heapreplace
from math import inf
from statistics import fmean
from typing import NamedTuple

from service.core.machines import Machine
from service.core.placement import Choice, Option

# How many of the workflow's next tasks a look-ahead places.
LOOKAHEAD_TASKS = 8


class Candidate(NamedTuple):
    """The machine of one speed band that would finish the task first."""

    option: Option
    # When each slot of the band is free, earliest first and never before now.
    band_free_at: list[float]
    band_capacity: float
    faster_capacity: float

    @property
    def finish(self) -> float:
        return self.option.finish

    @property
    def machine(self) -> Machine:
        return self.option.machine

    def idle_slots(self, now: float) -> int:
        return bisect_right(self.band_free_at, now)


class Lookahead(NamedTuple):
    """What follows from placing the workflow's next tasks by earliest finish, most urgent first."""

    workflow_finish: float
    summed_task_finish: float
    bands_used: set[int]


class Situation:
    def __init__(self, choice: Choice) -> None:
        self.pool = pool = choice.pool
        self.task = task = choice.task
        self.now = now = choice.now
        self.fastest = fastest = pool.fleet.fastest
        self.candidates = _candidates(choice)
        self.projected_finish = task.workflow.projected_finish(now, fastest)
        self.seconds_after = task.path_after / fastest
        # Times are scored against this, so that the pool's units do not matter. The share of the
        # spans keeps a tiny task's differences from looking large.
        spans = task.workflow.critical_path / fastest + pool.typical_span
        self.unit = task.workload / fastest + 0.002 * spans

    @cached_property
    def mean_speed(self) -> float:
        return fmean(machine.speed for machine in self.pool.fleet.machines)

    @cached_property
    def mean_busy_seconds(self) -> float:
        return fmean(machine.busy_seconds for machine in self.pool.fleet.machines)

    def delay(self, candidate: Candidate) -> float:
        """How far this choice pushes out the workflow's projected finish."""
        return max(0.0, candidate.finish + self.seconds_after - self.projected_finish)

    def lookaheads(self) -> list[Lookahead]:
        """For each candidate, how the workflow's other tasks fare once this one has taken it."""
        workflow = self.task.workflow
        upcoming = [
            (task.earliest_start(self.now), task.workload, task.path_after / self.fastest)
            for _, position in workflow.frontier[:LOOKAHEAD_TASKS]
            if (task := workflow.tasks[position]) is not self.task
        ]
        undisturbed = self._place_in_turn(upcoming, taken=None)
        return [
            self._place_in_turn(upcoming, band) if band in undisturbed.bands_used else undisturbed
            for band in range(len(self.candidates))
        ]

    def _place_in_turn(
        self, upcoming: list[tuple[float, float, float]], taken: int | None
    ) -> Lookahead:
        # A sorted list is a heap. Every machine of a band counts as having its candidate's speed.
        bands = [
            (band, candidate.band_free_at[: LOOKAHEAD_TASKS + 1], candidate.machine.speed)
            for band, candidate in enumerate(self.candidates)
        ]
        if taken is not None:
            heapreplace(bands[taken][1], self.candidates[taken].finish)
        workflow_finish, summed_finish, used = self.projected_finish, 0.0, set()
        for release, workload, seconds_after in upcoming:
            best_finish, best_band = inf, 0
            for band, free_at, speed in bands:
                finish = (free_at[0] if free_at[0] > release else release) + workload / speed
                if finish < best_finish:
                    best_finish, best_band = finish, band
            heapreplace(bands[best_band][1], best_finish)
            used.add(best_band)
            summed_finish += best_finish - self.now
            if best_finish + seconds_after > workflow_finish:
                workflow_finish = best_finish + seconds_after
        return Lookahead(workflow_finish, summed_finish, used)


def _candidates(choice: Choice) -> list[Candidate]:
    """One for each band, in the pool's order of machines, so that ties fall as they do in `eft`."""
    bands: list[list[Option]] = [[] for _ in choice.pool.fleet.bands]
    for option in choice.options:
        bands[option.machine.band].append(option)
    candidates, now, faster_capacity = [], choice.now, 0.0
    for options in filter(None, bands):
        best, free_at, capacity = options[0], [], 0.0
        for option in options:
            slots = option.machine.plan.free_at
            free_at += [time if time > now else now for time in slots]
            capacity += option.machine.speed * len(slots)
            if option.finish < best.finish:
                best = option
        candidates.append(Candidate(best, sorted(free_at), capacity, faster_capacity))
        faster_capacity += capacity
    candidates.sort(key=lambda candidate: candidate.machine.position)
    return candidates
