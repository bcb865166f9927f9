"""What the two evolved baselines, GPHH and ERL-DWS, know of a task on each machine."""

import numpy as np

from service.core.placement import Option, PlacementContext
from service.policies.arrays import Doubles

# Times and work are in the pool's typical spans.
MACHINE_FEATURES = (
    "task_size",
    "workflow_work_left",
    "children",
    "speed",
    "run_time",
    "wait",
    "finish",
    "queue_length",
    "utilisation",
)
# Attention is quadratic in this. A larger pool is cut to the machines that finish first.
_MOST_MACHINES = 64


def machine_features(context: PlacementContext) -> tuple[list[Option], Doubles]:
    """Return the options to score, and a row of features for each."""
    options, task, pool, now = context.options(), context.task, context.pool, context.now
    if len(options) > _MOST_MACHINES:
        options = sorted(options, key=lambda option: option.finish)[:_MOST_MACHINES]
    span, fastest = pool.typical_span, pool.fleet.fastest
    size, work_left = (
        task.workload / fastest / span,
        context.workflow.paths.unfinished_work / fastest / span,
    )
    elapsed = max(now - (pool.first_arrival or 0.0), span)
    values: list[float] = []
    for option in options:
        machine = option.machine
        values += (
            size,
            work_left,
            float(len(task.children)),
            machine.speed / fastest,
            (option.finish - option.start) / span,
            (option.start - now) / span,
            (option.finish - now) / span,
            float(machine.queue_length),
            min(1.0, machine.busy_seconds / elapsed),
        )
    return options, np.array(values).reshape(len(options), -1)
