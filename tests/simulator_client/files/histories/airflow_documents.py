"""Builds answers of Airflow's REST API."""

from datetime import UTC, datetime

T0 = 1_780_000_000


def date(seconds):
    return None if seconds is None else datetime.fromtimestamp(T0 + seconds, UTC).isoformat()


def instance(task_id, start=None, end=None, state="success", queued=None, **more):
    return {
        "dag_id": "etl",
        "dag_run_id": "r1",
        "task_id": task_id,
        "map_index": -1,
        "try_number": 1,
        "state": state,
        "queued_when": date(start if queued is None else queued),
        "start_date": date(start),
        "end_date": date(end),
        "hostname": "w1",
        "queue": "default",
        "pool_slots": 1,
        "executor_config": "{}",
    } | more


def page(*instances):
    return {"task_instances": [*instances], "total_entries": len(instances)}


def dag_run(start, run_id="r1", state="success"):
    return {"dag_id": "etl", "dag_run_id": run_id, "start_date": date(start), "state": state}


def tasks(downstream, mapped=()):
    listed = [
        {"task_id": name, "downstream_task_ids": children.split(), "owner": "ops"}
        | {"is_mapped": name in mapped}
        for name, children in downstream.items()
    ]
    return {"tasks": listed, "total_entries": len(listed)}
