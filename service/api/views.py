"""The state of a pool, as answers."""

from collections.abc import Iterable, Sequence

from msgspec import structs

from service.api import predictions, usage
from service.api.keys import Caller
from service.api.schemas import answers
from service.core.errors import ConflictError
from service.core.machines import Machine
from service.core.placement import PlacementContext
from service.core.pool import Pool
from service.core.reports import Report
from service.core.resources import SLOTS
from service.core.task import Task
from service.models.records import Progress
from service.models.served import Served
from service.policies.base import Decision
from service.runtime.scheduler import Scheduler
from service.scheduling.cycle import Placed, Step
from service.scheduling.filters import NoMachineFitsError
from service.scheduling.requests.dispatching import Answer
from service.scheduling.requests.reporting import Receipt

_TYPES_SHOWN = _OWNERS_SHOWN = 1000


def assignment(placed: Placed) -> answers.AssignmentOut:
    answer = answers.AssignmentOut(**structs.asdict(placed.assignment))
    if placed.context and placed.decision:
        answer.explanation = _explanation(placed.context, placed.decision)
    return answer


def _explanation(context: PlacementContext, decision: Decision) -> answers.Explanation:
    options = sorted(context.options(), key=lambda option: option.finish)
    tie, spec = decision.tie_break, context.task.spec
    return answers.Explanation(
        estimated_workload=context.task.workload,
        needs={SLOTS: spec.slots, **dict(spec.resources)},
        candidates=[
            answers.CandidateOut(
                machine_id=option.machine.id,
                expected_start=option.start,
                expected_finish=option.finish,
                votes=decision.votes.count(option) if option in decision.scored else None,
                free=context.room_on(option.machine),
            )
            for option in options
        ],
        ruled_out={machine.id: reason for machine, reason in context.ruled_out().items()},
        votes=[option.machine.id for option in decision.votes],
        tie_break=answers.TieBreakOut(
            critics=tie.critics,
            mean_ranks={option.machine.id: rank for option, rank in tie.mean_ranks.items()},
        )
        if tie
        else None,
    )


def batch(result: Step) -> answers.BatchOut:
    return answers.BatchOut(
        assignments=[assignment(placed) for placed in result.placed],
        deferred=[
            answers.DeferredOut(workflow_id=t.workflow_id, task_id=t.id, offer_again_by=time)
            for t, time, *_ in result.deferred
        ],
        unplaceable=[_unplaceable(*each) for each in result.unplaceable],
    )


def dispatched(result: Answer, reports: Sequence[Report] = ()) -> answers.DispatchOut:
    return answers.DispatchOut(
        assignments=[assignment(placed) for placed in result.assignments],
        cursor=result.cursor,
        ask_again_by=result.ask_again_by,
        unplaceable=[_unplaceable(*each) for each in result.unplaceable],
        place_again=[answers.TaskRef(workflow_id=w, task_id=t) for w, t in result.place_again],
        cancel=[answers.TaskRef(workflow_id=w, task_id=t) for w, t in result.cancel],
        ignored=[
            answers.IgnoredEvent(**dict(_event(index, reports[index])), reason=reason)
            for index, reason in enumerate(result.ignored)
            if reason
        ],
    )


def _unplaceable(task: Task, why: ConflictError) -> answers.UnplaceableOut:
    return answers.UnplaceableOut(
        workflow_id=task.workflow_id,
        task_id=task.id,
        code=why.code,
        reasons=why.reasons if isinstance(why, NoMachineFitsError) else {},
        detail=why.detail,
    )


def _event(index: int, report: Report) -> answers.AppliedEvent:
    return answers.AppliedEvent(
        index=index,
        type=report.type,
        workflow_id=report.workflow_id,
        task_id=report.task_id,
        machine_id=report.machine_id,
    )


def references(tasks: Iterable[Task]) -> list[answers.TaskRef]:
    return [answers.TaskRef(workflow_id=task.workflow_id, task_id=task.id) for task in tasks]


def receipt(reports: Sequence[Report], result: Receipt) -> answers.EventsOut:
    answer = answers.EventsOut(applied=[], ignored=[], place_again=references(result.place_again))
    for index, (report, reason) in enumerate(zip(reports, result.ignored, strict=True)):
        event = _event(index, report)
        if reason:
            answer.ignored.append(answers.IgnoredEvent(**dict(event), reason=reason))
        else:
            answer.applied.append(event)
    return answer


def machine(pool: Pool, machine: Machine, now: float) -> answers.MachineOut:
    return answers.MachineOut(
        id=machine.id,
        state=machine.state,
        cordoned=machine.cordoned,
        kind=machine.spec.kind,
        speed=machine.spec.speed,
        estimated_speed=machine.speed,
        observations=pool.estimates.speeds.observations(machine.id),
        slots=machine.spec.slots,
        busy_slots=machine.busy_slots,
        resources=dict(machine.spec.resources),
        free_resources=usage.free_amounts(machine),
        labels=list(machine.spec.labels),
        bandwidth=machine.spec.bandwidth,
        available_until=machine.spec.available_until,
        queued=machine.queue_length,
        free_at=pool.forecast.timeline(machine, now).free_at[-1] if machine.running else None,
        failures_in_a_row=machine.failures_in_a_row,
    )


def machines(pool: Pool, now: float, most: int | None = None) -> list[answers.MachineOut]:
    return [machine(pool, each, now) for each in pool.fleet.machines[:most]]


def pool_names(scheduler: Scheduler, caller: Caller) -> list[str]:
    return sorted(filter(caller.may_use, scheduler.leases.all_pools | {*scheduler.pools.names}))


def settings(name: str, pool: Pool) -> answers.PoolOut:
    return answers.PoolOut(pool=name, clock=pool.clock, shares=pool.owners.weights)


def _parts(served: Served) -> dict[str, answers.PartStatus]:
    return {
        name: answers.PartStatus(
            features=part.profile.architecture.features,
            actors=part.profile.architecture.members,
            learned=part.is_own and served.model.manifest.learned_from is not None,
            falling_back=name in served.overruled,
        )
        for name, part in served.model.parts.items()
    }


def status(
    scheduler: Scheduler,
    name: str,
    caller: Caller,
    most_machines: int | None = None,
    most_types: int = _TYPES_SHOWN,
) -> answers.StatusOut:
    pool = scheduler.pool(name)
    scheduler.require_pool(name)
    learning, finished = scheduler.learning, pool.finished_count
    model_status = None
    served = learning.served.loaded(name) if learning else None
    progress = served.progress if served else Progress()
    if served:
        model_status = answers.ModelStatus(
            version=served.model.version,
            features=served.model.profile.architecture.features,
            actors=served.model.profile.architecture.members,
            parts=_parts(served),
            pinned=served.pinned,
            falling_back=bool(served.overruled),
        )
    learner_status = answers.LearnerStatus(
        mode=scheduler.settings.learner if learning else "off",
        running=learning is not None and learning.learner_running,
        window=served.model.profile.update.window if served else None,
        windows=progress.windows,
        replayed_decisions=progress.replayed_decisions,
        last_window=progress.last_window,
        last_verdict=progress.verdicts[-1] if progress.verdicts else None,
    )
    resources, now = usage.resource_use(pool), scheduler.time_to_show(name)
    prediction = predictions.accuracy(pool.estimates)
    if caller.owner is not None:  # The types' names tell of other teams' work.
        most_types, prediction.worst_types = 0, []
    return answers.StatusOut(
        pool=name,
        pools=pool_names(scheduler, caller),
        store=scheduler.store.kind,
        policy=scheduler.settings.policy,
        clock=pool.clock,
        time=pool.now,
        machines=machines(pool, now, most_machines),
        resources=resources,
        owners=usage.owners(pool, resources, _OWNERS_SHOWN),
        tasks_waiting=len(pool.line),
        workflows=answers.WorkflowCounts(running=len(pool.running), finished=finished),
        assignments=pool.assignment_count,
        flowtime=answers.FlowtimeStatus(
            count=finished,
            mean=pool.total_flowtime / finished if finished else None,
            mean_lower_bound=pool.total_lower_bound / finished if finished else None,
        ),
        estimates=predictions.types(pool, most_types),
        prediction=prediction,
        model=model_status,
        learner=learner_status,
    )
