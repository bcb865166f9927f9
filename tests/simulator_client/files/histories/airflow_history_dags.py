"""A DAG with every kind of task that a history can hold."""

from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, get_current_context, task, task_group
from airflow.sdk.exceptions import AirflowSkipException


@task(
    pool_slots=2,
    executor_config={"raise": {"size": 5000, "slots": 2, "resources": {"memory": "1 GiB"}}},
)
def items() -> list[int]:
    return [1, 2]


@task
def step(value: int = 0) -> int:
    return value


@task(retries=1, retry_delay=timedelta(seconds=1))
def flaky() -> None:
    if get_current_context()["ti"].try_number == 1:
        raise ValueError("the first try fails")


@task
def skipped() -> None:
    raise AirflowSkipException


@task
def bad() -> None:
    raise ValueError


@task.sensor(mode="reschedule", poke_interval=3)
def sensor() -> bool:
    return get_current_context()["task_reschedule_count"] > 0


@task_group
def group(value: int) -> None:
    step.override(task_id="b")(step.override(task_id="a")(value))


with DAG("shapes", default_args={"owner": "vision"}):
    values = items()
    join = step.override(task_id="join", trigger_rule="all_done")()
    step.override(task_id="mapped").expand(value=values) >> EmptyOperator(task_id="empty") >> join
    group.expand(value=values) >> join
    flaky() >> skipped() >> join
    bad() >> step.override(task_id="never")() >> join
    sensor() >> join
