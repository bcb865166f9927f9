"""What an operator should look at: deadlines, work that cannot go on, and machines."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import get_args

from service.api.expected_finishes import ExpectedFinishes
from service.api.keys import Caller
from service.api.machine_views import MachineViews
from service.api.schemas.operators import AttentionOut, ProblemKind, ProblemOut
from service.core.durations import duration_in_words
from service.core.pool import Pool
from service.core.workflow import Workflow
from service.runtime.scheduler import Scheduler
from service.scheduling.filters import first_suitable
from service.scheduling.stalls import Stalls
from service.scheduling.waiting_for import Explainer

_SHOWN_OF_A_KIND = 10
# A machine that was lost earlier is only in the list of machines.
_LOST_SECONDS = 86_400.0


def attention(scheduler: Scheduler, name: str, caller: Caller) -> AttentionOut:
    pool, finishes = scheduler.pool(name), ExpectedFinishes(scheduler, name)
    presence, now = scheduler.pools.get(name).presence, finishes.now
    workflows = [w for w in pool.running.values() if caller.may_see(w.owner)]
    machines = MachineViews(scheduler, name, caller)
    explainer = Explainer(pool, scheduler.policy(name), presence, now, caller.owner)
    by_kind: defaultdict[ProblemKind, list[ProblemOut]] = defaultdict(list)
    unplaceable = list(_unplaceable(pool, workflows, finishes, explainer))
    for problem in (
        *_deadlines(workflows, finishes),
        *unplaceable,
        *_silent_engines(workflows, finishes.stalls, {each.workflow_id for each in unplaceable}),
        *_model(scheduler, name),
        *(
            problem
            for machine in pool.fleet.by_id.values()
            if machine.state != "lost" or now - machine.state_since < _LOST_SECONDS
            for problem in machines.problems(machine)
        ),
    ):
        by_kind[problem.kind].append(problem)
    kinds = [kind for kind in get_args(ProblemKind) if kind in by_kind]
    return AttentionOut(
        now=now,
        counts={kind: len(by_kind[kind]) for kind in kinds},
        problems=[problem for kind in kinds for problem in by_kind[kind][:_SHOWN_OF_A_KIND]],
    )


def _deadlines(workflows: list[Workflow], finishes: ExpectedFinishes) -> Iterator[ProblemOut]:
    due = [(w.deadline, w) for w in workflows if w.deadline is not None and w.status == "running"]
    for deadline, workflow in sorted(due, key=lambda pair: pair[0]):
        expected, times, status, _ = finishes.of(workflow)
        if status == "missed":
            detail = f"its deadline passed {duration_in_words(finishes.now - deadline)} ago"
            yield ProblemOut(kind="deadline_missed", detail=detail, workflow_id=workflow.id)
        elif status == "at_risk":
            if expected is None or times is None:
                outlook = "it cannot finish on these machines"
            elif expected > deadline:
                outlook = f"it is expected to finish {duration_in_words(expected - deadline)} late"
            elif times[1] <= deadline:
                outlook = "it waits for its engine"
            else:
                outlook = f"it could finish up to {duration_in_words(times[1] - deadline)} late"
            detail = f"it is due in {duration_in_words(deadline - finishes.now)}, and {outlook}"
            yield ProblemOut(kind="deadline_at_risk", detail=detail, workflow_id=workflow.id)


def _unplaceable(
    pool: Pool, workflows: list[Workflow], finishes: ExpectedFinishes, explainer: Explainer
) -> Iterator[ProblemOut]:
    """Yield the workflows with a task, in the line or yet to come, that no machine can have."""
    table = pool.forecast.table(finishes.now)
    tasks = pool.line.unplaceable(partial(first_suitable, table))
    counts = Counter(task.workflow_id for task in tasks)
    examples = {t.workflow_id: t for t in sorted(tasks, key=lambda task: -task.position)}
    shown = 0
    for workflow in workflows:
        finish, task = finishes.simulated(workflow), examples.get(workflow.id)
        if task is None and finish and finish.blocked_at is not None:
            task = workflow.tasks[finish.blocked_at]
        if task is None:
            continue
        detail, shown = f"its task {task.id!r} is not expected to get a machine", shown + 1
        if shown <= _SHOWN_OF_A_KIND and (refusal := explainer.refusal(workflow, task)):
            others = counts[workflow.id] - 1
            detail = refusal.detail + f" ({others:,} more tasks have no machine)" * (others > 0)
        yield ProblemOut(kind="unplaceable", detail=detail, workflow_id=workflow.id)


def _silent_engines(
    workflows: list[Workflow], stalls: Stalls, unplaceable: set[str | None]
) -> Iterator[ProblemOut]:
    """Yield the workflows that wait for their engines, to start or stop tasks."""
    for workflow in workflows:
        if workflow.status != "running" and stalls.has_silent_engine(workflow):
            problem = "has stopped calling, so its cancelled tasks keep their room"
        elif stalls.has_lost_its_turn(workflow):
            problem = "has stopped calling, so its tasks cannot start"
        # A refused request leaves no trace, so that engine may well have asked.
        elif (seconds := stalls.seconds_unasked(workflow)) and workflow.id not in unplaceable:
            problem = f"has asked for none of its ready tasks for {duration_in_words(seconds)}"
        else:
            continue
        engine = f"its engine {workflow.engine!r}" if workflow.engine else "its engine"
        yield ProblemOut(
            kind="silent_engine", detail=f"{engine} {problem}", workflow_id=workflow.id
        )


def _model(scheduler: Scheduler, name: str) -> Iterator[ProblemOut]:
    if scheduler.learning and (served := scheduler.learning.served.loaded(name)).overruled:
        detail = f"model version {served.model.version} loses to a rule, which answers in its place"
        yield ProblemOut(kind="model", detail=detail)
