"""The one state machine: the server, the simulator, the trainer and recovery all apply it."""

from collections import Counter
from collections.abc import Iterable
from math import inf, isclose

from msgspec import structs

from service.core import events
from service.core.archive import Archive, Packer
from service.core.clocks import ClockOffsets
from service.core.errors import NotFoundError
from service.core.fleet import Fleet
from service.core.forecast.arrivals import PastArrival, RecentArrivals
from service.core.forecast.cache import Forecast
from service.core.forecast.estimates import Estimates
from service.core.history import Flowtime, History, Run
from service.core.line.waiting import WaitingLine
from service.core.machines import Machine
from service.core.notices import Notices, notice_stands
from service.core.owners import Owners
from service.core.task import Offer, Task
from service.core.workflow import Workflow

# Workflows that have ended are forgotten, oldest first, once they hold more tasks than this.
FINISHED_TASKS_KEPT = 200_000
# These do not move the pool's time. An engine that gives times may leave a declaration's out.
_UNDATED = (
    events.ClockAdjusted,
    events.MachinesDeclared,
    events.SharesSet,
    events.CancelsConfirmed,
)


class Pool:
    """One set of machines and the workflows on them. Only `apply` changes it.

    `apply` never refuses: `commands` and `reports` check a request and turn it into events first.
    """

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
        self.unfinished_tasks = self.reference_count = 0
        self.assignment_count = self.finished_count = 0
        self.total_flowtime = self.total_lower_bound = 0.0
        self.estimates = Estimates(learns_estimates)
        self.arrivals = RecentArrivals()
        self.forecast = Forecast(self.fleet)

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

    def busy_workflows_of(self, engine: str) -> set[Workflow]:
        """Return the engine's workflows that have a task in the line or on a machine."""
        on_machines = (workflow for workflow in self.running.values() if workflow.on_machines)
        return {each for each in (*on_machines, *self.line.tasks.values()) if each.engine == engine}

    def displaced_from(self, machine_id: str) -> list[Task]:
        """Return the tasks that the machine's loss or restart took off it, and that need one."""
        tasks = (
            workflow.by_id.get(task_id)
            for workflow_id, task_id in self.fleet.displaced_from(machine_id)
            if (workflow := self.running.get(workflow_id))
        )
        # One that was never withdrawn is of a later workflow, which has the same id.
        return [task for task in tasks if task and not task.placed and task.withdrawn_at > -inf]

    def input_sizes(self, workflow: Workflow, task: Task) -> dict[Machine | None, float]:
        """Return the bytes that the task reads, by the machine that has them. None is outside."""
        sizes: dict[Machine | None, float] = {}
        for source in task.spec.inputs:
            holder_id = source.machine_id
            if source.task_id is not None:
                parent = workflow.by_id[source.task_id]
                holder_id = parent.machine_id or parent.ran_on
            holder = self.fleet.by_id.get(holder_id or "")
            sizes[holder] = sizes.get(holder, 0.0) + source.size
        return sizes

    def transfer_seconds(self, workflow: Workflow, task: Task, machine: Machine) -> float:
        """Return how long the task's inputs take to reach the machine, one after another."""
        if not task.spec.inputs:
            return 0.0
        return sum(
            machine.spec.seconds_to_fetch(size, holder.spec if holder else None)
            for holder, size in self.input_sizes(workflow, task).items()
        )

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
        queued = [task for machine in self.fleet.by_id.values() for task in machine.queue]
        assert {*queued} == {task for each in running for task in each.on_machines}
        assert self.unfinished_tasks == sum(each.unfinished_tasks for each in running)
        assert self.reference_count == sum(each.reference_count for each in running)
        work = sum(each.paths.unplaced_work for each in running)
        assert isclose(self.unplaced_work, work, abs_tol=1e-6 * (1 + self.arrivals.mean_work))
        assert self.line.tasks == {t: each for each in running for t in each.tasks if t.offer}
        owners = Owners()
        for workflow in running:
            owner = owners.add_workflow(workflow.owner)
            for task in workflow.on_machines:
                owner.hold(task)
        assert owners.by_name.keys() == self.owners.by_name.keys()
        for name, owner in self.owners.by_name.items():
            assert +Counter(owner.held) == +Counter(owners.by_name[name].held), name
            assert owner.running_workflows == owners.by_name[name].running_workflows, name
        self.forecast.validate(self.now)

    def apply(self, event: events.Event, built: Workflow | None = None) -> Workflow | None:
        """Change the state. Return the workflow that this event finished for the first time.

        `built` is a submission's `Workflow.of`, if that slow step was done ahead.
        """
        if not isinstance(event, _UNDATED):
            self.now = max(self.now, event.time)
        match event:
            case events.TaskAssigned():
                self._assign(event)
            case events.TaskFinished():
                return self._apply_to_workflow(event)
            case events.ClockAdjusted():
                self._adjust_clock(event)
            case events.MachinesDeclared():
                self._declare(event)
            case events.MachineChanged():
                self._change_machine(event)
            case events.CordonChanged():
                self.fleet.set_cordon(event.machine_id, event.cordoned, event.time)
            case events.SharesSet():
                self.owners.weights = event.weights
            case events.EngineHeard():
                for workflow in self.busy_workflows_of(event.engine):
                    workflow.quiet_until = max(workflow.quiet_until, event.time)
            case events.CancelsConfirmed():
                for key in event.tasks:
                    self.notices.drop(key)
            case events.WorkflowSubmitted():
                self._submit(built or Workflow.of(event, self.estimates))
            case _:
                return self._apply_to_workflow(event)
        return None

    def add_running(self, workflow: Workflow) -> None:
        self.running[workflow.id] = workflow
        self.unplaced_work += workflow.paths.unplaced_work
        self._count(workflow, 1)
        owner = self.owners.add_workflow(workflow.owner)
        for task in workflow.on_machines:
            owner.hold(task)

    def _count(self, workflow: Workflow, sign: int) -> None:
        self.unfinished_tasks += sign * workflow.unfinished_tasks
        self.reference_count += sign * workflow.reference_count

    def _adjust_clock(self, event: events.ClockAdjusted) -> None:
        self.clock_offsets = ClockOffsets(event.engine_offset, event.service_offset)
        for workflow in self.running.values() if event.arrival_shift else ():
            workflow.shift_arrival(event.arrival_shift)
            self.line.note_changed(workflow)

    def _declare(self, event: events.MachinesDeclared) -> None:
        self.clock = event.clock
        for spec in event.machines:
            self.fleet.declare(spec, event.time)
        self.estimates.declare(event.machines)
        self._update_speeds(spec.id for spec in event.machines)

    def _update_speeds(self, machine_ids: Iterable[str]) -> None:
        for machine_id in machine_ids:
            self.fleet.set_speed(self.fleet.by_id[machine_id], self.estimates.speed(machine_id))

    def _change_machine(self, event: events.MachineChanged) -> None:
        machine = self.fleet.by_id[event.machine_id]
        state, since, cleared_at = machine.state, machine.state_since, machine.cleared_at
        # A loss that is reported after the machine came back costs only its old queue.
        if event.time >= since:
            state, since = "active" if event.change == "restarted" else event.change, event.time
        if event.change != "draining":
            cleared_at = event.time
            dropped = [t for t in machine.queue if state == "lost" or t.queued_at <= event.time]
            machine.displaced = [task.key for task in (*self.displaced_from(machine.id), *dropped)]
            self.fleet.set_failures(machine, 0)
            for task in reversed(dropped):
                self._apply_to_workflow(events.TaskStopped(event.time, *task.key, "withdrawn"))
        self.fleet.set_state(machine, state, since, cleared_at)
        self._update_speeds([machine.id])
        if forgotten := self.fleet.drop_oldest_lost():
            self.estimates.forget(forgotten)

    def _submit(self, workflow: Workflow) -> None:
        # A journal written under a shorter retention may reuse an id that is still kept here.
        if workflow.id in self.finished:
            self.finished.discard(workflow.id)
            self.notices.drop_workflow(workflow.id)
        self.add_running(workflow)
        if self.first_arrival is None:
            self.first_arrival = workflow.arrival
        self.arrivals.workflows.append(workflow)
        self.arrivals.update_means()

    def _assign(self, event: events.TaskAssigned) -> None:
        """Queue the task. Paths are not measured again, as its finish has just been promised."""
        workflow = self.running.get(event.workflow_id) or self._revive(event.workflow_id)
        workflow.quiet_until = max(workflow.quiet_until, event.time, event.expected_finish)
        task, machine = workflow.by_id[event.task_id], self.fleet.by_id[event.machine_id]
        task.assignment, task.defer_deadline = event, None
        self._enqueue(workflow, task, machine, event.gpus)
        self.assignment_count += 1
        machine.last_tried = self.assignment_count
        self.owners.by_name[workflow.owner].count_assignment(task, self.assignment_count)
        if event.dispatched and workflow.engine is not None:
            self.notices.post(workflow.engine, "assignment", task.key)
        before = workflow.paths.unplaced_work
        self._update_counts(workflow, task)
        self.unplaced_work = max(0.0, self.unplaced_work + workflow.paths.unplaced_work - before)

    def _apply_to_workflow(self, event: events.WorkflowEvent | events.TaskEvent) -> Workflow | None:
        workflow = self.running.get(event.workflow_id) or self._revive(event.workflow_id)
        workflow.quiet_until = max(workflow.quiet_until, event.time)
        before = workflow.paths.unplaced_work
        self._count(workflow, -1)
        if isinstance(event, events.TasksAdded):
            self._add_tasks(workflow, event)
        elif isinstance(event, events.WorkflowChanged):
            self._change_workflow(workflow, event)
        elif isinstance(event, events.TasksOffered):
            self._offer(workflow, event)
        elif isinstance(event, events.WorkflowAmended):
            workflow.priority, workflow.deadline = event.priority, event.deadline
            workflow.amended_at = event.time
        else:
            self._apply_to_task(workflow, workflow.by_id[event.task_id], event)
        self._count(workflow, 1)
        added = len(event.dag) if isinstance(event, events.TasksAdded) else 0
        if measured := workflow.paths.remeasure_if_due(self.estimates, added):
            self.arrivals.update_means()
            self.fleet.note_changed(measured)
        if workflow.engine is not None:
            self.line.note_changed(workflow, measured)
        self.unplaced_work = max(0.0, self.unplaced_work + workflow.paths.unplaced_work - before)
        return self._retire_if_over(workflow)

    def _add_tasks(self, workflow: Workflow, event: events.TasksAdded) -> None:
        workflow.open, workflow.lapsed = workflow.open or workflow.lapsed, False
        for task in workflow.add(event.dag, self.estimates):
            for parent in workflow.parents_of(task):
                if parent.placed:
                    task.parents_finish_at = max(
                        task.parents_finish_at, self.forecast.finish(parent, self.now)
                    )

    def _offer(self, workflow: Workflow, event: events.TasksOffered) -> None:
        workflow.engine = event.engine
        for task in map(workflow.by_id.__getitem__, event.task_ids):
            since = task.offer.time if task.offer else event.time
            self.line.join(workflow, task, Offer(since, event.priority))
            self.notices.drop(task.key)

    def _change_workflow(self, workflow: Workflow, event: events.WorkflowChanged) -> None:
        if event.change != "cancelled" and event.change != "abandoned":
            workflow.open, workflow.lapsed = event.change == "opened", event.change == "lapsed"
            return
        workflow.ended = workflow.ended or event.change
        # An engine that has not heard of the cancel also starts the tasks that are queued.
        running = {t for t in workflow.on_machines if event.by_operator or self.fleet.is_running(t)}
        for task in workflow.tasks:
            if event.change == "cancelled" and task.outcome != "finished":
                self._cancel(workflow, task, event, event.still_running and task in running)
            else:
                self.fleet.release(task, event.time)
                if task.offer:
                    self._ask_for_again(workflow, task)
            self._update_counts(workflow, task)

    def _apply_to_task(self, workflow: Workflow, task: Task, event: events.TaskEvent) -> None:
        match event:
            case events.TaskFinished():
                self._finish(workflow, task, event)
            case events.TaskStopped():
                self._stop(workflow, task, event)
            case events.TaskSeen():
                self._move(workflow, task, event)
            case events.TaskRevised(candidates=candidates, inputs=inputs):
                task.spec = structs.replace(task.spec, candidates=candidates, inputs=inputs)
                self.line.note_changed(workflow, [task])
            case events.TaskDeferred():
                task.defer_deadline = event.deadline
                workflow.quiet_until = max(workflow.quiet_until, event.deadline)
        self._update_counts(workflow, task)

    def _update_counts(self, workflow: Workflow, task: Task) -> None:
        """Update the workflow's sums. A newly placed task tells when its children can start."""
        was_placed = task.placed
        if (task in workflow.on_machines) != (task.machine_id is not None):
            self.owners.by_name[workflow.owner].hold(task, 1 if task.machine_id else -1)
        workflow.update_counts(task)
        if workflow.engine is not None:
            self._update_line_and_notices(workflow, task)
        if task.placed and not was_placed and task.children:
            finish = self.forecast.finish(task, self.now)
            for child in workflow.children_of(task):
                if finish > child.parents_finish_at:
                    child.parents_finish_at = finish

    def _update_line_and_notices(self, workflow: Workflow, task: Task) -> None:
        if task.placed:
            self.line.leave(task)
        self.line.note_changed(workflow)
        if (kind := self.notices.kind_of(task.key)) and not notice_stands(kind, task):
            self.notices.drop(task.key)

    def _ask_for_again(self, workflow: Workflow, task: Task) -> None:
        """Tell the workflow's engine that the pool no longer has the task waiting or placed."""
        if workflow.engine is not None and not task.outcome:
            self.line.leave(task)
            self.notices.post(workflow.engine, "place_again", task.key)

    def _enqueue(
        self, workflow: Workflow, task: Task, machine: Machine, gpus: tuple[int, ...] | None = None
    ) -> None:
        if gpus is None:
            count = task.spec.gpu_count
            gpus = machine.least_used_gpus(count) if count else ()
        task.gpus = gpus
        task.transfer_seconds = self.transfer_seconds(workflow, task, machine)
        self.fleet.enqueue(task, machine, self.now)

    def _move(self, workflow: Workflow, task: Task, event: events.TaskSeen) -> None:
        machine = self.fleet.by_id[event.machine_id]
        if task.machine_id != machine.id or event.gpus not in (None, task.gpus):
            self.fleet.release(task, event.time)
            self._enqueue(workflow, task, machine, event.gpus)
        if event.started:
            self.fleet.mark_started(task, machine, event.time)
        workflow.quiet_until = max(workflow.quiet_until, self.forecast.finish(task, self.now))

    def _finish(self, workflow: Workflow, task: Task, event: events.TaskFinished) -> None:
        ran_on, start = event.machine_id or task.machine_id, event.started_at
        if start is None and ran_on == task.machine_id and self.fleet.is_running(task):
            start = task.start
        self.fleet.release(task, event.time)
        task.outcome, task.finish, task.ran_on = "finished", event.time, ran_on
        task.start = event.time - (event.run_time or 0.0) if start is None else start
        workflow.last_finish = max(workflow.last_finish, event.time)
        if ran_on:
            self.history.runs.append(Run(ran_on, *task.key, task.start, task.finish))
        machine = self.fleet.by_id.get(ran_on or "")
        if machine is None:
            return
        self.fleet.set_failures(machine, 0)
        seconds = event.run_time
        if seconds is None and start is not None and event.timed:
            transfer = self.transfer_seconds(workflow, task, machine)
            # Where moving the inputs took most of the time, the rest says little about speed.
            if event.time - start > 2 * transfer:
                seconds = event.time - start - transfer
        if seconds:
            task.measured_workload = seconds * machine.speed
            self._update_speeds(self.estimates.observe(task.spec, machine.id, seconds))

    def _stop(self, workflow: Workflow, task: Task, event: events.TaskStopped) -> None:
        machine = self.fleet.by_id.get(event.machine_id or task.machine_id or "")
        if event.reason == "cancelled":
            if event.still_running and machine and machine.state != "lost" and not task.machine_id:
                self._enqueue(workflow, task, machine)
            self._cancel(workflow, task, event, event.still_running)
            return
        self.fleet.release(task, event.time)
        if event.reason == "withdrawn":
            task.withdrawn_at = max(task.withdrawn_at, event.time)
            self._ask_for_again(workflow, task)
            return
        self.line.leave(task)
        workflow.cancelled_tasks -= task.outcome == "cancelled"
        task.outcome = task.assignment = task.ran_on = None
        task.voided_at = max(task.voided_at, event.time)
        if event.reason == "failed" and machine:
            # A task that has failed before may be at fault itself.
            self.fleet.set_failures(machine, machine.failures_in_a_row + (not task.failed_on))
            task.failed_on += (machine.id,)

    def _cancel(
        self,
        workflow: Workflow,
        task: Task,
        event: events.WorkflowChanged | events.TaskStopped,
        still_running: bool,
    ) -> None:
        time = event.time
        if workflow.engine is not None:
            kind = self.notices.kind_of(task.key)
            if not event.by_operator:
                self.notices.drop(task.key)
            elif kind != "cancel" and (kind or task.offer or task.machine_id):
                self.notices.post(workflow.engine, "cancel", task.key)
        if not still_running:
            self.fleet.release(task, time)
        if task.outcome is None:
            workflow.cancelled_tasks += 1
            workflow.last_finish = max(workflow.last_finish, time)
        task.outcome = "cancelled"
        self.fleet.note_changed([task])

    def _retire_if_over(self, workflow: Workflow) -> Workflow | None:
        """Archive a workflow that has ended. Return it if it has finished for the first time."""
        if workflow.on_machines or workflow.status == "running":
            return None
        for forgotten in self.finished.add(workflow.id, self.running.pop(workflow.id)):
            self.notices.drop_workflow(forgotten)
        self.owners.remove_workflow(workflow.owner)
        self.arrivals.replace(PastArrival.of(workflow))
        self._count(workflow, -1)
        self.unplaced_work -= workflow.paths.unplaced_work
        if not self.running:
            self.unplaced_work = 0.0  # This drops the rounding error of the sum.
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
        self.arrivals.replace(workflow)
        if workflow.ended == "abandoned":
            workflow.ended = None
        return workflow
