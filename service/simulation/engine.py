"""The discrete-event loop. It plays a workflow engine, and asks a scheduler."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

from msgspec import structs

from service.core.errors import InvalidInputError
from service.core.reports import MACHINE_REPORT_TYPES, Report, TaskReportType
from service.scheduling.filters import can_run
from service.scheduling.requests.asks import Ask
from service.simulation.cluster import Cluster, Job, Node, WorkflowRun
from service.simulation.engine_state import describe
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
from service.simulation.scheduler import Scheduler

_Offer = tuple[WorkflowRun, int]


class _Reconnection(NamedTuple):
    time: float


def run(
    scenario: Scenario, scheduler: Scheduler, on_workflow_done: Callable[[], None] | None = None
) -> Outcome:
    """Run to the end. At equal times an arrival goes first, then a finish, then an incident."""
    return _Engine(scenario, scheduler, on_workflow_done).run()


class _Engine:
    def __init__(
        self, scenario: Scenario, scheduler: Scheduler, on_workflow_done: Callable[[], None] | None
    ) -> None:
        self._scenario = scenario
        self._scheduler = scheduler
        self._on_workflow_done = on_workflow_done
        self._cluster = Cluster(scenario)
        self._workflows: dict[str, WorkflowRun] = {}
        # Ready tasks without a machine, by workflow and task id. All are offered after each step.
        self._ready: dict[tuple[str, str], _Offer] = {}
        self._offer_again_by = inf
        self._connected = True
        self._echoes: dict[_Offer, Report] = {}
        self._outcome = Outcome([None] * len(scenario.arrivals), [], [])

    def run(self) -> Outcome:
        self._scheduler.declare(self._scenario.machines, 0.0)
        arrivals, incidents = list(enumerate(self._scenario.arrivals))[::-1], self._incidents()
        while arrivals or self._workflows:
            next_arrival = arrivals[-1][1].time if arrivals else inf
            next_end = self._cluster.next_end
            next_incident = incidents[-1].time if incidents else inf
            now = min(next_arrival, next_end, next_incident, self._offer_again_by)
            if now == inf:
                workflow_id, task_id = next(iter(self._ready))
                raise InvalidInputError(
                    "no_machine_fits", f"no machine ever fits task {task_id!r} of {workflow_id!r}"
                )
            if now == next_arrival:
                self._arrive(*arrivals.pop())
            elif now == next_end:
                self._end(self._cluster.end_next(), now)
            elif now == next_incident:
                self._handle_incident(incidents.pop(), now)
            self._offer(now)
        return self._outcome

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
        if self._connected and self._scenario.asking != "inline":
            self._scheduler.submit(arrival)
        for task in arrival.dag.roots:
            self._make_ready(workflow, task)

    def _make_ready(self, workflow: WorkflowRun, task: int) -> None:
        is_wanted = task not in workflow.jobs and task not in workflow.results
        if is_wanted and not workflow.blockers[task] and not workflow.cancelled:
            self._ready[workflow.id, workflow.dag.specs[task].id] = (workflow, task)

    def _offer(self, now: float) -> None:
        self._offer_again_by = inf
        if not self._ready:
            return
        if not self._connected:
            self._place_unaided(now)
            return
        asking = self._scenario.asking
        asks = [
            Ask(*ids, workflow.dag.specs[task] if asking == "inline" else None)
            for ids, (workflow, task) in self._ready.items()
        ]
        if asking in ("single", "inline"):
            placements = list(self._scheduler.assign_each(asks, now))
        else:
            placements, again = self._scheduler.assign_batch(asks, now, defer=asking == "defer")
            self._offer_again_by = inf if again is None else again
        for workflow_id, task_id, machine_id, assignment_id in placements:
            offer = self._ready.pop((workflow_id, task_id))
            self._queue(offer, self._cluster.nodes[machine_id], assignment_id, now)
            if echo := self._echoes.pop(offer, None):
                self._report(structs.replace(echo, time=now))

    def _place_unaided(self, now: float) -> None:
        """Put each task on the shortest queue, as an engine that knows no speeds would."""
        nodes = [node for node in self._cluster.nodes.values() if not (node.lost or node.draining)]
        for ids, (workflow, task) in list(self._ready.items()):
            if fitting := [n for n in nodes if can_run(workflow.dag.specs[task], n.spec)]:
                node = min(fitting, key=lambda n: (len(n.running) + len(n.waiting)) / n.spec.slots)
                self._queue(self._ready.pop(ids), node, None, now)

    def _queue(self, offer: _Offer, node: Node, assignment_id: str | None, now: float) -> None:
        workflow, task = offer
        workflow.jobs[task] = job = Job(workflow, task, node, assignment_id)
        self._outcome.placements.append(node.position)
        self._cluster.enqueue(job, now)

    def _report(self, report: Report) -> list[tuple[str, str]]:
        return self._scheduler.report(report) if self._connected else []

    def _end(self, job: Job, now: float) -> None:
        workflow, task, task_id = job.workflow, job.task, job.spec.id
        assert job.start is not None
        self._outcome.attempts.append(
            Attempt(workflow.id, task_id, job.node.spec.id, job.start, now, not job.fails)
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
                self._make_ready(workflow, child)
        self._retire_if_over(workflow, now)

    def _retire_if_over(self, workflow: WorkflowRun, now: float) -> None:
        if workflow.jobs or not (workflow.cancelled or len(workflow.results) == len(workflow.dag)):
            return
        del self._workflows[workflow.id]
        if not workflow.cancelled:
            self._outcome.flowtimes[workflow.number] = now - workflow.arrival.time
            if self._scenario.asking == "inline":
                self._report(Report("workflow_closed", now, workflow.id))
        if self._on_workflow_done:
            self._on_workflow_done()

    def _handle_incident(self, incident: Incident | _Reconnection, now: float) -> None:
        match incident:
            case Join():
                self._cluster.join(incident.machine)
                if self._connected:
                    self._scheduler.declare([incident.machine], now)
            case SpeedChange():
                self._cluster.nodes[incident.machine_id].speed = incident.speed
            case MachineIncident():
                self._change_machine(self._cluster.nodes[incident.machine_id], incident, now)
            case Cancellation() if incident.workflow_id in self._workflows:
                self._cancel(self._workflows[incident.workflow_id], now)
            case LostResult() if incident.workflow_id in self._workflows:
                self._lose_result(self._workflows[incident.workflow_id], incident.task_id, now)
            case Outage():
                self._connected = False
            case _Reconnection():
                self._connected = True
                is_open = self._scenario.asking == "inline"
                self._scheduler.sync(
                    describe(self._cluster, self._workflows.values(), is_open), now
                )

    def _change_machine(self, node: Node, incident: MachineIncident, now: float) -> None:
        if incident.kind == "broken" or incident.kind == "repaired":
            node.broken = incident.kind == "broken"
            return
        node.draining, node.lost = incident.kind == "draining", incident.kind == "lost"
        dropped = [] if node.draining else self._cluster.clear(node)
        listed = self._report(
            Report(MACHINE_REPORT_TYPES[incident.kind], now, machine_id=node.spec.id)
        )
        for job in dropped:
            del job.workflow.jobs[job.task]
            # Relying on the answer makes every run a check of it.
            if not self._connected or (job.workflow.id, job.spec.id) in listed:
                self._make_ready(job.workflow, job.task)
            self._retire_if_over(job.workflow, now)

    def _cancel(self, workflow: WorkflowRun, now: float) -> None:
        workflow.cancelled = True
        self._ready = {ids: offer for ids, offer in self._ready.items() if offer[0] is not workflow}
        unstarted = [job for job in workflow.jobs.values() if job.start is None]
        for job in unstarted:
            job.node.waiting.remove(workflow.jobs.pop(job.task))
        for job in unstarted:
            self._cluster.start_waiting(job.node, now)
        self._report(Report("workflow_cancelled", now, workflow.id, still_running=True))
        self._retire_if_over(workflow, now)

    def _lose_result(self, workflow: WorkflowRun, task_id: str, now: float) -> None:
        task = workflow.dag.positions[task_id]
        result = workflow.results.pop(task, None)
        if result is None:
            return
        for child in workflow.dag.children[task]:
            workflow.blockers[child] += 1
            self._ready.pop((workflow.id, workflow.dag.specs[child].id), None)
        self._report(Report("task_reset", now, workflow.id, task_id, result.assignment_id))
        self._make_ready(workflow, task)
