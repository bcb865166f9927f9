"""Filter first, then score: the machines that a task may have, and when each would finish it."""

from collections import Counter
from collections.abc import Mapping
from math import inf
from typing import Literal, NamedTuple

import numpy as np

from service.core.errors import ConflictError
from service.core.forecast.fleet_table import Column, Mask
from service.core.machines import Machine, SlotPlan
from service.core.pool import Pool
from service.core.specs import MachineSpec, TaskSpec
from service.core.task import Task

Reason = Literal[
    "draining",
    "not_a_candidate",
    "missing_labels",
    "too_few_slots",
    "ends_too_soon",
    "failed_this_task",
    "keeps_failing",
    "trial_elsewhere",
]
_EXPLANATIONS: dict[Reason, str] = {
    "draining": "draining",
    "not_a_candidate": "not among its candidates",
    "missing_labels": "without all of its labels {spec.labels}",
    "too_few_slots": "with fewer than its {spec.slots} slots",
    "ends_too_soon": "whose available_until comes before it would finish",
}


class Option(NamedTuple):
    machine: Machine
    start: float
    finish: float


class NoMachineFitsError(ConflictError):
    def __init__(self, task: Task, reasons: Mapping[Reason, int]) -> None:
        counted = "; ".join(
            f"{count} {_EXPLANATIONS[reason].format(spec=task.spec)}"
            for reason, count in reasons.items()
        )
        super().__init__(
            "no_machine_fits" if reasons else "no_machines",
            f"no machine fits task {task.id!r} of workflow {task.workflow.id!r}: "
            f"{counted or 'this pool has no machines'}. POST /machines to add one, and ask again",
        )
        self.reasons = dict(reasons)


class PlacementContext:
    """One task to place at one moment, with a start and a finish for each row of the table.

    A machine that is ruled out finishes at infinity. `plans` stands in for some machines' own
    plans, to count tasks that are not yet placed.
    """

    def __init__(
        self, pool: Pool, task: Task, now: float, plans: Mapping[Machine, SlotPlan] | None = None
    ) -> None:
        self.pool = pool
        self.task = task
        self.now = now
        self.is_trial = False
        self._exclusions: list[tuple[Reason, Mask]] = []
        self.table = table = pool.fleet.look_at(now)
        self.starts: Column = np.maximum(table.free_at(task.spec.slots, plans), now)
        seconds = task.workload / table.speeds
        if task.spec.inputs:
            seconds += table.seconds_to_fetch(pool.fleet.input_sizes(task))
        self.finishes: Column = self.starts + seconds
        self._keep_fitting()
        # These two only say which machines are better avoided, and give way if none would be left.
        if task.failed_on:
            failures = np.zeros(len(table.machines))
            for machine_id in {*task.failed_on} & table.rows.keys():
                failures[table.rows[machine_id]] = task.failed_on.count(machine_id)
            self._rule_out("failed_this_task", failures > failures[self.finishes < inf].min())
        # A trial may go to a machine that keeps failing.
        self._trial_finishes = self.finishes
        if pool.fleet.failing:
            sound = table.not_among(machine.id for machine in pool.fleet.failing)
            if (self.finishes[sound] < inf).any():
                self._rule_out("keeps_failing", ~sound)

    def option(self, row: int) -> Option:
        return Option(self.table.machines[row], self.starts.item(row), self.finishes.item(row))

    def option_on(self, machine_id: str, as_trial: bool = False) -> Option | None:
        """None if the task cannot have that machine."""
        row, finishes = self.table.rows.get(machine_id), self.finishes
        finishes = self._trial_finishes if as_trial else finishes
        if row is None or finishes[row] == inf:
            return None
        return Option(self.table.machines[row], self.starts.item(row), finishes.item(row))

    def cheapest(self, costs: Column) -> Option:
        """The first, on a tie."""
        if self._exclusions:
            costs = np.where(self.finishes < inf, costs, inf)
        return self.option(int(costs.argmin()))

    def options(self) -> list[Option]:
        """In the pool's order. It takes a step for each machine."""
        rows = zip(self.table.machines, self.starts.tolist(), self.finishes.tolist(), strict=True)
        return [Option(*row) for row in rows if row[2] < inf]

    def ruled_out(self) -> dict[Machine, Reason]:
        return {
            self.table.machines[row]: reason
            for reason, mask in self._exclusions
            for row in np.flatnonzero(mask & (self.finishes == inf)).tolist()
        }

    def make_trial(self, option: Option) -> None:
        self._rule_out("trial_elsewhere", self.table.not_among([option.machine.id]))
        self.finishes[self.table.rows[option.machine.id]] = option.finish
        self.is_trial = True

    def _keep_fitting(self) -> None:
        table, spec = self.table, self.task.spec
        if table.draining is not None:
            self._rule_out("draining", table.draining)
        if spec.candidates is not None:
            self._rule_out("not_a_candidate", table.not_among(spec.candidates))
        if spec.labels:
            self._rule_out("missing_labels", table.without(spec.labels))
        if spec.slots > 1:
            self._rule_out("too_few_slots", table.slots < spec.slots)
        if table.available_until is not None:
            self._rule_out("ends_too_soon", self.finishes > table.available_until)
        if not table.machines or (self._exclusions and self.finishes.min() == inf):
            raise NoMachineFitsError(self.task, Counter(self.ruled_out().values()))

    def _rule_out(self, reason: Reason, mask: Mask) -> None:
        """A machine keeps the first reason that it was ruled out for."""
        self._exclusions.append((reason, mask & (self.finishes < inf)))
        self.finishes = np.where(mask, inf, self.finishes)


def mismatch(spec: TaskSpec, machine: MachineSpec) -> Reason | None:
    """What `Choice` asks of every machine at once, for one that is in no pool."""
    if spec.candidates is not None and machine.id not in spec.candidates:
        return "not_a_candidate"
    if any(label not in machine.labels for label in spec.labels):
        return "missing_labels"
    return "too_few_slots" if spec.slots > machine.slots else None
