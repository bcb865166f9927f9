"""The workflows that could go on, and do not because their engines ask for nothing."""

from service.core.pool import Pool
from service.core.workflow import Workflow
from service.scheduling.presence import Presence

# An engine may take this long to ask for a ready task.
_PATIENCE_SECONDS = 300.0


def stalled_workflows(pool: Pool, presence: Presence, now: float) -> list[Workflow]:
    """Return those with no task on a machine, whose engine is gone or leaves ready tasks unasked.

    A silent engine that has a task on a machine is not gone, since it will report that task's end.
    """
    running = pool.running.values()
    busy = {workflow.engine for workflow in running if workflow.on_machines}
    in_line = {*pool.line.tasks.values()}

    def is_stalled(workflow: Workflow) -> bool:
        if workflow in in_line:
            return workflow.engine not in busy and not presence.is_live(workflow.engine or "", now)
        return now > workflow.quiet_until + _PATIENCE_SECONDS

    return [w for w in running if w.unfinished_tasks and not w.on_machines and is_stalled(w)]
