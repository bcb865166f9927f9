"""A pool that is told by hand where tasks ran and for how long."""

from itertools import count

from service.core import events
from service.core.dag import Dag
from service.core.placement import PlacementContext
from service.core.specs import MachineSpec, TaskSpec
from service.scheduling.filters import apply_filters
from service.storage.formats.snapshots import empty_pool


class LearningPool:
    def __init__(self, *machines):
        self.pool, self._numbers = empty_pool(), count()
        self.declare(*machines or [MachineSpec("m", 1, 64)])

    def declare(self, *machines):
        self.pool.apply(events.MachinesDeclared("virtual", machines, self.pool.now))

    def submit(self, *specs):
        name = f"w{next(self._numbers)}"
        self.pool.apply(events.WorkflowSubmitted(self.pool.now, name, Dag(specs)))
        return self.pool.running[name]

    def start(self, task, machine="m"):
        self.pool.apply(events.TaskSeen(self.pool.now, *task.key, machine))

    def finish(self, task, seconds):
        self.pool.apply(events.TaskFinished(task.start + seconds, *task.key))

    def fail(self, task, machine):
        self.start(task, machine)
        self.pool.apply(events.TaskStopped(self.pool.now + 1, *task.key, "failed"))

    def task(self, type, **fields):
        """Submit a workflow of one task, and return the task."""
        return self.submit(TaskSpec("t", type=type, **fields)).tasks[0]

    def run(self, type, seconds, machine="m", **fields):
        self.start(task := self.task(type, **fields), machine)
        self.finish(task, seconds)

    def run_side_by_side(self, type, run_times, **fields):
        tasks = self.submit(
            *(TaskSpec(f"t{n}", type=type, **fields) for n in range(len(run_times)))
        )
        for task in tasks.tasks:
            self.start(task)
        for seconds, task in zip(sorted(run_times), tasks.tasks, strict=True):
            self.finish(task, seconds)

    def context(self, task):
        context = PlacementContext(
            self.pool, self.pool.running[task.workflow_id], task, self.pool.now
        )
        apply_filters(context)
        return context

    def seconds(self, type, **fields):
        """Return how long a new task is expected to take on each machine."""
        context = self.context(task := self.task(type, **fields))
        self.pool.apply(events.WorkflowChanged(self.pool.now, task.workflow_id, "cancelled"))
        return dict(zip(context.table.rows, context.seconds.tolist(), strict=True))

    def ruled_out(self, type):
        return {m.id: why for m, why in self.context(self.task(type)).ruled_out().items()}
