"""The one state machine: the server, the simulator, the trainer and recovery all apply it."""

from service.core import events, lineage, task_changes
from service.core.clocks import ClockOffsets
from service.core.forecast.arrivals import PastArrival
from service.core.history import Flowtime
from service.core.run_so_far import catch_up_runs, update_runs_if_due
from service.core.state import PoolState
from service.core.task import Offer
from service.core.workflow import Workflow

# These do not move the pool's time. An engine that gives times may leave a declaration's out.
_UNDATED = (
    events.ClockAdjusted,
    events.MachinesDeclared,
    events.SharesSet,
    events.RunTimesTaught,
    events.CancelsConfirmed,
)
# The pool's estimates move with most completions, so a quiet workflow follows them only at times.
_REVIEWS_PER_MEASURING = 8


class Pool(PoolState):
    """One set of machines and the workflows on them. Only `apply` changes it.

    `apply` never refuses: `commands` and `reports` check a request and turn it into events first.
    """

    def apply(self, event: events.Event, built: Workflow | None = None) -> Workflow | None:
        """Change the state. Return the workflow that this event finished for the first time.

        `built` is a submission's `Workflow.of`, if that slow step was done ahead.
        """
        if not isinstance(event, _UNDATED):
            self.now = max(self.now, event.time)
        match event:
            case events.TaskAssigned():
                self._assign(event)
            case events.TaskFinished() | events.TasksOffered():
                finished = self._apply_to_workflow(event)
                self._review_next(event.time)
                return finished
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
            case events.RunTimesTaught():
                self.estimates.teach(event.tasks)
            case events.EngineHeard():
                for workflow in self.line.workflows_of(event.engine):
                    workflow.quiet_until = max(workflow.quiet_until, event.time)
            case events.CancelsConfirmed():
                for key in event.tasks:
                    self.notices.drop(key)
            case events.WorkflowSubmitted():
                # An engine's call reports what has finished only after its submissions.
                if event.engine is None:
                    self._review_next(event.time)
                self._submit(built or Workflow.of(event, self.estimates))
            case _:
                return self._apply_to_workflow(event)
        return None

    def add_running(self, workflow: Workflow) -> None:
        self.running[workflow.id] = workflow
        self.review_order[workflow.id] = None
        self.unplaced_work += workflow.paths.unplaced_work
        self._count(workflow, 1)
        owner = self.owners.add_workflow(workflow)
        for task in workflow.on_machines:
            owner.hold(task)

    def _count(self, workflow: Workflow, sign: int) -> None:
        self.unfinished_tasks += sign * workflow.unfinished_tasks
        self.reference_count += sign * workflow.reference_count
        if extras := workflow.paths.unplaced_extras:
            self.unplaced_extras.add(extras.items(), sign)

    def _adjust_clock(self, event: events.ClockAdjusted) -> None:
        self.clock_offsets = ClockOffsets(event.engine_offset, event.service_offset)
        for workflow in self.running.values() if event.arrival_shift else ():
            workflow.shift_arrival(event.arrival_shift)
            self.line.note_changed(workflow)

    def _declare(self, event: events.MachinesDeclared) -> None:
        self.clock = event.clock
        for spec in event.machines:
            self.fleet.declare(spec, event.time)
        self.estimates.speeds.declare(event.machines)
        task_changes.update_speeds(self, [spec.id for spec in event.machines])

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
        task_changes.update_speeds(self, [machine.id])
        if forgotten := self.fleet.drop_oldest_lost():
            self.estimates.speeds.forget(forgotten)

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
        task_changes.enqueue(self, workflow, task, machine, event.gpus)
        self.assignment_count += 1
        machine.last_tried = self.assignment_count
        self.owners.by_name[workflow.owner].count_assignment(task, self.assignment_count)
        if event.dispatched and workflow.engine is not None:
            self.notices.post(workflow.engine, "assignment", task.key)
        before = workflow.paths.unplaced_work
        self._count(workflow, -1)
        task_changes.update_counts(self, workflow, task)
        self._count(workflow, 1)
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
            self.owners.by_name[workflow.owner].change_priority(workflow.priority, event.priority)
            workflow.priority, workflow.deadline = event.priority, event.deadline
            workflow.amended_at = event.time
        else:
            task_changes.apply_to_task(self, workflow, workflow.by_id[event.task_id], event)
        if isinstance(event, events.TaskFinished | events.TaskStopped) and self.estimates.learning:
            update_runs_if_due(self, workflow, event.time)
        self._remeasure(
            workflow, before, len(event.dag) if isinstance(event, events.TasksAdded) else 0
        )
        return self._retire_if_over(workflow)

    def _review_next(self, time: float) -> None:
        """Update one workflow's estimates, in turn. One whose tasks are late sends no events."""
        if not (self.review_order and self.estimates.learning):
            return
        workflow = self.running[next(iter(self.review_order))]
        self.review_order.move_to_end(workflow.id)
        revision, paths = workflow.runs.revision, workflow.paths
        update_runs_if_due(self, workflow, time)
        if paths.measured_with == self.estimates.revision + workflow.runs.revision:
            return
        if workflow.runs.revision == revision and paths.changes < _REVIEWS_PER_MEASURING:
            paths.changes += 1
            return
        self._count(workflow, -1)
        self._remeasure(workflow, paths.unplaced_work)

    def _remeasure(self, workflow: Workflow, unplaced_before: float, added: int = 0) -> None:
        """Measure a workflow's paths if that is due, and count it in the pool's sums again."""
        paths = workflow.paths
        catch_up_runs(self, workflow)
        if measured := paths.remeasure_if_due(self.estimates_of(workflow), added):
            self.arrivals.update_means()
            self.fleet.note_changed(measured)
        self._count(workflow, 1)
        if workflow.engine is not None:
            self.line.note_changed(workflow, measured)
        self.unplaced_work = max(0.0, self.unplaced_work + paths.unplaced_work - unplaced_before)

    def _add_tasks(self, workflow: Workflow, event: events.TasksAdded) -> None:
        workflow.open, workflow.lapsed = workflow.open or workflow.lapsed, False
        added = workflow.add(event.dag, self.estimates_of(workflow))
        lineage.inherit_sizes(self, workflow, added)
        for task in added:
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
            task.offered_at = since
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
                still_running = event.still_running and task in running
                task_changes.cancel(self, workflow, task, event, still_running)
            else:
                if task.machine_id or task.offer:
                    task_changes.note_ending(self, task, event.time, "withdrawn")
                task_changes.take_off(self, task, event.time)
                if task.offer:
                    task_changes.ask_for_again(self, workflow, task)
            task_changes.update_counts(self, workflow, task)

    def _retire_if_over(self, workflow: Workflow) -> Workflow | None:
        """Archive a workflow that has ended. Return it if it has finished for the first time."""
        if workflow.on_machines or workflow.status == "running":
            return None
        del self.review_order[workflow.id]
        if not workflow.lapsed:
            workflow.runs.by_type.clear()
        for forgotten in self.finished.add(workflow.id, self.running.pop(workflow.id)):
            self.notices.drop_workflow(forgotten)
        self.owners.remove_workflow(workflow)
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
