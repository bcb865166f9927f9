"""Dispatching rules. Each takes the option with the least value, and the first on a tie."""

from abc import abstractmethod

from service.core.forecast.table import Column
from service.core.placement import Option, PlacementContext
from service.policies.base import Decision, Policy

# What a second of waiting adds to a deferring batch's cost, in an idle pool and in a full one.
_WAIT_PENALTY, _WAIT_PENALTY_AT_FULL_LOAD = 0.1, 0.5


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


class Deferring(Rule):
    """Earliest finish, with waiting counted extra: a busy pool cannot afford idle machines."""

    def __init__(self, name: str) -> None:
        self.name = name

    def values(self, context: PlacementContext) -> Column:
        load = min(1.0, context.pool.recent_load(context.now))
        penalty = _WAIT_PENALTY + load * (_WAIT_PENALTY_AT_FULL_LOAD - _WAIT_PENALTY)
        return context.finishes + penalty * (context.starts - context.now)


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


EFT, DEFERRING, DISPATCHING = EarliestFinish(), Deferring("defer"), Deferring("rule")
RULES: dict[str, Rule] = {
    rule.name: rule
    for rule in (EFT, RankedEarliestFinish(), PublishedHeft(), PublishedPeft(), PublishedEst())
}
