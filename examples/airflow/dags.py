"""Three ordinary DAGs, which declare nothing for the service. Their tasks only sleep."""

import json
import os
import random
import time
from pathlib import Path

from airflow.sdk import DAG, chain, get_current_context, task


@task
def work(seconds: float) -> None:
    """Sleep for about so many seconds at speed 1, and record where and when."""
    context = get_current_context()
    ti, conf = context["ti"], context["dag_run"].conf
    name = ti.task_id if ti.map_index < 0 else f"{ti.task_id}[{ti.map_index}]"
    noise = random.Random(f"{conf.get('seed')} {ti.run_id} {name}").uniform(0.8, 1.2)
    start = time.time()
    time.sleep(seconds * noise * conf.get("scale", 1) / float(os.environ["WORKER_SPEED"]))
    record = {"dag": ti.dag_id, "run": ti.run_id, "task": name, "worker": os.environ["WORKER_NAME"]}
    with Path(os.environ["AIRFLOW_HOME"], "records.jsonl").open("a") as file:
        file.write(json.dumps(record | {"start": start, "end": time.time()}) + "\n")


def step(name: str, seconds: float) -> object:
    return work.override(task_id=name)(seconds)


with DAG("report"):
    chain(step("extract", 8), step("summarize", 16), step("publish", 4))

with DAG("ingest"):
    chain(
        step("fetch", 6), work.override(task_id="parse").expand(seconds=[12] * 5), step("load", 8)
    )

with DAG("train"):
    branches = [step("fit", 32), step("baseline", 10), step("profile", 6)]
    chain(step("prepare", 10), branches, step("evaluate", 10))
