"""All that the executor reads from Airflow's database, and all that it writes there."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any, TypeVar
from uuid import UUID

from airflow.api.common.mark_tasks import set_dag_run_state_to_failed
from airflow.configuration import conf
from airflow.exceptions import NotMapped
from airflow.jobs.job import Job
from airflow.models import DagRun as RunModel
from airflow.models import Log, TaskInstance
from airflow.models.dagbag import DBDagBag
from airflow.models.expandinput import NotFullyPopulated
from airflow.task.priority_strategy import get_airflow_priority_weight_strategies
from airflow.utils.session import create_session
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import State
from sqlalchemy import func, select, tuple_, update

from raise_client._engines.airflow_dags import Dag, DagRun, Instance, InstanceKey, Operator

_Item = TypeVar("_Item")
_INSTANCES = select(*(getattr(TaskInstance, name) for name in Instance._fields))
_RUNS = select(*(getattr(RunModel, name) for name in DagRun._fields))
_ITEMS_A_QUERY = 200


def oldest_live_scheduler() -> int | None:
    """Return the job id of the scheduler that has run longest, among those with a heartbeat."""
    silence = timedelta(seconds=conf.getint("scheduler", "scheduler_health_check_threshold"))
    query = select(func.min(Job.id)).where(
        Job.job_type == "SchedulerJob",
        Job.state == "running",
        Job.latest_heartbeat > datetime.now(UTC) - silence,
    )
    return _rows(query)[0][0]  # type: ignore[no-any-return]


def running_runs() -> list[DagRun]:
    return [DagRun(*row) for row in _rows(_RUNS.where(RunModel.state == "running"))]


def read_runs(names: Collection[tuple[str, str]]) -> dict[tuple[str, str], DagRun]:
    """Return the runs with these DAG ids and run ids."""
    name = tuple_(RunModel.dag_id, RunModel.run_id)
    rows = (row for part in _parts(names) for row in _rows(_RUNS.where(name.in_(part))))
    return {(row.dag_id, row.run_id): DagRun(*row) for row in rows}


def instances_of(run: DagRun) -> dict[InstanceKey, Instance]:
    return _instances(TaskInstance.dag_id == run.dag_id, TaskInstance.run_id == run.run_id)


def read_instances(keys: Collection[InstanceKey]) -> dict[InstanceKey, Instance]:
    found: dict[InstanceKey, Instance] = {}
    for part in _parts(keys):
        found |= _instances(TaskInstance.filter_for_tis(part))
    return found


@lru_cache(maxsize=256)
def read_dag(version_id: UUID | None) -> Dag:
    """Return a version of a DAG, which has no tasks if Airflow has lost it."""
    with create_session() as session:
        dag = version_id and DBDagBag(load_op_links=False).get_dag(version_id, session=session)
        return Dag({task.task_id: _operator(task) for task in dag.tasks} if dag else {})


@contextmanager
def instances_of_other_schedulers(job_id: int) -> Iterator[Sequence[Any]]:
    """Yield, as locked models, the queued and running instances that are not this scheduler's."""
    query = select(TaskInstance).where(
        TaskInstance.state.in_(State.adoptable_states), TaskInstance.queued_by_job_id != job_id
    )
    with create_session() as session:
        locked = with_row_locks(query, of=TaskInstance, session=session, skip_locked=True)
        yield session.scalars(locked).unique().all()


def schedule_again(ids: Collection[UUID], session: Any, job_id: int | None = None) -> set[UUID]:
    """Have Airflow queue these instances anew, without using up a try. Return those that it will.

    An instance that has started meanwhile, or that is no longer that job's, is left as it is.
    """
    changed: set[UUID] = set()
    for part in _parts(ids):
        query = _update_queued(part)
        if job_id is not None:
            query = query.where(TaskInstance.queued_by_job_id == job_id)
        session.execute(query.values(state="scheduled", queued_dttm=None, queued_by_job_id=None))
        found = TaskInstance.id.in_(part), TaskInstance.state == "scheduled"
        changed.update(session.scalars(select(TaskInstance.id).where(*found)))
    return changed


def renew_queued_times(ids: Collection[UUID], older_than: float) -> None:
    """Restart the clock of `task_queued_timeout` for those that have waited so many seconds."""
    now = datetime.now(UTC)
    is_old = TaskInstance.queued_dttm < now - timedelta(seconds=older_than)
    for part in _parts(ids):
        with create_session() as session:
            session.execute(_update_queued(part).where(is_old).values(queued_dttm=now))


def add_to_audit_log(key: object, message: str) -> None:
    # An executor's own `log_task_event` loses its rows with SQLAlchemy 2.1.
    with create_session() as session:
        session.add(Log(event="raise-scheduler", task_instance=key, extra=message))


def fail_instance(instance_id: UUID) -> None:
    """Mark an instance as failed, with no retry. Its worker stops it at its next heartbeat."""
    with create_session() as session:
        instance = session.get(TaskInstance, instance_id, with_for_update={"of": TaskInstance})
        if instance and instance.state not in State.finished:
            instance.set_state("failed", session=session)


def fail_run(run: DagRun) -> None:
    """Mark a run as failed, as Airflow's own button does."""
    with create_session() as session:
        query = select(RunModel).filter_by(dag_id=run.dag_id, run_id=run.run_id, state="running")
        if model := session.scalar(query):
            dag = DBDagBag(load_op_links=False).get_dag_for_run(model, session=session)
            set_dag_run_state_to_failed(dag=dag, run_id=run.run_id, commit=True, session=session)


def _operator(task: Any) -> Operator:
    strategies, strategy = get_airflow_priority_weight_strategies(), type(task.weight_rule)
    group, instances = task.get_closest_mapped_task_group(), 1
    with suppress(NotMapped, NotFullyPopulated):
        instances = max(1, task.get_parse_time_mapped_ti_count())
    return Operator(
        upstream=tuple(sorted(task.upstream_task_ids)),
        owner=task.owner,
        queue=task.queue,
        executor_config=task.executor_config,
        weight_rule=next(
            (r for r in ("downstream", "upstream") if strategies[r] is strategy), None
        ),
        is_empty=task.inherits_from_empty_operator,
        is_teardown=task.is_teardown,
        is_mapped=task.is_mapped or group is not None,
        # A mapped task inside a mapped group has indices of its own.
        mapped_group=group.group_id if group and not task.is_mapped else None,
        instances=instances,
    )


def _update_queued(ids: Sequence[UUID]) -> Any:
    query = update(TaskInstance).where(TaskInstance.id.in_(ids), TaskInstance.state == "queued")
    return query.execution_options(synchronize_session=False)


def _instances(*conditions: object) -> dict[InstanceKey, Instance]:
    instances = (Instance(*row) for row in _rows(_INSTANCES.where(*conditions)))
    return {each.key: each for each in instances}


def _rows(query: object) -> Sequence[Any]:
    with create_session() as session:
        return [*session.execute(query)]


def _parts(items: Collection[_Item]) -> Iterator[list[_Item]]:
    """Split a list of values, since databases limit the parameters of a query."""
    listed = [*items]
    return (listed[at : at + _ITEMS_A_QUERY] for at in range(0, len(listed), _ITEMS_A_QUERY))
