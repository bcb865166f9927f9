"""The recorded schedule and the simulated ones in one form, and where their time went."""

from statistics import fmean
from typing import NamedTuple

from service.core.dag import Dag
from service.simulation.scenario import Outcome
from simulator_client.gain.model import Model


class Span(NamedTuple):
    """One attempt, on the scenario's clock."""

    machine: str
    type: str
    submit: float
    start: float
    end: float


class Breakdown(NamedTuple):
    """The parts of a flowtime, along the chain of tasks that ended last."""

    running: float
    waiting: float
    starting: float
    engine: float


# For each of the period's workflows, the spans in the order of its tasks.
Schedule = list[list[Span]]


def recorded_schedule(model: Model) -> Schedule | None:
    """Return the schedule in the record, if that has every task's times."""
    origin, schedule = model.period.workflows[0].start, []
    known = {machine.id for machine in model.cluster.machines}
    for workflow, arrival in zip(model.period.workflows, model.scenario.arrivals, strict=True):
        tasks, spans = workflow.run.tasks, []
        for task, parents in zip(tasks, arrival.dag.parents, strict=True):
            if task.start is None or task.end is None:
                return None
            ready = max((tasks[parent].end or 0.0 for parent in parents), default=workflow.start)
            submit = min(ready if task.submit is None else task.submit, task.start)
            machine = task.machine if task.machine and task.machine in known else "not recorded"
            times = (time - origin for time in (submit, task.start, task.end))
            spans.append(Span(machine, task.type, *times))
        schedule.append(spans)
    return schedule


def simulated_schedule(model: Model, outcome: Outcome) -> Schedule:
    attempts = {(each.workflow_id, each.task_id): each for each in outcome.attempts}
    schedule = []
    for arrival in model.scenario.arrivals:
        own = [attempts[arrival.workflow_id, spec.id] for spec in arrival.dag.specs]
        spans = []
        for spec, attempt, parents in zip(arrival.dag.specs, own, arrival.dag.parents, strict=True):
            ready = [own[parent].end + model.delays.handover for parent in parents]
            submit, start = max(ready, default=arrival.time), attempt.start + model.delays.startup
            spans.append(Span(attempt.machine_id, spec.type or "", submit, start, attempt.end))
        schedule.append(spans)
    return schedule


def breakdown(model: Model, schedule: Schedule) -> Breakdown:
    """Return the mean parts of the measured workflows' flowtimes."""
    each = zip(model.period.workflows, model.scenario.arrivals, schedule, strict=True)
    parts = [
        _parts(spans, arrival.dag, arrival.time - workflow.lead, model.delays.startup)
        for workflow, arrival, spans in each
        if workflow.is_measured
    ]
    return Breakdown(*map(fmean, zip(*parts, strict=True)))


def _parts(spans: list[Span], dag: Dag, arrival: float, startup: float) -> Breakdown:
    running = waiting = starting = 0.0
    task: int | None = max(range(len(spans)), key=lambda each: spans[each].end)
    finish = spans[task or 0].end
    while task is not None:
        span = spans[task]
        wait = max(0.0, span.start - span.submit)
        running += span.end - span.start
        starting += min(wait, startup)
        waiting += wait - min(wait, startup)
        task = max(dag.parents[task], key=lambda parent: spans[parent].end, default=None)
    return Breakdown(
        running, waiting, starting, max(0.0, finish - arrival - running - waiting - starting)
    )
