"""The DAGs of test_airflow.py. Only Airflow imports this file.

Each task records that it has begun. One that a run's `conf["gated"]` lists then waits for a file,
so that a test decides when it ends.
"""

import json
import os
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.triggers.file import FileTrigger
from airflow.sdk import (
    DAG,
    BaseOperator,
    DeadlineAlert,
    DeadlineReference,
    SyncCallback,
    chain,
    get_current_context,
    task,
    task_group,
)

HOME = Path(os.environ["AIRFLOW_HOME"])


def begin():
    context = get_current_context()
    ti = context["ti"]
    name = ti.task_id if ti.map_index < 0 else f"{ti.task_id}[{ti.map_index}]"
    record = {"run": ti.run_id, "task": name, "try": ti.try_number}
    with (HOME / "records.jsonl").open("a") as file:
        file.write(json.dumps(record | {"worker": os.environ["WORKER_NAME"]}) + "\n")
    while ti.task_id in context["dag_run"].conf.get("gated", ()) and not gate(ti).exists():
        time.sleep(0.1)
    return ti


def gate(ti):
    return HOME / f"open-{ti.run_id}"


@task
def work(item=None):
    begin()


def step(name, **arguments):
    return work.override(task_id=name, **arguments)()


def needs(**values):
    return {"executor_config": {"raise": values}}


class Deferring(BaseOperator):
    def execute(self, context):
        trigger = FileTrigger(str(gate(begin())), poke_interval=0.5)
        self.defer(trigger=trigger, method_name="resume")

    def resume(self, context, event):
        begin()


with DAG("shapes", default_args={"owner": "vision"}):

    @task
    def items():
        return [1, 2, 3]

    @task.branch
    def choose():
        return "chosen"

    @task_group
    def group(item):
        work.override(task_id="a")(item) >> work.override(task_id="b")(item)

    join = EmptyOperator(task_id="join", trigger_rule="none_failed")
    chain(choose(), [step("chosen"), step("unchosen")], join, step("last"))
    work.override(task_id="mapped").expand(item=items()) >> join
    group.expand(item=[1, 2]) >> join

with DAG("needs"):
    for number in range(2):
        step(f"gpu{number}", **needs(resources={"gpu": 1, "memory": "6 GiB"}))
    step("queued", queue="solo")
    step("wrong", **needs(resources={"memory": "lots"}))
    step("moved")  # The cluster policy gives it another queue.

with DAG("pooled"):
    for number in range(2):
        step(f"p{number}", pool="narrow")

with DAG("plain"):
    step("only")

with DAG("one"):
    step("only", queue="solo")

with DAG("long"):
    chain(*(step(f"s{number}", queue="solo") for number in range(3)))

with DAG("urgent"):
    step("only", queue="solo", priority_weight=2)

with DAG("flaky"):

    @task(retries=1, retry_delay=timedelta(0))
    def flaky():
        assert begin().try_number > 1

    flaky()

with DAG("failing"):

    @task
    def broken():
        assert gate(begin()).exists()

    chain(step("first"), broken(), step("last"))

with DAG("waiting"):

    @task.sensor(mode="reschedule", poke_interval=1)
    def rescheduled():
        return gate(begin()).exists()

    @task.sensor(mode="poke", poke_interval=0.5, queue="solo")
    def poking():
        return gate(get_current_context()["ti"]).exists()

    [rescheduled(), poking(), Deferring(task_id="deferred")] >> step("last")

with DAG("deferred"):
    Deferring(task_id="deferred") >> step("last")

with DAG("wide"):
    work.override(task_id="part").expand(item=[*range(5)]) >> step("last")

with DAG("tidy"):
    step("only", retries=2) >> step("cleanup").as_teardown()

with DAG("late"):
    step("labelled", **needs(labels=["new"]))
    step("unserved", queue="late")

with DAG("roaming"):
    step("roam", **needs(labels=["new"]))

missed = DeadlineReference.FIXED_DATETIME(datetime(2020, 1, 1, tzinfo=UTC))
callback = SyncCallback("airflow_local_settings.note_deadline")
with DAG("deadline", deadline=DeadlineAlert(missed, timedelta(0), callback)):
    step("only")
