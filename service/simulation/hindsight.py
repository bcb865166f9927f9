"""A pool's past work as a scenario, with the workloads and speeds that were measured since."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from statistics import fmean, quantiles

from msgspec import structs

from service.core.dag import Dag
from service.core.errors import ConflictError
from service.core.pool import Pool
from service.core.specs import MAX_WORKLOAD, MachineSpec
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.base import Policy
from service.policies.rules import EFT
from service.scheduling.filters import can_run
from service.simulation.in_process import simulate
from service.simulation.scenario import Arrival, Asking, Scenario

_MOST_TASKS = 5000


def machines_as_estimated(pool: Pool) -> list[MachineSpec]:
    return [
        structs.replace(machine.spec, speed=machine.speed, available_until=None)
        for machine in pool.fleet.machines
        if machine.takes_work
    ]


def all_tasks_fit(tasks: Iterable[Task], machines: list[MachineSpec]) -> bool:
    specs = {task.spec.need: task.spec for task in tasks}.values()
    return all(any(can_run(spec, machine) for machine in machines) for spec in specs)


def as_arrival(workflow: Workflow, part: Collection[Task] = ()) -> Arrival:
    """Return the workflow, or a part of it, with the expected workloads and the measured ones."""
    tasks = part or workflow.tasks
    ids = {None, *(task.id for task in tasks)}
    hinted = [
        structs.replace(
            task.spec,
            workload=task.workload,
            parents=tuple(parent for parent in task.spec.parents if parent in ids),
            inputs=tuple(source for source in task.spec.inputs if source.task_id in ids),
        )
        for task in tasks
    ]
    true = [
        structs.replace(spec, workload=min(task.measured_workload or task.workload, MAX_WORKLOAD))
        for spec, task in zip(hinted, tasks, strict=True)
    ]
    terms = workflow.owner, workflow.priority, workflow.deadline
    return Arrival(workflow.arrival, workflow.id, Dag(hinted), Dag(true), *terms)


@dataclass(frozen=True)
class Hindsight:
    """The latest finished workflows, at their real arrival times. It shares no live state."""

    scenario: Scenario
    observed: float
    # What the engine's own delays add to a flowtime, whoever places the tasks.
    engine_seconds: float

    @classmethod
    def of(cls, pool: Pool) -> "Hindsight":
        machines = machines_as_estimated(pool)
        workflows = [
            w
            for w in pool.finished.latest(_MOST_TASKS)
            if w.status == "finished" and not w.cancelled_tasks and all_tasks_fit(w.tasks, machines)
        ]
        if not workflows:
            raise ConflictError(
                "no_finished_workflows",
                f"this pool has no finished workflow of up to {_MOST_TASKS:,} tasks that its "
                "active machines could run; report some, and ask again",
            )
        workflows.sort(key=lambda workflow: workflow.arrival)
        first = workflows[0].arrival
        arrivals = [as_arrival(w).moved_to(w.arrival - first) for w in workflows]
        depths = [
            Dag(structs.replace(spec, workload=1.0) for spec in arrival.dag.specs).critical_path
            for arrival in arrivals
        ]
        dispatched = sum(
            bool(t.assignment and t.assignment.dispatched) for w in workflows for t in w.tasks
        )
        asking: Asking = (
            "dispatch" if 2 * dispatched > sum(len(a.dag) for a in arrivals) else "batch"
        )
        return cls(
            Scenario(machines, arrivals, asking=asking, shares=dict(pool.owners.weights)),
            fmean(workflow.flowtime or 0.0 for workflow in workflows),
            fmean(depths) * _delay_of_a_step(workflows),
        )

    def predicted(self, policy: Policy) -> float:
        """Return the mean flowtime under the policy, or by `/dispatch` if most work used that."""
        return self._mean_flowtime(self.scenario, policy)

    def predicted_eft(self) -> float:
        return self._mean_flowtime(replace(self.scenario, asking="batch"), EFT)

    def _mean_flowtime(self, scenario: Scenario, policy: Policy) -> float:
        outcome = simulate(scenario, policy, learns_estimates=False)
        return outcome.mean_flowtime + self.engine_seconds


def _delay_of_a_step(workflows: list[Workflow]) -> float:
    """Return one of the shortest waits from ready to start, which had no queue in it."""
    waits = [
        max(
            0.0,
            task.start - max((parent.finish for parent in w.parents_of(task)), default=w.arrival),
        )
        for w in workflows
        for task in w.tasks
    ]
    return quantiles(waits, n=10, method="inclusive")[0] if len(waits) > 1 else 0.0
