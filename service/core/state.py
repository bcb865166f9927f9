"""What a pool knows, and the questions that can be asked of it without changing it."""

from collections import OrderedDict
from math import inf, isclose

from service.core import events
from service.core.archive import Archive, Packer, Summary, summary_of
from service.core.clocks import ClockOffsets
from service.core.errors import NotFoundError
from service.core.failures import TypeFailures
from service.core.files import Files
from service.core.fleet import Fleet
from service.core.forecast.arrivals import RecentArrivals
from service.core.forecast.cache import Forecast
from service.core.forecast.estimates import Estimates, WorkflowEstimates
from service.core.forecast.paths import Workloads
from service.core.history import History
from service.core.line.waiting import WaitingLine
from service.core.notices import Notices
from service.core.owners import Owners
from service.core.resources import SLOTS, Totals
from service.core.task import Task
from service.core.workflow import Workflow

# Workflows that have ended are forgotten, oldest first, once they hold more tasks than this.
FINISHED_TASKS_KEPT = 200_000


class PoolState:
    """One set of machines and the workflows on them. `Pool` adds the way to change them."""

    def __init__(
        self,
        finished_tasks_kept: int = FINISHED_TASKS_KEPT,
        learns_estimates: bool = True,
        packer: Packer | None = None,
    ) -> None:
        self.clock: events.Clock | None = None
        self.clock_offsets = ClockOffsets()
        # The latest time that it has been told of.
        self.now = 0.0
        self.first_arrival: float | None = None
        self.fleet = Fleet()
        # A workflow stays in `running` for as long as any of its tasks holds a machine.
        self.running: dict[str, Workflow] = {}
        self.finished = Archive(finished_tasks_kept, packer)
        self.history = History()
        self.owners = Owners()
        self.line = WaitingLine(self.fleet)
        self.notices = Notices()
        # Sums over `running`. The pool's limits apply to the last two.
        self.unplaced_work = 0.0
        self.unplaced_extras = Totals()
        self.unfinished_tasks = self.reference_count = 0
        self.assignment_count = self.finished_count = 0
        self.total_flowtime = self.total_lower_bound = 0.0
        self.estimates = Estimates(learns_estimates)
        # The running workflows' ids, in the order in which their estimates are next looked at.
        self.review_order: OrderedDict[str, None] = OrderedDict()
        self.type_failures = TypeFailures()
        self.files = Files()
        self.arrivals = RecentArrivals()
        self.forecast = Forecast(self.fleet)

    def find(self, workflow_id: str) -> Workflow | None:
        return self.running.get(workflow_id) or self.finished.get(workflow_id)

    def summary_of(self, workflow_id: str) -> Summary | None:
        """Describe a workflow without unpacking it, or return None if there is none."""
        entry = self.running.get(workflow_id) or self.finished.entries.get(workflow_id)
        return summary_of(entry) if entry else None

    def workflow(self, workflow_id: str) -> Workflow:
        workflow = self.find(workflow_id)
        if workflow is None:
            raise NotFoundError(
                "unknown_workflow",
                f"this pool has no workflow {workflow_id!r}; check the id and the pool, "
                "and POST /workflows first (long-finished workflows are forgotten)",
            )
        return workflow

    def displaced_from(self, machine_id: str) -> list[Task]:
        """Return the tasks that the machine's loss or restart took off it, and that need one."""
        tasks = (
            workflow.by_id.get(task_id)
            for workflow_id, task_id in self.fleet.displaced_from(machine_id)
            if (workflow := self.running.get(workflow_id))
        )
        # One that was never withdrawn is of a later workflow, which has the same id.
        return [task for task in tasks if task and not task.placed and task.withdrawn_at > -inf]

    def estimates_of(self, workflow: Workflow) -> Workloads:
        """Return the estimates for one workflow, which count its own run so far."""
        runs = workflow.runs
        return WorkflowEstimates(self.estimates, runs) if runs.revision else self.estimates

    def cautious_workload(self, workflow: Workflow, task: Task) -> float:
        return self.estimates.cautious_workload(task, workflow.runs)

    def projected_finish(self, workflow: Workflow, now: float) -> float:
        """Return the end of the workflow's longest path.

        Placed tasks count as their machines' timelines have them, the rest at the fastest speed.
        """
        frontier = workflow.paths.frontier
        unplaced = now - frontier[0][0] / self.fleet.fastest if frontier else now
        placed = self.forecast.horizon(workflow.id, workflow.on_machines, now)
        return max(workflow.arrival, placed, unplaced)

    def lower_bound(self, workflow: Workflow) -> float | None:
        """Return the flowtime that no scheduler can beat, by our estimates."""
        return workflow.critical_path / self.fleet.fastest if self.fleet.by_id else None

    @property
    def typical_span(self) -> float:
        """The mean lower bound of recent workflows: the pool's own unit of time. Never zero."""
        return max(self.arrivals.mean_critical_path / self.fleet.fastest, 1e-30)

    def seconds_of_work_left(self, workflow: Workflow) -> float:
        """Return for how long the workflow's unplaced tasks would fill the pool."""
        paths = workflow.paths
        return self.fleet.seconds_for(paths.unplaced_work, paths.unplaced_extras.items())

    def unplaced_use(self, resource: str) -> float:
        """Return `WorkflowPaths.unplaced_use`, summed over the running workflows."""
        extra = max(0.0, self.unplaced_extras.get(resource, 0.0))
        return extra + self.unplaced_work if resource == SLOTS else extra

    def arrival_rate(self, now: float) -> float:
        """Return how many workflows have lately arrived in a second."""
        recent = self.arrivals.workflows
        # The added span stands for the gap before the oldest arrival, and tames a first burst.
        return len(recent) / (max(0.0, now - recent[0].arrival) + self.typical_span)

    def recent_load(self, now: float) -> float:
        """Return the rate at which work has lately arrived, over the pool's capacity."""
        return self.arrival_rate(now) * self.arrivals.mean_work / self.fleet.capacity

    def validate(self) -> None:
        """Raise AssertionError unless every invariant holds. It reads every running task."""
        self.fleet.validate()
        running = self.running.values()
        for workflow in running:
            workflow.validate()
            assert workflow.status == "running" or workflow.on_machines, "an ended workflow stays"
            assert workflow.id not in self.finished, "a workflow both runs and has ended"
        assert self.review_order.keys() == self.running.keys()
        queued = [task for machine in self.fleet.by_id.values() for task in machine.queue]
        assert {*queued} == {task for each in running for task in each.on_machines}
        assert self.unfinished_tasks == sum(each.unfinished_tasks for each in running)
        assert self.reference_count == sum(each.reference_count for each in running)
        work = sum(each.paths.unplaced_work for each in running)
        assert isclose(self.unplaced_work, work, abs_tol=1e-6 * (1 + self.arrivals.mean_work))
        extras = (each for w in running for each in w.paths.unplaced_extras.items())
        assert self.unplaced_extras == Totals(extras)
        assert self.line.tasks == {t: each for each in running for t in each.tasks if t.offer}
        owners = Owners()
        for workflow in running:
            owner = owners.add_workflow(workflow)
            for task in workflow.on_machines:
                owner.hold(task)
        assert owners.by_name.keys() == self.owners.by_name.keys()
        for name, owner in self.owners.by_name.items():
            assert owner.held == owners.by_name[name].held, name
            assert owner.priorities == owners.by_name[name].priorities, name
        self.forecast.validate(self.now)
