"""The rule that orders tasks and chooses machines where tasks can wait, if no model does."""

from service.core.forecast.table import Column
from service.core.placement import PlacementContext
from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.dispatch.costs import cost_terms, order_terms
from service.policies.dispatch.facts import CycleFacts, turn_facts
from service.policies.footprints import footprint
from service.policies.rules import Rule


class DispatchRule(Rule):
    """Least work left first. A machine costs the task's time, plus what others lose by it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def sort_key(self, pool: Pool, workflow: Workflow, task: Task, now: float) -> float:
        fastest, table = pool.fleet.fastest, pool.forecast.table(now)
        path = (task.workload + task.path_after) / fastest
        slack = pool.projected_finish(workflow, now) - now - path
        width = table.cached(footprint, task.spec.need).width if table.machines else 0.0
        work_left, run_time = pool.seconds_of_work_left(workflow), task.workload / fastest
        return sum(order_terms(work_left, slack, run_time, width, pool.typical_span))

    def values(self, context: PlacementContext) -> Column:
        facts = CycleFacts(context.pool, context.now)
        task = facts.of_task(context.workflow, context.task)
        return cost_terms(task, turn_facts(context, task), facts.of_machines(context))[:, -1]


# The same rule goes by these names in a deferring batch and in `/dispatch`.
DEFERRING, DISPATCHING = DispatchRule("defer"), DispatchRule("rule")
