"""Runs three DAGs twice on unequal Celery workers, and prints where and when their tasks ran."""

import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from examples.airflow.cluster import HERE, Cluster, ClusterError, Worker
from raise_client import Client, RaiseError

WORKERS = (Worker("fast", 4.0), Worker("medium", 2.0), Worker("slow", 1.0))
DAGS = ("report", "ingest", "train")
POOL = "airflow"


def run_all(cluster: Cluster, run_id: str) -> None:
    begin = time.time()
    paths = [cluster.trigger(dag, run_id, scale=0.5) for dag in DAGS]
    failed = [path for path in paths if cluster.wait_for_run(path)["state"] != "success"]
    print(f"\nThe {run_id} runs\n{'DAG':8}{'task':11}{'worker':8}{'start':>7}{'end':>7}")
    for each in sorted(cluster.records(), key=lambda each: each["start"]):
        if each["run"] == run_id:
            times = f"{each['start'] - begin:7.1f}{each['end'] - begin:7.1f}"
            print(f"{each['dag']:8}{each['task']:11}{each['worker']:8}{times}", flush=True)
    if failed:
        raise ClusterError(f"these runs have failed: {', '.join(failed)}")


def print_speeds(service: Client) -> None:
    try:
        machines = service.status()["machines"]
    except RaiseError as error:
        print(f"\nThe service does not answer, so Celery placed tasks by itself: {error}")
    else:
        speeds = {each["id"]: round(each["estimated_speed"], 2) for each in machines}
        print(f"\nThe relative speeds that the service has learned: {json.dumps(speeds)}")


def main(url: str) -> None:
    api_key = os.environ.get("RAISE_API_KEY")
    with (
        Client(url, pool=POOL, api_key=api_key) as service,
        tempfile.TemporaryDirectory() as folder,
    ):
        settings = {"raise.api_key": api_key or ""}
        with Cluster(Path(folder), HERE / "dags.py", url, settings) as cluster:
            print("Starting Airflow, which takes about a minute.", flush=True)
            cluster.start(WORKERS)
            run_all(cluster, "first")
            run_all(cluster, "second")
            cluster.stop("scheduler")
        print_speeds(service)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        main(sys.argv[1])
    except (ClusterError, RaiseError) as error:
        sys.exit(f"error: {error}")
