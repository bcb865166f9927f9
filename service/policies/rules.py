"""Dispatching rules. Each takes the machine with the least value, and the first on a tie."""

from abc import abstractmethod
from collections.abc import Sequence

from service.core.machines import Machine
from service.core.pool import Pool
from service.core.workflow import Task
from service.policies.base import Decision, Policy


class Rule(Policy):
    @abstractmethod
    def values(self, machines: list[Machine], task: Task, now: float) -> list[float]: ...

    def decide(self, pool: Pool, task: Task, now: float) -> Decision:
        machines = pool.fleet.machines
        values = self.values(machines, task, now)
        return Decision(machines[values.index(min(values))], self.name)


class EarliestFinish(Rule):
    """The baseline that every claim is made against."""

    name = "eft"

    def values(self, machines: list[Machine], task: Task, now: float) -> list[float]:
        workload = task.workload
        return [(m.free_at if m.free_at > now else now) + workload / m.speed for m in machines]


class RankedEarliestFinish(EarliestFinish):
    name = "eft-ranked"

    def order(self, tasks: Sequence[Task]) -> Sequence[Task]:
        return sorted(tasks, key=lambda task: task.urgency)


# The paper's three rules start a task at the machine's last finish even when that is in the
# past. They are kept so, to reproduce its Table 1.


class PublishedHeft(Rule):
    name = "heft"

    def values(self, machines: list[Machine], task: Task, now: float) -> list[float]:
        return [machine.free_at + task.workload / machine.speed for machine in machines]


class PublishedPeft(Rule):
    name = "peft"

    def values(self, machines: list[Machine], task: Task, now: float) -> list[float]:
        path = task.workload + task.workflow.dag.lightest_path_after[task.position]
        return [machine.free_at + path / machine.speed for machine in machines]


class PublishedEst(Rule):
    name = "est"

    def values(self, machines: list[Machine], task: Task, now: float) -> list[float]:
        return [machine.free_at for machine in machines]


EFT = EarliestFinish()
RULES: dict[str, Rule] = {
    rule.name: rule
    for rule in (EFT, RankedEarliestFinish(), PublishedHeft(), PublishedPeft(), PublishedEst())
}
