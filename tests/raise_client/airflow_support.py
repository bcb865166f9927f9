"""The cluster of test_airflow.py, and a DAG run as Airflow and the service each see it."""

import json
import shutil
import socket
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import raise_client
from examples.airflow.cluster import Cluster, Worker
from support.processes import Server

HERE = Path(__file__).parent
QUEUED_TIMEOUT = 20
TRAITS = {
    "big": {"kind": "large", "resources": {"gpu": 1, "memory": "8 GiB"}},
    "new*": {"labels": ["new"]},
}


def seconds_between(start, end):
    """Both are times of the REST API. An end of None is now."""
    end = datetime.fromisoformat(end) if end else datetime.now(UTC)
    return (end - datetime.fromisoformat(start)).total_seconds()


class Airflow(Cluster):
    """The worker `big` has two slots and a GPU. `small` has one, and also serves `solo`."""

    parallelism = 4

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        url = f"http://127.0.0.1:{self.port}"
        settings = {
            "raise.workers": json.dumps(TRAITS),
            "raise.worker_check_interval": "0.5",
            "core.parallelism": str(self.parallelism),
            "scheduler.task_queued_timeout": str(QUEUED_TIMEOUT),
            "scheduler.task_queued_timeout_check_interval": "1",
            "scheduler.scheduler_heartbeat_sec": "1",
            "scheduler.scheduler_health_check_threshold": "15",
            "scheduler.scheduler_idle_sleep_time": "0.3",
            "workers.min_heartbeat_interval": "1",
        }
        super().__init__(folder, HERE / "airflow_dags.py", url, settings)
        (folder / "config").mkdir()
        shutil.copy(HERE / "airflow_local_settings.py", folder / "config")
        self.service = raise_client.Client(url, pool="airflow", timeout=60)
        self.server, self.runs = None, []

    def __exit__(self, *error):
        super().__exit__(*error)
        self.kill_service()
        self.service.close()

    def start_without_service(self):
        self.start([Worker("big", slots=2), Worker("small", queues="default,solo")])
        self.start_process("triggerer", "triggerer", "--skip-serve-logs")
        self.wait_for_log("scheduler", "cannot use the scheduling service")

    def start_service(self):
        """Start it unless it runs, and wait until the executor has the pool in hand."""
        if self.server is None:
            back = self.count_in_scheduler_logs("the scheduling service is back")
            self.server = Server(self.folder, ["--learner", "off"], self.port)
            self.wait_for(
                lambda: self.count_in_scheduler_logs("the scheduling service is back") > back,
                "the sync",
            )
        self.wait_for(lambda: {"big", "small"} <= self.machines().keys(), "the workers")

    def kill_service(self):
        if self.server:
            self.server.kill()
            self.server = None

    def count_in_scheduler_logs(self, text):
        logs = (self.folder / f"{name}.log" for name in ("scheduler", "second"))
        return sum(log.read_text().count(text) for log in logs if log.exists())

    def faults(self):
        return self.count_in_scheduler_logs("has failed")

    def machines(self):
        machines = self.service.status()["machines"]
        return {each["id"]: each for each in machines if each["state"] != "lost"}

    def run(self, dag_id, **conf):
        self.runs.append(Run(self, dag_id, f"r{len(self.runs)}", conf))
        return self.runs[-1]

    def block_solo_queue(self):
        run = self.run("one", gated=["only"])
        self.wait_for(run.starts, "the blocker to start")
        return run

    def open_all_gates(self):
        for run in self.runs:
            run.open_gate()

    def reported(self, name, run):
        """The "run_time" or the "priority" that the executor gave for each task."""
        lines = map(json.loads, (self.folder / f"{name}.jsonl").read_text().splitlines())
        return {task: value for workflow, task, value in lines if workflow.startswith(run.prefix)}


class Run:
    def __init__(self, airflow, dag_id, run_id, conf):
        self.airflow, self.dag_id, self.id = airflow, dag_id, run_id
        self.prefix = f"{dag_id}/{run_id}@"
        self.path = airflow.trigger(dag_id, run_id, **conf)

    def wait(self):
        return self.airflow.wait_for_run(self.path)["state"]

    def open_gate(self):
        (self.airflow.folder / f"open-{self.id}").touch()

    def clear(self, *task_ids):
        body = {"dag_run_id": self.id, "task_ids": task_ids, "dry_run": False, "only_failed": False}
        self.airflow.call("POST", f"dags/{self.dag_id}/clearTaskInstances", **body)

    def instance(self, task_id):
        return self.airflow.call("GET", f"{self.path}/taskInstances/{task_id}")

    def warnings(self):
        events = self.airflow.call("GET", f"eventLogs?run_id={self.id}&event=raise-scheduler")
        return {each["task_id"]: each["extra"] for each in events["event_logs"]}

    def records(self):
        return [each for each in self.airflow.records() if each["run"] == self.id]

    def starts(self):
        return Counter(each["task"] for each in self.records())

    def workers(self):
        return {each["task"]: each["worker"] for each in self.records()}

    def workflow(self, status=None):
        """Wait for the run's latest workflow, and for it to have any status that is given."""

        def latest():
            with suppress(raise_client.NotFoundError):
                listed = self.airflow.service.workflows(q=self.prefix)["workflows"]
                if listed and status in (None, listed[0]["status"]):
                    return self.airflow.service.workflow(listed[0]["id"])
            return None

        return self.airflow.wait_for(latest, f"the workflow of {self.id} to be {status}", 90)

    def tasks(self):
        return {task["id"]: task for task in self.workflow()["tasks"]}

    def wait_until_held(self, task_id):
        def is_held():
            waiting_for = self.tasks()[task_id]["waiting_for"]
            return waiting_for and waiting_for["reason"] not in ("engine", "parent")

        self.airflow.wait_for(is_held, f"{task_id} of {self.id} to wait in the service")
