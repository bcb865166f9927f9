"""The interface through which the cycle asks a policy to order tasks and to choose machines."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from service.core.placement import Option, PlacementContext
from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.compiled import also_compiled
from service.policies.features.transition import Transition

# These were found by a search over simulated streams, with other seeds than the benchmarks'.
_SLACK_WEIGHT, _PATH_WEIGHT, _RUN_TIME_WEIGHT = 1.3, 0.25, 0.35


@also_compiled
def queueing_sort_key(work_left: float, slack: float, path: float, run_time: float) -> float:
    return work_left + _SLACK_WEIGHT * slack - _PATH_WEIGHT * path - _RUN_TIME_WEIGHT * run_time


class TieBreak(NamedTuple):
    critics: str
    mean_ranks: dict[Option, float]


class Decision(NamedTuple):
    option: Option
    policy: str
    model_version: int | None = None
    # The options that the actors scored, and each actor's pick.
    scored: tuple[Option, ...] = ()
    votes: tuple[Option, ...] = ()
    tie_break: TieBreak | None = None
    transition: Transition | None = None
    # What went wrong, when a rule answered in a model's place.
    failure: Exception | None = None


class Policy(ABC):
    """Answers the cycle's steps `order` and `score`. It leaves the pool as it is."""

    name: str
    # Of its model. A rule has none.
    version: int | None = None
    # Whether a simulated engine that asks for one task at a time asks for the most urgent first.
    ranked = False

    def sort_key(self, pool: Pool, workflow: Workflow, task: Task, now: float) -> float:
        """Return the task's turn, lowest first.

        By default the workflow with the least work left to place goes first, and within a
        workflow the task with the longest path.
        """
        fastest = pool.fleet.fastest
        path = (task.workload + task.path_after) / fastest
        slack = pool.projected_finish(workflow, now) - now - path
        work_left = workflow.paths.unplaced_work / pool.fleet.capacity
        return queueing_sort_key(work_left, slack, path, task.workload / fastest)

    def for_waiting(self, rule: "Policy", pool: Pool, now: float) -> "Policy":
        """Return the policy of one cycle in which tasks can wait. By default that is the rule."""
        return rule

    def for_warm_up(self) -> "Policy":
        """Return a policy whose every decision also runs the kernels that this one seldom needs."""
        return self

    @abstractmethod
    def decide(self, context: PlacementContext) -> Decision:
        """Choose one of the context's allowed options."""
