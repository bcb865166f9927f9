"""Dispatching rules. Each takes the option with the least value, and the first on a tie.

To add a rule, subclass `Rule`, list it in `RULES`, and name it in `PolicyName` in `settings.py`.
"""

from abc import abstractmethod

from service.core.forecast.table import Column
from service.core.placement import Option, PlacementContext
from service.policies.base import Decision, Policy


class Rule(Policy):
    @abstractmethod
    def values(self, context: PlacementContext) -> Column: ...

    def best(self, context: PlacementContext) -> Option:
        return context.cheapest(self.values(context))

    def decide(self, context: PlacementContext) -> Decision:
        return Decision(self.best(context), self.name)


class EarliestFinish(Rule):
    """The baseline that every claim is made against."""

    name = "eft"

    def values(self, context: PlacementContext) -> Column:
        return context.finishes


class RankedEarliestFinish(EarliestFinish):
    name = "eft-ranked"
    ranked = True


# The paper's three rules start a task at the machine's last finish even when that is in the
# past. They are kept so, to reproduce its Table 1.


class PublishedHeft(Rule):
    name = "heft"

    def values(self, context: PlacementContext) -> Column:
        finishes: Column = context.table.free_at() + self._work(context) / context.table.speeds
        return finishes

    def _work(self, context: PlacementContext) -> float:
        return context.task.workload


class PublishedPeft(PublishedHeft):
    name = "peft"

    def _work(self, context: PlacementContext) -> float:
        return context.task.workload + context.workflow.paths.lightest_path_after(context.task)


class PublishedEst(PublishedHeft):
    name = "est"

    def _work(self, context: PlacementContext) -> float:
        return 0.0


EFT = EarliestFinish()
RULES: dict[str, Rule] = {
    rule.name: rule
    for rule in (EFT, RankedEarliestFinish(), PublishedHeft(), PublishedPeft(), PublishedEst())
}
