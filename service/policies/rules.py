"""Dispatching rules. Each takes the option with the least value, and the first on a tie."""

from abc import abstractmethod

from service.core.fleet_table import Column
from service.core.placement import Choice, Option
from service.policies.base import Decision, Policy


class Rule(Policy):
    @abstractmethod
    def values(self, choice: Choice) -> Column: ...

    def best(self, choice: Choice) -> Option:
        return choice.cheapest(self.values(choice))

    def decide(self, choice: Choice) -> Decision:
        return Decision(self.best(choice), self.name)


class EarliestFinish(Rule):
    """The baseline that every claim is made against."""

    name = "eft"

    def values(self, choice: Choice) -> Column:
        return choice.finishes


class RankedEarliestFinish(EarliestFinish):
    name = "eft-ranked"
    ranked = True


# The paper's three rules start a task at the machine's last finish even when that is in the
# past. They are kept so, to reproduce its Table 1.


class PublishedHeft(Rule):
    name = "heft"

    def values(self, choice: Choice) -> Column:
        finishes: Column = choice.table.free_at() + self._work(choice) / choice.table.speeds
        return finishes

    def _work(self, choice: Choice) -> float:
        return choice.task.workload


class PublishedPeft(PublishedHeft):
    name = "peft"

    def _work(self, choice: Choice) -> float:
        return choice.task.workload + choice.task.workflow.lightest_path_after(choice.task)


class PublishedEst(PublishedHeft):
    name = "est"

    def _work(self, choice: Choice) -> float:
        return 0.0


EFT = EarliestFinish()
RULES: dict[str, Rule] = {
    rule.name: rule
    for rule in (EFT, RankedEarliestFinish(), PublishedHeft(), PublishedPeft(), PublishedEst())
}
