"""Gives a task without a size a stand-in for one: how long its parents took, for their types.

The steps of one sample are all long or all short. Each type learns how far that holds for it.
"""

from collections.abc import Iterable
from statistics import fmean

from service.core.state import PoolState
from service.core.task import Task
from service.core.workflow import Workflow

# The stand-in is handed on down a chain of this many tasks, which each get their own once ready.
_CHAIN = 8


def inherit_sizes(pool: PoolState, workflow: Workflow, tasks: Iterable[Task]) -> None:
    """Set the stand-in of each task whose parents have all ended, and estimate it again."""
    for task in tasks:
        if task.unfinished_parents or not _can_inherit(task):
            continue
        residuals = [p.residual for p in workflow.parents_of(task) if p.residual is not None]
        if not residuals:
            continue
        chain = [task]
        while len(chain) < _CHAIN and len(chain[-1].children) == 1:
            child = workflow.tasks[chain[-1].children[0]]
            if len(child.parents) > 1 or not _can_inherit(child):
                break
            chain.append(child)
        size = fmean(residuals)
        for each in reversed(chain):
            each.log_size, each.size_is_inherited = size, True
            workflow.paths.revise(each, pool.estimates_of(workflow))
        pool.line.note_changed(workflow, chain)


def _can_inherit(task: Task) -> bool:
    has_size = task.log_size is not None and not task.size_is_inherited
    return task.spec.workload is None and not (has_size or task.placed or task.spec.type is None)
