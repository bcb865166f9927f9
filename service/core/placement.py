"""Filter first, then score: the machines that a task may have, and when each would finish it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from service.core.errors import ConflictError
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


@dataclass(slots=True, eq=False)
class Option:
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


class Choice:
    """One task to place at one moment, with its options in the pool's order of machines.

    `plans` stands in for some machines' own plans, to count tasks that are not yet placed.
    """

    def __init__(
        self, pool: Pool, task: Task, now: float, plans: Mapping[Machine, SlotPlan] | None = None
    ) -> None:
        self.pool = pool
        self.task = task
        self.now = now
        self.ruled_out: dict[Machine, Reason] = {}
        self.is_trial = False
        pool.fleet.look_at(now)
        self.options = self._fitting(plans or {})
        if not self.options:
            raise NoMachineFitsError(task, Counter(self.ruled_out.values()))
        # These two only say which machines are better avoided, and give way if none would be left.
        if task.failed_on:
            failures = [task.failed_on.count(option.machine.id) for option in self.options]
            self._prefer([count == min(failures) for count in failures], "failed_this_task")
        # A trial may go to a machine that keeps failing.
        self.trial_options = self.options
        if pool.fleet.failing:
            sound = [o.machine not in pool.fleet.failing for o in self.options]
            self._prefer(sound, "keeps_failing")

    def make_trial(self, option: Option) -> None:
        self.ruled_out.update((other.machine, "trial_elsewhere") for other in self.options)
        self.ruled_out.pop(option.machine, None)
        self.options, self.is_trial = [option], True

    def _fitting(self, plans: Mapping[Machine, SlotPlan]) -> list[Option]:
        task, spec, now, fleet = self.task, self.task.spec, self.now, self.pool.fleet
        is_choosy = spec.labels or spec.candidates is not None or spec.slots > 1
        options, last_slot = [], spec.slots - 1
        for machine in fleet.machines:
            if machine.state != "active":
                self.ruled_out[machine] = "draining"
            elif is_choosy and (reason := mismatch(spec, machine.spec)):
                self.ruled_out[machine] = reason
            else:
                free_at = plans.get(machine, machine.plan).free_at[last_slot]
                start = free_at if free_at > now else now
                seconds = task.workload / machine.speed
                if spec.inputs:
                    seconds += fleet.transfer_seconds(task, machine)
                until = machine.spec.available_until
                if until is not None and start + seconds > until:
                    self.ruled_out[machine] = "ends_too_soon"
                else:
                    options.append(Option(machine, start, start + seconds))
        return options

    def _prefer(self, preferred: list[bool], reason: Reason) -> None:
        if any(preferred):
            pairs = list(zip(self.options, preferred, strict=True))
            self.ruled_out.update((option.machine, reason) for option, keep in pairs if not keep)
            self.options = [option for option, keep in pairs if keep]


def mismatch(spec: TaskSpec, machine: MachineSpec) -> Reason | None:
    if spec.candidates is not None and machine.id not in spec.candidates:
        return "not_a_candidate"
    if any(label not in machine.labels for label in spec.labels):
        return "missing_labels"
    return "too_few_slots" if spec.slots > machine.slots else None
