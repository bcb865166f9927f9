"""Turns a period of a history into a scenario, in which the scheduler is told no run time."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from msgspec import structs

from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.resources import GPU, MEMORY, resources_from
from service.core.specs import MAX_WORKLOAD, TaskSpec
from service.scheduling.filters import can_run
from service.simulation.scenario import Arrival, Outcome, Scenario
from simulator_client.files.histories.edges import infer_parents
from simulator_client.files.histories.history import History, Placer, Run, TaskRecord
from simulator_client.gain.cluster import Cluster
from simulator_client.gain.delays import Delays, measure_delays
from simulator_client.gain.period import Period, Workflow
from simulator_client.gain.workloads import workloads_of

# The baseline that is nearest to each way of placing tasks, and what it does.
TODAY: dict[Placer, tuple[str, str]] = {
    "kubernetes": ("spread", "oldest first, on the emptiest node with room, as Kubernetes does"),
    "batch": ("easy-backfill", "oldest first, with backfill, as a batch system does"),
    "queue": ("spread", "oldest first, on the emptiest machine with room, as a plain queue does"),
}


@dataclass
class Model:
    """A period as a scenario. The scenario's arrivals are the period's workflows, in order."""

    period: Period
    cluster: Cluster
    delays: Delays
    baseline: str
    scenario: Scenario
    inferred_edges: int
    assumptions: list[str]

    @property
    def recorded(self) -> float | None:
        """The mean flowtime in the record, if it has every workflow's."""
        times = [workflow.flowtime for workflow in self.period.measured]
        return None if None in times else fmean(time or 0.0 for time in times)

    def mean_flowtime(self, scenario: Scenario, outcome: Outcome) -> float:
        """Return the mean over the measured workflows, and over any copies that were added."""
        workflows = self.period.workflows
        return fmean(
            (flowtime or 0.0) + workflow.lead
            for arrival, flowtime in zip(scenario.arrivals, outcome.flowtimes, strict=True)
            if (workflow := workflows[number_of(arrival.workflow_id)]).is_measured
        )


def number_of(workflow_id: str) -> int:
    """Return the workflow's place in the period. A copy's id has a `+` after its original's."""
    return int(workflow_id.partition("+")[0])


def build_model(
    history: History, period: Period, cluster: Cluster, delays: Delays | None = None
) -> Model:
    """Infer the edges that the period lacks, measure its delays unless given, and build it."""
    runs = [workflow.run for workflow in period.workflows]
    inferred = sum(map(infer_parents, runs))
    if delays is None:
        delays = measure_delays([workflow.run for workflow in period.measured], cluster.recorded)
    builder, origin = _Builder(cluster), period.workflows[0].start
    workloads = iter(workloads_of([task for run in runs for task in run.tasks], cluster.machines))
    arrivals = [
        builder.arrival(number, each, origin, [*islice(workloads, len(each.run.tasks))])
        for number, each in enumerate(period.workflows)
    ]
    scenario = Scenario(
        [structs.replace(m, speed=None, available_until=None) for m in cluster.machines],
        arrivals,
        {machine.id: machine.speed or 1.0 for machine in cluster.machines},
        asking="dispatch",
        handover_seconds=delays.handover,
        startup_seconds=delays.startup,
    )
    baseline, what_it_does = TODAY[history.placer]
    assumptions = [*period.assumptions, *cluster.assumptions, *builder.assumptions(runs)]
    if inferred:
        assumptions.append(
            f"The record has no dependencies. They are inferred ({inferred:,}) from what had "
            "ended when each task was submitted, and from its tag. Doubtful ones are kept, which "
            "may hide a gain."
        )
    if any(delays):
        assumptions.append(
            f"The engine takes {delays.handover:.1f} s to submit a task once it is ready, and a "
            f"task holds its room for {delays.startup:.1f} s before it starts, under any scheduler."
        )
    assumptions.append(f"Today's scheduling is taken to be `{baseline}`: {what_it_does}.")
    return Model(period, cluster, delays, baseline, scenario, inferred, assumptions)


def attempt_ids(run: Run) -> list[str]:
    """Return an id for each attempt. A task's last attempt has the task's own."""
    left = Counter(task.id for task in run.tasks)
    ids = []
    for task in run.tasks:
        left[task.id] -= 1
        ids.append(f"{task.id}\nretried {left[task.id]}" if left[task.id] else task.id)
    return ids


class _Builder:
    """Builds workflows whose tasks ask only for what some machine has."""

    def __init__(self, cluster: Cluster) -> None:
        self._machines = machines = cluster.machines
        self._has = {name for machine in machines for name, _ in machine.resources}
        self._has_cores = any(machine.slots > 1 for machine in machines)
        self._labels = {label for machine in machines for label in machine.labels}
        self._ignored: dict[str, None] = {}
        self._fitting: set[object] = set()

    def arrival(
        self, number: int, workflow: Workflow, origin: float, workloads: list[float]
    ) -> Arrival:
        run, ids = workflow.run, attempt_ids(workflow.run)
        known, specs = {*ids}, []
        earlier: dict[str, str] = {}
        for task, attempt in zip(run.tasks, ids, strict=True):
            parents = [earlier[task.id]] if task.id in earlier else task.parents or ()
            earlier[task.id] = attempt
            specs.append(self._spec(task, attempt, tuple(p for p in parents if p in known), run))
        truth = Dag(
            structs.replace(spec, workload=min(workload, MAX_WORKLOAD))
            for spec, workload in zip(specs, workloads, strict=True)
        )
        return Arrival(workflow.start - origin, str(number), Dag(specs), truth, run.owner)

    def _spec(self, task: TaskRecord, attempt: str, parents: tuple[str, ...], run: Run) -> TaskSpec:
        amounts = {MEMORY: round(task.memory or 0.0), GPU: task.gpus}
        ignored = [name for name in amounts if amounts[name] and name not in self._has]
        ignored += ["cores"] * ((task.cores or 1) > 1 and not self._has_cores)
        ignored += [f"the label {label!r}" for label in task.labels if label not in self._labels]
        self._ignored |= dict.fromkeys(ignored)
        spec = TaskSpec(
            attempt,
            None,
            task.type or None,
            parents,
            task.cores or 1 if self._has_cores else 1,
            tuple(label for label in task.labels if label in self._labels),
            resources=resources_from({n: amounts[n] for n in amounts if n in self._has}),
            size=task.size,
        )
        if spec.need not in self._fitting:
            if not any(can_run(spec, machine) for machine in self._machines):
                needs = ", ".join(f"{n:,.0f} of {name}" for name, n in spec.resources)
                raise InvalidInputError(
                    "no_machine_fits",
                    f"no machine fits the task {task.id!r} of {run.id!r}, which has "
                    f"{spec.slots} cores{needs and ', '}{needs}"
                    f"{''.join(f', the label {label}' for label in spec.labels)}; "
                    "give --machines with one that does",
                )
            self._fitting.add(spec.need)
        return spec

    def assumptions(self, runs: list[Run]) -> list[str]:
        tasks = [task for run in runs for task in run.tasks]
        found = []
        if self._ignored:
            ignored = ", ".join([*self._ignored][:5])
            found.append(f"Requests that no machine declares are ignored: {ignored}.")
        if any(task.start is not None for task in tasks) and all(t.submit is None for t in tasks):
            found.append(
                "The record has no times of submission, so a wait for room may look like a "
                "dependency or a late arrival."
            )
        if all(task.cores is None for task in tasks):
            found.append("The record has no cores, so each task takes one.")
        if all(task.memory is None for task in tasks):
            found.append(
                "The record does not say what memory was asked for, so memory is no limit."
            )
        if failed := sum(task.failed for task in tasks):
            found.append(f"Failed attempts ({failed:,}) take their recorded time again.")
        return found
