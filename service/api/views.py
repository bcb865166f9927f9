"""The state of a pool, as answers."""

from service.api import schemas
from service.api.scheduler import Scheduler
from service.core.errors import NotFoundError
from service.core.pool import Pool
from service.core.workflow import Task, Workflow


def machines(pool: Pool) -> list[schemas.MachineOut]:
    return [
        schemas.MachineOut(
            id=machine.id,
            speed=machine.speed,
            queued=machine.queued,
            free_at=machine.free_at if machine.queued else None,
        )
        for machine in pool.fleet.machines
    ]


def workflow(pool: Pool, state: Workflow) -> schemas.WorkflowOut:
    return schemas.WorkflowOut(
        id=state.id,
        status="running" if state.unfinished_tasks else "finished",
        submitted_at=state.arrival,
        flowtime=state.flowtime,
        lower_bound=pool.lower_bound(state),
        tasks=[_task(task) for task in state.tasks],
    )


def _task(task: Task) -> schemas.TaskOut:
    spec, assignment = task.workflow.dag.specs[task.position], task.assignment
    return schemas.TaskOut(
        id=task.id,
        workload=spec.workload,
        type=spec.type,
        parents=list(spec.parents),
        status=task.status,
        assignment_id=assignment.assignment_id if assignment else None,
        machine_id=assignment.machine_id if assignment else None,
        expected_finish=task.finish if task.machine else None,
        finished_at=task.finish if task.finished else None,
    )


def status(scheduler: Scheduler, name: str) -> schemas.StatusOut:
    pool = scheduler.pool(name)
    if name not in (*scheduler.pool_names, schemas.DEFAULT_POOL):
        raise NotFoundError("unknown_pool", f"there is no pool {name!r}; POST /machines makes one")
    learning, finished = scheduler.learning, pool.finished_count
    model_status = None
    learner_status = schemas.LearnerStatus(
        mode="off", running=False, window=None, windows=0, last_window={}
    )
    if learning:
        model = learning.served(name).model
        architecture = model.profile.architecture
        model_status = schemas.ModelStatus(
            version=model.manifest.version,
            features=architecture.features,
            actors=architecture.members,
        )
        learner_status = schemas.LearnerStatus(
            mode=scheduler.settings.learner,
            running=learning.learner_running,
            window=learning.window(model),
            windows=model.windows,
            last_window=model.last_window,
        )
    return schemas.StatusOut(
        pool=name,
        pools=scheduler.pool_names,
        store=scheduler.store.kind,
        policy=scheduler.settings.policy,
        clock=pool.clock,
        time=pool.now,
        machines=machines(pool),
        workflows=schemas.WorkflowCounts(running=len(pool.running), finished=finished),
        assignments=pool.assignment_count,
        flowtime=schemas.FlowtimeStatus(
            count=finished,
            mean=pool.total_flowtime / finished if finished else None,
            mean_lower_bound=pool.total_lower_bound / finished if finished else None,
        ),
        model=model_status,
        learner=learner_status,
    )
