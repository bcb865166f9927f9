"""The cycle's first step: which task chooses its machine next."""

from typing import NamedTuple

from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.base import Policy
from service.scheduling.permit import Permit


class ReadyTask(NamedTuple):
    workflow: Workflow
    task: Task
    priority: float = 0.0


def in_order(ready: list[ReadyTask], pool: Pool, policy: Policy, permit: Permit) -> list[ReadyTask]:
    """Sort the tasks: those that may wait no longer, then by priority, the policy, and arrival."""

    def sort_key(each: ReadyTask) -> tuple[bool, float, float, float]:
        by_policy = policy.sort_key(pool, each.workflow, each.task, permit.now)
        return permit.may_wait(each.task), -each.priority, by_policy, each.workflow.arrival

    return sorted(ready, key=sort_key) if len(ready) > 1 else ready
