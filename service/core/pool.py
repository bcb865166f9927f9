"""The one state machine: the server, the simulator, the trainer and recovery all apply it."""

from collections import deque
from math import exp, inf, log
from statistics import median_low
from typing import NamedTuple

from msgspec import structs

from service.core import events
from service.core.archive import Archive
from service.core.clocks import ClockOffsets
from service.core.errors import NotFoundError
from service.core.fleet import Fleet
from service.core.forecast.estimates import Estimates
from service.core.history import Flowtime, History, Run
from service.core.machines import Machine
from service.core.task import Task
from service.core.workflow import Workflow

# Workflows that have ended are forgotten, oldest first, once they hold more tasks than this.
FINISHED_TASKS_KEPT = 200_000
ARRIVALS_REMEMBERED = 32
OUTLIER_RATIO = 300


class PastArrival(NamedTuple):
    """What is remembered of an ended workflow's arrival, after a restart."""

    id: str
    arrival: float
    critical_path: float
    total_work: float


class Pool:
    """One set of machines and the workflows on them.

    `apply` never refuses: `commands` and `reports` check a request and turn it into events first.
    """

    def __init__(
        self, finished_tasks_kept: int = FINISHED_TASKS_KEPT, learns_estimates: bool = True
    ) -> None:
        self.clock: events.Clock | None = None
        self.clock_offsets = ClockOffsets()
        self.now = 0.0
        self.first_arrival: float | None = None
        self.estimates = Estimates(learns_estimates)
        self.fleet = Fleet(self.estimates)
        # A workflow stays in `running` for as long as any of its tasks holds a machine.
        self.running: dict[str, Workflow] = {}
        self.finished = Archive(finished_tasks_kept)
        self.history = History()
        self.unplaced_work = 0.0
        # Sums over `running`, which the pool's limits apply to.
        self.unfinished_tasks = self.reference_count = 0
        self.assignment_count = 0
        self.finished_count = 0
        self.total_flowtime = 0.0
        self.total_lower_bound = 0.0
        self.arrivals: deque[Workflow | PastArrival] = deque(maxlen=ARRIVALS_REMEMBERED)
        # How far the mean of their spans is above the geometric mean, as a share of that.
        self.span_inequality = 0.0
        self._recent_work = 0.0
        self._recent_critical_path = 0.0

    def find(self, workflow_id: str) -> Workflow | None:
        return self.running.get(workflow_id) or self.finished.get(workflow_id)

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
        """The tasks that the machine's loss or restart took off it, and that still need another."""
        tasks = (
            workflow.by_id.get(task_id)
            for workflow_id, task_id in self.fleet.displaced_from(machine_id)
            if (workflow := self.running.get(workflow_id))
        )
        # One that was never withdrawn is of a later workflow, which has the same id.
        return [task for task in tasks if task and not task.placed and task.withdrawn_at > -inf]

    def lower_bound(self, workflow: Workflow) -> float | None:
        """The flowtime that no scheduler can beat, by our estimates."""
        return workflow.critical_path / self.fleet.fastest if self.fleet.by_id else None

    @property
    def typical_span(self) -> float:
        """The mean lower bound of recent workflows: the pool's own unit of time. Never zero."""
        return max(self._recent_critical_path / self.fleet.fastest, 1e-30)

    def arrival_rate(self, now: float) -> float:
        """Recently arriving workflows a second."""
        # The added span stands for the gap before the oldest arrival, and tames a first burst.
        seconds = max(0.0, now - self.arrivals[0].arrival) + self.typical_span
        return len(self.arrivals) / seconds

    def recent_load(self, now: float) -> float:
        """Recently arriving work over the pool's capacity."""
        return self.arrival_rate(now) * self._recent_work / self.fleet.capacity

    def apply(self, event: events.Event) -> Workflow | None:
        """Change the state. Return the workflow that this event finished for the first time."""
        fastest, finished = self.fleet.fastest, None
        if isinstance(event, events.TaskAssigned):
            self._assign(event)
        elif isinstance(event, events.ClockAdjusted):
            self._adjust_clock(event)
        elif isinstance(event, events.MachinesDeclared):
            # Its time does not count: an engine that gives times may leave this one out.
            self.clock = event.clock
            self.fleet.declare(event.machines, event.time, self.now)
        else:
            self.now = max(self.now, event.time)
            if isinstance(event, events.MachineChanged):
                self._change_machine(event)
            elif isinstance(event, events.WorkflowSubmitted):
                self._submit(event)
            else:
                finished = self._apply_to_workflow(event)
        if self.fleet.fastest != fastest:
            for workflow in self.running.values():
                workflow.horizon.forget()
        return finished

    def add_running(self, workflow: Workflow) -> None:
        self.running[workflow.id] = workflow
        self._count(workflow, 1)

    def _count(self, workflow: Workflow, sign: int) -> None:
        self.unfinished_tasks += sign * workflow.unfinished_tasks
        self.reference_count += sign * workflow.reference_count

    def _adjust_clock(self, event: events.ClockAdjusted) -> None:
        self.clock_offsets = ClockOffsets(event.engine_offset, event.service_offset)
        for workflow in self.running.values() if event.arrival_shift else ():
            workflow.shift_arrival(event.arrival_shift)

    def _submit(self, event: events.WorkflowSubmitted) -> None:
        # A journal written under a shorter retention may reuse an id that is still kept here.
        if event.workflow_id in self.finished:
            self.finished.discard(event.workflow_id)
        workflow, event.built = event.built or Workflow.of(event, self.estimates), None
        self.add_running(workflow)
        self.unplaced_work += workflow.unplaced_work
        if self.first_arrival is None:
            self.first_arrival = event.time
        self.arrivals.append(workflow)
        self._sum_arrivals()

    def _assign(self, event: events.TaskAssigned) -> None:
        """Nothing is measured again here, since the expected finish has just been promised."""
        self.now = max(self.now, event.time)
        workflow = self.running.get(event.workflow_id) or self._revive(event.workflow_id)
        workflow.quiet_until = max(workflow.quiet_until, event.time, event.expected_finish)
        task, machine = workflow.by_id[event.task_id], self.fleet.by_id[event.machine_id]
        task.assignment, task.defer_deadline = event, None
        self._enqueue(task, machine)
        self.assignment_count += 1
        machine.last_tried = self.assignment_count
        unplaced_work = workflow.unplaced_work
        workflow.settle(task, self.fleet.fastest)
        self.unplaced_work = max(0.0, self.unplaced_work + workflow.unplaced_work - unplaced_work)

    def _apply_to_workflow(
        self, event: events.TasksAdded | events.WorkflowChanged | events.TaskNews
    ) -> Workflow | None:
        workflow = self.running.get(event.workflow_id) or self._revive(event.workflow_id)
        workflow.quiet_until = max(workflow.quiet_until, event.time)
        unplaced_work = workflow.unplaced_work
        self._count(workflow, -1)
        if isinstance(event, events.TasksAdded):
            self.fleet.look_at(self.now)
            workflow.open, workflow.lapsed = workflow.open or workflow.lapsed, False
            workflow.add(event.dag, self.estimates)
        elif isinstance(event, events.WorkflowChanged):
            self._change_workflow(workflow, event)
        else:
            self._apply_to_task(workflow.by_id[event.task_id], event)
        self._count(workflow, 1)
        added = len(event.dag) if isinstance(event, events.TasksAdded) else 0
        if measured := workflow.keep_measured(self.estimates, added):
            self._sum_arrivals()
            for machine in {task.machine for task in measured if task.machine}:
                machine.replan(self.now)
        self.unplaced_work = max(0.0, self.unplaced_work + workflow.unplaced_work - unplaced_work)
        return self._retire_if_over(workflow)

    def _apply_to_task(self, task: Task, event: events.TaskNews) -> None:
        workflow = task.workflow
        if isinstance(event, events.TaskFinished):
            self._finish(task, event)
        elif isinstance(event, events.TaskStopped):
            self._stop(task, event)
        elif isinstance(event, events.TaskSeen):
            self._move(task, event)
        elif isinstance(event, events.TaskRevised):
            task.spec = structs.replace(task.spec, candidates=event.candidates, inputs=event.inputs)
        else:
            task.defer_deadline = event.deadline
            workflow.quiet_until = max(workflow.quiet_until, event.deadline)
        workflow.settle(task, self.fleet.fastest)

    def _enqueue(self, task: Task, machine: Machine) -> None:
        task.transfer_seconds = self.fleet.transfer_seconds(task, machine)
        machine.enqueue(task, self.now)

    def _move(self, task: Task, event: events.TaskSeen) -> None:
        machine = self.fleet.by_id[event.machine_id]
        if task.machine is not machine:
            if task.machine:
                task.machine.release(task, event.time)
            self._enqueue(task, machine)
        if event.started:
            machine.mark_started(task, event.time, self.now)
        task.workflow.horizon.forget()
        task.workflow.quiet_until = max(task.workflow.quiet_until, task.finish)

    def _finish(self, task: Task, event: events.TaskFinished) -> None:
        held, start = task.machine, event.started_at
        machine = self.fleet.by_id.get(event.machine_id) if event.machine_id else held
        if held:
            if start is None and machine is held and held.is_running(task):
                start = task.start
            held.release(task, event.time)
        task.outcome, task.finish = "finished", event.time
        task.ran_on = machine.id if machine else event.machine_id
        task.start = event.time - (event.run_time or 0.0) if start is None else start
        task.workflow.last_finish = max(task.workflow.last_finish, event.time)
        if task.ran_on:
            self.history.runs.append(Run.of(task, task.ran_on))
        if machine is None:
            return
        self.fleet.set_failures(machine, 0)
        seconds = event.run_time
        if seconds is None and start is not None and event.timed:
            transfer = self.fleet.transfer_seconds(task, machine)
            # Where moving the inputs took most of the time, the rest says little about speed.
            if event.time - start > 2 * transfer:
                seconds = event.time - start - transfer
        if seconds:
            task.measured_workload = seconds * machine.speed
            if changed := self.estimates.observe(task.spec, machine.id, seconds):
                self.fleet.follow_speeds(changed, self.now)

    def _stop(self, task: Task, event: events.TaskStopped) -> None:
        machine = self.fleet.by_id.get(event.machine_id) if event.machine_id else task.machine
        if event.reason == "cancelled":
            if event.still_running and machine and machine.state != "lost" and not task.machine:
                self._enqueue(task, machine)
            self._cancel(task, event.time, event.still_running)
            return
        if task.machine:
            task.machine.release(task, event.time)
        task.workflow.horizon.forget()
        if event.reason == "withdrawn":
            task.withdrawn_at = max(task.withdrawn_at, event.time)
            return
        task.workflow.cancelled_tasks -= task.outcome == "cancelled"
        task.outcome = task.assignment = task.ran_on = None
        task.voided_at = max(task.voided_at, event.time)
        if event.reason == "failed" and machine:
            # A task that has failed before may be at fault itself.
            self.fleet.set_failures(machine, machine.failures_in_a_row + (not task.failed_on))
            task.failed_on += (machine.id,)

    def _cancel(self, task: Task, time: float, still_running: bool) -> None:
        if task.machine and not still_running:
            task.machine.release(task, time)
        if task.outcome is None:
            task.workflow.cancelled_tasks += 1
            task.workflow.last_finish = max(task.workflow.last_finish, time)
        task.outcome = "cancelled"
        task.workflow.horizon.forget()

    def _change_workflow(self, workflow: Workflow, event: events.WorkflowChanged) -> None:
        if event.change != "cancelled" and event.change != "abandoned":
            workflow.open, workflow.lapsed = event.change == "opened", event.change == "lapsed"
            return
        workflow.ended = workflow.ended or event.change
        running = {
            t for t in workflow.on_machines.values() if t.machine and t.machine.is_running(t)
        }
        for task in workflow.tasks:
            if event.change == "cancelled" and task.outcome != "finished":
                self._cancel(task, event.time, event.still_running and task in running)
            elif task.machine:
                task.machine.release(task, event.time)
            workflow.settle(task, self.fleet.fastest)
        workflow.horizon.forget()

    def _change_machine(self, event: events.MachineChanged) -> None:
        machine = self.fleet.by_id[event.machine_id]
        before = machine.state
        # A loss that is reported after the machine came back costs only its old queue.
        if event.time >= machine.state_since:
            machine.state = "active" if event.change == "restarted" else event.change
            machine.state_since = event.time
        if event.change != "draining":
            machine.cleared_at = event.time
            dropped = [
                t for t in machine.queue if machine.state == "lost" or t.queued_at <= event.time
            ]
            machine.displaced = [task.key for task in (*self.displaced_from(machine.id), *dropped)]
            self.fleet.set_failures(machine, 0)
            for task in reversed(dropped):
                stop = events.TaskStopped(event.time, task.workflow.id, task.id, "withdrawn")
                self._apply_to_workflow(stop)
            machine.replan(self.now)
        self.fleet.follow_state(machine, before, self.now)

    def _retire_if_over(self, workflow: Workflow) -> Workflow | None:
        if workflow.on_machines or workflow.status == "running":
            return None
        self.finished.add(workflow.id, self.running.pop(workflow.id))
        self._count(workflow, -1)
        # With nothing running, this drops the rounding error of the sum.
        self.unplaced_work = self.unplaced_work - workflow.unplaced_work if self.running else 0.0
        flowtime = workflow.flowtime
        if flowtime is None:
            return None
        # A workflow that ran again counts once, with its latest flowtime.
        earlier, workflow.counted = workflow.counted, (flowtime, self.lower_bound(workflow) or 0.0)
        self.finished_count += earlier is None
        self.total_flowtime += workflow.counted[0] - (earlier[0] if earlier else 0.0)
        self.total_lower_bound += workflow.counted[1] - (earlier[1] if earlier else 0.0)
        if earlier:
            return None
        self.history.flowtimes.append(Flowtime(workflow.last_finish, *workflow.counted))
        return workflow

    def _revive(self, workflow_id: str) -> Workflow:
        workflow = self.finished.take(workflow_id)
        self.add_running(workflow)
        if workflow.ended == "abandoned":
            workflow.ended = None
        workflow.horizon.forget()
        self.unplaced_work += workflow.unplaced_work
        return workflow

    def _sum_arrivals(self) -> None:
        # One freak, such as a mistake of units, must not set the scale for all the others.
        usual = median_low(workflow.critical_path for workflow in self.arrivals)
        arrivals = [
            w for w in self.arrivals if not usual or w.critical_path <= OUTLIER_RATIO * usual
        ]
        paths = [workflow.critical_path for workflow in arrivals]
        self._recent_work = sum(workflow.total_work for workflow in arrivals) / len(arrivals)
        self._recent_critical_path = mean = sum(paths) / len(paths)
        logs = [log(max(path / mean, 1 / OUTLIER_RATIO)) for path in paths] if mean else [0.0]
        self.span_inequality = exp(-sum(logs) / len(logs)) - 1
