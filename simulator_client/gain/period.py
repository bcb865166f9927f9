"""Chooses the part of a history to replay, and says when each of its workflows arrived."""

from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate

from msgspec import structs

from simulator_client.files.histories.history import Run, TaskRecord

DEFAULT_TASKS = 2000
# The work that is under way when the period begins may have this many times its tasks.
_MOST_BACKLOG = 2
# A run without dates is given this many times its summed run time, so that it runs alone.
_ALONE = 100.0


@dataclass
class Workflow:
    run: Run
    # When its first task was submitted, and how long its engine had been at work by then.
    start: float
    lead: float = 0.0
    # None if the record does not tell.
    flowtime: float | None = None
    # False for work from before or after the period, which only competes for the machines.
    is_measured: bool = True


@dataclass
class Period:
    # In order of their starts.
    workflows: list[Workflow]
    assumptions: list[str] = field(default_factory=list)
    # What the mean over its measured workflows is, in words.
    measure: str = "mean flowtime"

    @property
    def measured(self) -> list[Workflow]:
        return [workflow for workflow in self.workflows if workflow.is_measured]

    @property
    def tasks(self) -> list[TaskRecord]:
        return [task for workflow in self.measured for task in workflow.run.tasks]


def submitted(task: TaskRecord) -> float | None:
    return task.start if task.submit is None else task.submit


def choose_period(runs: list[Run], most_tasks: int) -> Period:
    """Return all the runs, or those in the middle of a history that has over `most_tasks`."""
    period = _dated(runs)
    workflows = period.workflows
    totals = [*accumulate(len(workflow.run.tasks) for workflow in workflows)]
    if totals[-1] <= most_tasks:
        return period
    first = bisect_left(totals, (totals[-1] - most_tasks) / 2)
    before = totals[first - 1] if first else 0
    stop = max(first + 1, bisect_left(totals, before + most_tasks + 1))
    chosen = [_first_tasks(workflow, most_tasks) for workflow in workflows[first:stop]]
    begin = chosen[0].start
    end = max(workflow.start + (workflow.flowtime or 0.0) for workflow in chosen)
    backlog = [rest for workflow in workflows[:first] if (rest := _rest_of(workflow, begin))]
    # What was running has its room already, so it goes first.
    backlog.sort(key=lambda workflow: min(task.start or 0.0 for task in workflow.run.tasks))
    later = [workflow for workflow in workflows[stop:] if workflow.start < end]
    earlier, later = _within(backlog, _MOST_BACKLOG * most_tasks), _within(later, most_tasks // 2)
    count = sum(len(workflow.run.tasks) for workflow in chosen)
    period.workflows = [*earlier, *chosen, *later]
    if len(workflows[first].run.tasks) > most_tasks:
        period.measure = f"the time for a workflow's first {count:,} tasks"
        which = "the first of a workflow that has more"
    else:
        period.measure = "mean flowtime in the replayed period"
        which = "from the middle of the history, beside the work that was under way then"
    period.assumptions.append(
        f"Only {count:,} of the {totals[-1]:,} tasks are compared: {which}. --tasks takes more."
    )
    if sum(len(w.run.tasks) for w in earlier) < sum(len(w.run.tasks) for w in backlog):
        period.assumptions.append(
            "Too much was under way to replay all of it, so queues are short."
        )
    return period


def _dated(runs: list[Run]) -> Period:
    workflows, undated = [], []
    for run in runs:
        submits = [time for task in run.tasks if (time := submitted(task)) is not None]
        ends = [task.end for task in run.tasks if task.end is not None]
        if submits and len(ends) == len(run.tasks):
            start = min(submits)
            lead = 0.0 if run.arrival is None else max(0.0, start - run.arrival)
            workflows.append(Workflow(run, start, lead, max(0.0, max(ends) - start) + lead))
        elif run.arrival is not None:
            workflows.append(Workflow(run, run.arrival, flowtime=run.flowtime))
        else:
            undated.append(run)
    period = Period(workflows)
    together = [run for run in undated if run.flowtime is None]
    first = min((workflow.start for workflow in workflows), default=0.0)
    workflows += [Workflow(run, first) for run in together]
    if len(together) > 1:
        period.assumptions.append(f"{len(together):,} workflows have no times, and arrive at once.")
    free_at = max((w.start + _time_alone(w.run) for w in workflows), default=0.0) if undated else 0
    for run in undated:
        if run.flowtime is not None:
            workflows.append(Workflow(run, free_at, flowtime=run.flowtime))
            free_at += _time_alone(run)
    if len(undated) > len(together) and len(workflows) > 1:
        period.assumptions.append("A run that records only its whole duration ran alone.")
    workflows.sort(key=lambda workflow: workflow.start)
    return period


def _time_alone(run: Run) -> float:
    return _ALONE * sum(task.seconds for task in run.tasks) + (run.flowtime or 0.0)


def _with_tasks(workflow: Workflow, tasks: list[TaskRecord], start: float) -> Workflow:
    ends = [task.end for task in tasks if task.end is not None]
    flowtime = max(ends) - start + workflow.lead if ends else None
    return Workflow(structs.replace(workflow.run, tasks=tasks), start, workflow.lead, flowtime)


def _first_tasks(workflow: Workflow, count: int) -> Workflow:
    if len(workflow.run.tasks) <= count:
        return workflow
    tasks = sorted(workflow.run.tasks, key=lambda task: task.start or 0.0)[:count]
    return _with_tasks(workflow, tasks, workflow.start)


def _rest_of(workflow: Workflow, time: float) -> Workflow | None:
    """Return what was left of a workflow at that time."""
    if workflow.start + (workflow.flowtime or 0.0) <= time:
        return None
    tasks = [
        structs.replace(task, submit=time, start=time, runtime=None, workload=None)
        if task.start is not None and task.start < time
        else structs.replace(task)
        for task in workflow.run.tasks
        if task.end is not None and task.end > time
    ]
    return _with_tasks(workflow, tasks, time) if tasks else None


def _within(workflows: list[Workflow], room: int) -> list[Workflow]:
    """Return the first workflows as unmeasured ones, up to so many tasks."""
    kept = []
    for workflow in workflows:
        if room > 0:
            kept.append(_first_tasks(workflow, room))
            kept[-1].is_measured = False
            room -= len(kept[-1].run.tasks)
    return kept
