"""An engine that makes one call of `/dispatch` for all that has happened at one instant.

It starts each assignment at once, and raises an error for one that cannot start. So every run is
also a check of the service.
"""

from math import inf

from msgspec import structs

from service.core.commands import Submission
from service.core.errors import SchedulerError
from service.core.reports import Report
from service.core.specs import MachineSpec
from service.core.task import TaskKey
from service.scheduling.filters import can_run
from service.scheduling.requests.asks import Ask
from service.scheduling.requests.calls import Call
from service.simulation.cluster import Job, Room, WorkflowRun
from service.simulation.engines.base import Engine, Offer
from service.simulation.engines.state import describe
from service.simulation.scenario import Arrival, Scenario
from service.simulation.scheduler import Orders, Placement, Scheduler

ENGINE_NAME = "simulator"


class DispatchingEngine(Engine):
    def __init__(self, scenario: Scenario, scheduler: Scheduler) -> None:
        super().__init__(scenario)
        self._scheduler = scheduler
        self._cursor: int | None = None
        # What the next call will say.
        self._machines: list[MachineSpec] = []
        self._submissions: list[Submission] = []
        self._events: list[Report] = []
        self._unoffered: dict[TaskKey, None] = {}
        # The tasks that were offered, and have had no assignment since.
        self._in_line: set[TaskKey] = set()
        # The jobs that were queued during an outage, until their starts are reported.
        self._queued: list[Job] = []

    def _after_event(self, now: float) -> None:
        if not self._connected:
            self._place_unaided(now)

    def _end_instant(self, now: float) -> bool:
        has_news = self._machines or self._submissions or self._events or self._unoffered
        if not self._connected or not (has_news or now >= self._wake_at):
            return False
        ready = [key for key in self._unoffered if key in self._ready]
        call = Call(
            ENGINE_NAME,
            self._cursor,
            "virtual",
            self._machines,
            self._submissions,
            events=self._events,
            ready=[Ask(*key) for key in ready],
            time=now,
        )
        self._in_line.update(ready)
        self._machines, self._submissions, self._events, self._unoffered = [], [], [], {}
        self._act_on(self._scheduler.dispatch(call), now)
        return True

    def _act_on(self, orders: Orders, now: float) -> None:
        self._cursor = orders.cursor
        self._wake_at = inf if orders.ask_again_by is None else orders.ask_again_by
        if self._wake_at <= now:
            raise _fault(f"at {now} it wants to be asked again by {self._wake_at}")
        for placement in orders.placements:
            self._start(placement, now)
        for workflow_id, task_id in orders.place_again:
            if workflow := self._workflows.get(workflow_id):
                self._make_ready(workflow, workflow.dag.positions[task_id])
        # Without one of its tasks, a workflow cannot finish.
        for workflow_id, _ in orders.cancel:
            if (workflow := self._workflows.get(workflow_id)) and not workflow.cancelled:
                self._cancel(workflow, now)

    def _start(self, placement: Placement, now: float) -> None:
        workflow_id, task_id, machine_id, assignment_id, gpus = placement
        key, node = (workflow_id, task_id), self._cluster.nodes[machine_id]
        what = f"at {now} it gives task {task_id!r} of {workflow_id!r} to {machine_id!r}"
        if key not in self._in_line or key not in self._ready:
            raise _fault(f"{what}, and the task is not on offer")
        self._in_line.remove(key)
        job = self._take(key, node, assignment_id, gpus)
        if not (node.takes_work and can_run(job.spec, node.spec)):
            raise _fault(f"{what}, which may not run it")
        if len({*gpus} & {*range(node.spec.gpu_count)}) != job.spec.gpu_count:
            raise _fault(f"{what} with the GPUs {list(gpus)}, and it needs {job.spec.gpu_count}")
        # Jobs wait on a node only if the engine put them there during an outage.
        room = Room(node.spec, [*node.running, *node.waiting]) if node.waiting else node.room
        if not (room.fits(job.spec) and node.can_start(job)):
            raise _fault(f"{what}, where its slots, resources or GPUs are not free")
        self._cluster.start(job, now)
        self._echo_failure(job, now)

    def _on_join(self, machines: list[MachineSpec], now: float) -> None:
        if not self._connected:
            return
        # A call's machines are applied before its events, and each may be listed only once.
        ids = {machine.id for machine in machines}
        if ids & {*(e.machine_id for e in self._events), *(m.id for m in self._machines)}:
            self._end_instant(now)
        self._machines += machines

    def _on_arrival(self, arrival: Arrival) -> None:
        if self._connected:
            self._submissions.append(arrival.submission)

    def _on_ready(self, key: TaskKey, offer: Offer) -> None:
        self._unoffered[key] = None

    def _on_blocked(self, key: TaskKey, now: float) -> None:
        if self._connected and key in self._in_line:
            self._in_line.remove(key)
            self._report(Report("task_reset", now, *key))

    def _on_outage(self, now: float) -> None:
        while self._end_instant(now):
            pass
        self._wake_at = inf

    def _on_reconnection(self, now: float) -> None:
        state = describe(self._cluster, self._workflows.values(), is_open=False)
        self._scheduler.sync(structs.replace(state, engine=ENGINE_NAME), now)
        for key in sorted(self._in_line - self._ready.keys()):
            workflow = self._workflows.get(key[0])
            if workflow and not workflow.cancelled:
                task = workflow.dag.positions[key[1]]
                if task not in workflow.jobs and task not in workflow.results:
                    self._on_blocked(key, now)
        self._in_line.clear()
        self._queued = [job for node in self._cluster.nodes.values() for job in node.waiting]
        self._unoffered = dict.fromkeys(self._ready)

    def _report(self, report: Report) -> None:
        if not self._connected:
            return
        # A queued job starts only when another leaves, which is what a report tells.
        for job in [job for job in self._queued if job.start is not None]:
            self._queued.remove(job)
            ids = job.workflow.id, job.spec.id
            self._events.append(Report("task_started", job.start, *ids, None, job.node.spec.id))
        self._events.append(report)

    def _report_machine(self, report: Report, dropped: list[Job]) -> None:
        self._report(report)
        # Otherwise they are offered when `place_again` lists them.
        if not self._connected:
            super()._report_machine(report, dropped)

    def _report_cancel(self, workflow: WorkflowRun, unstarted: list[Job], now: float) -> None:
        super()._report_cancel(workflow, unstarted, now)
        # These were queued during an outage. The service may presume that they have started.
        for job in unstarted:
            self._report(Report("task_cancelled", now, workflow.id, job.spec.id))


def _fault(what: str) -> SchedulerError:
    return SchedulerError("scheduler_fault", f"the scheduler breaks its promise: {what}")
