"""An engine that reports each event at once, and asks `/assign` or `/assign/batch` after it."""

from math import inf

from service.core.reports import Report
from service.core.specs import MachineSpec
from service.scheduling.requests.asks import Ask
from service.simulation.cluster import Job, WorkflowRun
from service.simulation.engines.base import Engine
from service.simulation.engines.state import describe
from service.simulation.scenario import Arrival, Scenario
from service.simulation.scheduler import Scheduler


class AskingEngine(Engine):
    def __init__(self, scenario: Scenario, scheduler: Scheduler) -> None:
        super().__init__(scenario)
        self._scheduler = scheduler
        self._is_inline = scenario.asking == "inline"

    def _after_event(self, now: float) -> None:
        self._wake_at = inf
        if not self._ready:
            return
        if not self._connected:
            self._place_unaided(now)
            return
        asking = self._scenario.asking
        asks = [
            Ask(*key, workflow.dag.specs[task] if self._is_inline else None)
            for key, (workflow, task) in self._ready.items()
        ]
        if asking in ("single", "inline"):
            placements = list(self._scheduler.assign_each(asks, now))
        else:
            placements, again = self._scheduler.assign_batch(asks, now, defer=asking == "defer")
            self._wake_at = inf if again is None else again
        for workflow_id, task_id, machine_id, assignment_id, gpus in placements:
            node = self._cluster.nodes[machine_id]
            job = self._take((workflow_id, task_id), node, assignment_id, gpus)
            self._cluster.enqueue(job, now)
            self._echo_failure(job, now)

    def _on_join(self, machines: list[MachineSpec], now: float) -> None:
        if self._connected:
            self._scheduler.declare(machines, now)

    def _on_arrival(self, arrival: Arrival) -> None:
        if self._connected and not self._is_inline:
            self._scheduler.submit(arrival)

    def _on_finished(self, workflow: WorkflowRun, now: float) -> None:
        if self._is_inline:
            self._report(Report("workflow_closed", now, workflow.id))

    def _on_reconnection(self, now: float) -> None:
        state = describe(self._cluster, self._workflows.values(), self._is_inline)
        self._scheduler.sync(state, now)

    def _report(self, report: Report) -> None:
        if self._connected:
            self._scheduler.report(report)

    def _report_machine(self, report: Report, dropped: list[Job]) -> None:
        if self._connected:
            # Relying on the answer makes every run a check of it.
            listed = set(self._scheduler.report(report))
            dropped = [job for job in dropped if (job.workflow.id, job.spec.id) in listed]
        super()._report_machine(report, dropped)
