"""The discrete-event loop, and a workflow engine's own records of its workflows and machines."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from msgspec import structs

from service.core.errors import InvalidInputError, SchedulerError
from service.core.reports import MACHINE_REPORT_TYPES, Report, TaskReportType
from service.core.specs import MachineSpec
from service.core.task import TaskKey
from service.scheduling.filters import can_run
from service.simulation.cluster import Cluster, Job, Node, WorkflowRun
from service.simulation.scenario import (
    Arrival,
    Attempt,
    Cancellation,
    Incident,
    Join,
    LostResult,
    MachineIncident,
    Outage,
    Outcome,
    Scenario,
    SpeedChange,
)

# A ready task: its workflow, and its position there.
Offer = tuple[WorkflowRun, int]


class _Reconnection(NamedTuple):
    time: float


class Engine(ABC):
    """Plays a scenario. A subclass places the ready tasks, and overrides the hooks it needs."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._cluster = Cluster(scenario)
        self._workflows: dict[str, WorkflowRun] = {}
        # Ready tasks without a machine, oldest first.
        self._ready: dict[TaskKey, Offer] = {}
        # Tasks whose parents have ended, each with the time at which the engine will notice.
        self._handovers: deque[tuple[float, Offer]] = deque()
        # When `_after_event` must be called again, even if nothing happens.
        self._wake_at = inf
        self._connected = True
        # For each task that failed, the report to send again once its retry is placed.
        self._echoes: dict[Offer, Report] = {}
        self._outcome = Outcome([None] * len(scenario.arrivals), [], [])
        self._on_workflow_done: Callable[[], None] | None = None

    def run(self, on_workflow_done: Callable[[], None] | None = None) -> Outcome:
        self._on_workflow_done = on_workflow_done
        self._on_join(list(self._scenario.machines), 0.0)
        arrivals, incidents = list(enumerate(self._scenario.arrivals))[::-1], self._incidents()
        now = 0.0
        while True:
            next_arrival = arrivals[-1][1].time if arrivals else inf
            next_end = self._cluster.next_end
            next_incident = incidents[-1].time if incidents else inf
            next_handover = self._handovers[0][0] if self._handovers else inf
            is_over = not (arrivals or self._workflows)
            following = (
                inf if is_over else min(next_arrival, next_end, next_incident, next_handover)
            )
            if following > now and self._end_instant(now):
                continue
            if is_over:
                return self._outcome
            now = min(following, self._wake_at)
            if now == inf:
                raise self._stuck()
            if now == next_arrival:
                self._arrive(*arrivals.pop())
            elif now == next_end:
                self._end(self._cluster.end_next(), now)
            elif now == next_incident:
                self._handle_incident(incidents.pop(), now)
            elif now == next_handover:
                self._make_ready(*self._handovers.popleft()[1])
            self._after_event(now)

    @abstractmethod
    def _after_event(self, now: float) -> None:
        """Called after each arrival, end or incident, and at `_wake_at`."""

    def _end_instant(self, now: float) -> bool:
        """Called when nothing more is due at this time. Return whether anything was done."""
        return False

    def _on_join(self, machines: list[MachineSpec], now: float) -> None:
        """Called just before the machines join, and for the first ones at the start."""
        return

    def _on_arrival(self, arrival: Arrival) -> None:
        return

    def _on_ready(self, key: TaskKey, offer: Offer) -> None:
        return

    def _on_blocked(self, key: TaskKey, now: float) -> None:
        """Called for a task that is no longer ready, since a parent's result is lost."""
        return

    def _on_finished(self, workflow: WorkflowRun, now: float) -> None:
        return

    def _on_outage(self, now: float) -> None:
        """Called just before the scheduler goes out of reach."""
        return

    def _on_reconnection(self, now: float) -> None:
        return

    def _report(self, report: Report) -> None:
        return

    def _report_machine(self, report: Report, dropped: list[Job]) -> None:
        """Report a machine's change, and make ready the jobs that it dropped."""
        for job in dropped:
            self._make_ready(job.workflow, job.task)

    def _report_cancel(self, workflow: WorkflowRun, unstarted: list[Job], now: float) -> None:
        self._report(Report("workflow_cancelled", now, workflow.id, still_running=True))

    def _stuck(self) -> Exception:
        """Return the error for work that is left when nothing more will happen."""
        nodes = [node for node in self._cluster.nodes.values() if node.takes_work]
        for (workflow_id, task_id), (workflow, task) in self._ready.items():
            if not any(can_run(workflow.dag.specs[task], node.spec) for node in nodes):
                return InvalidInputError(
                    "no_machine_fits", f"no machine ever fits task {task_id!r} of {workflow_id!r}"
                )
        return SchedulerError(
            "scheduler_fault",
            f"the scheduler leaves workflow {next(iter(self._workflows))!r} waiting for ever, "
            "though the cluster is idle and has a machine that fits",
        )

    def _incidents(self) -> list[Incident | _Reconnection]:
        """Return the listed incidents and those that they imply, latest first."""
        listed = self._scenario.incidents
        machines = [
            *self._scenario.machines,
            *(i.machine for i in listed if isinstance(i, Join)),
        ]
        incidents: list[Incident | _Reconnection] = [*listed]
        incidents += [_Reconnection(i.until) for i in listed if isinstance(i, Outage)]
        incidents += [
            MachineIncident(machine.available_until, machine.id, "lost")
            for machine in machines
            if machine.available_until is not None
        ]
        return sorted(incidents, key=lambda incident: incident.time)[::-1]

    def _arrive(self, number: int, arrival: Arrival) -> None:
        workflow = self._workflows[arrival.workflow_id] = WorkflowRun(number, arrival)
        self._on_arrival(arrival)
        for task in arrival.dag.roots:
            self._make_ready(workflow, task)

    def _make_ready(self, workflow: WorkflowRun, task: int) -> None:
        is_wanted = task not in workflow.jobs and task not in workflow.results
        if is_wanted and not workflow.blockers[task] and not workflow.cancelled:
            key = workflow.id, workflow.dag.specs[task].id
            if key not in self._ready:
                self._ready[key] = offer = (workflow, task)
                self._on_ready(key, offer)

    def _take(
        self, key: TaskKey, node: Node, assignment_id: str | None, gpus: tuple[int, ...] | None
    ) -> Job:
        """Make a ready task a job for the node. Without `gpus`, it gets the least used devices."""
        workflow, task = self._ready.pop(key)
        if gpus is None:
            gpus = node.least_used_gpus(workflow.dag.specs[task].gpu_count)
        workflow.jobs[task] = job = Job(workflow, task, node, assignment_id, gpus)
        self._outcome.placements.append(node.position)
        return job

    def _echo_failure(self, job: Job, now: float) -> None:
        if self._echoes and (echo := self._echoes.pop((job.workflow, job.task), None)):
            self._report(structs.replace(echo, time=now))

    def _place_unaided(self, now: float) -> None:
        """Put each task on the shortest queue, as an engine that knows no speeds would."""
        nodes = [node for node in self._cluster.nodes.values() if node.takes_work]
        for key, (workflow, task) in list(self._ready.items()):
            if fitting := [n for n in nodes if can_run(workflow.dag.specs[task], n.spec)]:
                node = min(fitting, key=lambda n: (len(n.running) + len(n.waiting)) / n.spec.slots)
                self._cluster.enqueue(self._take(key, node, None, None), now)

    def _end(self, job: Job, now: float) -> None:
        workflow, task, task_id = job.workflow, job.task, job.spec.id
        assert job.start is not None
        self._outcome.attempts.append(
            Attempt(workflow.id, task_id, job.node.spec.id, job.start, now, not job.fails, job.gpus)
        )
        del workflow.jobs[task]
        kind: TaskReportType = "task_failed" if job.fails else "task_finished"
        report = Report(kind, now, workflow.id, task_id, job.assignment_id)
        self._report(report)
        if job.fails:
            self._make_ready(workflow, task)
            if self._scenario.echoes_failures and job.assignment_id:
                self._echoes[workflow, task] = report
        else:
            workflow.results[task] = job
            for child in workflow.dag.children[task]:
                workflow.blockers[child] -= 1
                if not (delay := self._scenario.handover_seconds):
                    self._make_ready(workflow, child)
                elif not workflow.blockers[child]:
                    self._handovers.append((now + delay, (workflow, child)))
        self._retire_if_over(workflow, now)

    def _retire_if_over(self, workflow: WorkflowRun, now: float) -> None:
        if workflow.jobs or not (workflow.cancelled or len(workflow.results) == len(workflow.dag)):
            return
        del self._workflows[workflow.id]
        if not workflow.cancelled:
            self._outcome.flowtimes[workflow.number] = now - workflow.arrival.time
            self._on_finished(workflow, now)
        if self._on_workflow_done:
            self._on_workflow_done()

    def _handle_incident(self, incident: Incident | _Reconnection, now: float) -> None:
        match incident:
            case Join():
                self._on_join([incident.machine], now)
                self._cluster.join(incident.machine)
            case SpeedChange():
                self._cluster.nodes[incident.machine_id].speed = incident.speed
            case MachineIncident():
                self._change_machine(self._cluster.nodes[incident.machine_id], incident, now)
            case Cancellation() if incident.workflow_id in self._workflows:
                self._cancel(self._workflows[incident.workflow_id], now)
            case LostResult() if incident.workflow_id in self._workflows:
                self._lose_result(self._workflows[incident.workflow_id], incident.task_id, now)
            case Outage():
                self._on_outage(now)
                self._connected = False
            case _Reconnection():
                self._connected = True
                self._on_reconnection(now)

    def _change_machine(self, node: Node, incident: MachineIncident, now: float) -> None:
        if incident.kind == "broken" or incident.kind == "repaired":
            node.broken = incident.kind == "broken"
            return
        node.draining, node.lost = incident.kind == "draining", incident.kind == "lost"
        dropped = [] if node.draining else self._cluster.clear(node)
        for job in dropped:
            del job.workflow.jobs[job.task]
        report = Report(MACHINE_REPORT_TYPES[incident.kind], now, machine_id=node.spec.id)
        self._report_machine(report, dropped)
        for workflow in dict.fromkeys(job.workflow for job in dropped):
            self._retire_if_over(workflow, now)

    def _cancel(self, workflow: WorkflowRun, now: float) -> None:
        workflow.cancelled = True
        self._ready = {key: offer for key, offer in self._ready.items() if offer[0] is not workflow}
        unstarted = [job for job in workflow.jobs.values() if job.start is None]
        for job in unstarted:
            job.node.waiting.remove(workflow.jobs.pop(job.task))
        for job in unstarted:
            self._cluster.start_waiting(job.node, now)
        self._report_cancel(workflow, unstarted, now)
        self._retire_if_over(workflow, now)

    def _lose_result(self, workflow: WorkflowRun, task_id: str, now: float) -> None:
        task = workflow.dag.positions[task_id]
        result = workflow.results.pop(task, None)
        if result is None:
            return
        for child in workflow.dag.children[task]:
            workflow.blockers[child] += 1
            key = workflow.id, workflow.dag.specs[child].id
            if self._ready.pop(key, None):
                self._on_blocked(key, now)
        self._report(Report("task_reset", now, workflow.id, task_id, result.assignment_id))
        self._make_ready(workflow, task)
