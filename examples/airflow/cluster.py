"""A whole Airflow on loopback: Redis, the API server, a scheduler and Celery workers.

The example, the tests and the benchmark all use it. Run `install` first.
"""

import json
import os
import secrets
import socket
import sqlite3
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import psutil
import urllib3

HERE = Path(__file__).resolve().parent
RAISE_EXECUTOR = "raise_client.airflow.RaiseExecutor"

_Result = TypeVar("_Result")


class ClusterError(Exception):
    pass


class Worker(NamedTuple):
    name: str
    # Tasks divide their sleep by this. Neither Airflow nor the service is told.
    speed: float = 1.0
    slots: int = 1
    queues: str = "default"


class Cluster:
    """Runs the DAGs of one file. Without a service's `url`, the executor is Celery's own.

    `settings` are Airflow's, as in {"core.parallelism": "8"}.
    """

    def __init__(
        self, folder: Path, dags: Path, url: str | None, settings: Mapping[str, str] | None = None
    ) -> None:
        self.folder = folder
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        # One thread may close the cluster while another starts it.
        self._lock, self._is_closed = threading.Lock(), False
        self._redis_port, self._api_port = _free_ports(2)
        self.api_url = f"http://127.0.0.1:{self._api_port}"
        self._http = urllib3.PoolManager(retries=False, timeout=60)
        self._headers: dict[str, str] = {}
        redis = f"redis://127.0.0.1:{self._redis_port}"
        everything = {
            "core.executor": RAISE_EXECUTOR if url else "CeleryExecutor",
            "raise.url": url or "",
            "core.dags_folder": str(dags),
            "core.load_examples": "False",
            "core.dags_are_paused_at_creation": "False",
            "core.simple_auth_manager_all_admins": "True",
            "core.hostname_callable": "socket.gethostname",
            "core.execution_api_server_url": f"{self.api_url}/execution/",
            "api.base_url": self.api_url,
            "api_auth.jwt_secret": secrets.token_hex(32),
            "database.sql_alchemy_conn": f"sqlite:///{folder}/airflow.db?timeout=60",
            "celery.broker_url": f"{redis}/0",
            "celery.result_backend": f"{redis}/1",
            "dag_processor.stale_bundle_cleanup_interval": "0",
            **(settings or {}),
        }
        # The user's own settings must not point any of this at a real Airflow, or at a collector.
        foreign = ("AIRFLOW", "CELERY", "OTEL_", "PYTHON")
        self.environment = {
            **{name: text for name, text in os.environ.items() if not name.startswith(foreign)},
            **{f"AIRFLOW__{k.upper().replace('.', '__')}": v for k, v in everything.items()},
            "AIRFLOW_HOME": str(folder),
            "no_proxy": "*",
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_closed = True
        for name in reversed(list(self.processes)):
            self.kill(name)
        self._http.clear()

    def start(self, workers: Sequence[Worker]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        redis = ["--bind", "127.0.0.1", "--port", str(self._redis_port), "--save", ""]
        self._spawn("redis", ["redis-server", *redis])
        with closing(sqlite3.connect(self.folder / "airflow.db")) as database:
            database.execute("PRAGMA journal_mode=WAL")
        # The DAGs never change, so one parse stands in for the DAG processor.
        for command in (["db", "migrate"], ["dags", "reserialize"]):
            self.start_process("setup", *command)
            if self.processes["setup"].wait():
                raise ClusterError(f"airflow {' '.join(command)} failed:\n{self.log('setup')}")
            del self.processes["setup"]
        self.start_process(
            "api", "api-server", "--host", "127.0.0.1", "--port", str(self._api_port)
        )
        for worker in workers:
            self.start_worker(worker)
        self.wait_for(self._log_in, "the API server")
        for worker in workers:
            self.wait_for_log(worker.name, " ready.")
        self.start_scheduler()
        self.wait_for_log("scheduler", "Adopting or resetting orphaned tasks")

    def start_scheduler(self, name: str = "scheduler") -> None:
        self.start_process(name, "scheduler", "--skip-serve-logs")

    def start_worker(self, worker: Worker) -> None:
        self.start_process(
            worker.name,
            *("celery", "worker", "--skip-serve-logs", "--without-mingle", "--without-gossip"),
            *("--celery-hostname", worker.name, "--queues", worker.queues),
            *("--concurrency", str(worker.slots), "--pid", f"{self.folder}/{time.time_ns()}.pid"),
            WORKER_NAME=worker.name,
            WORKER_SPEED=str(worker.speed),
        )

    def start_process(self, name: str, *arguments: str, **variables: str) -> None:
        self._spawn(name, [str(HERE / ".venv/bin/airflow"), *arguments], **variables)

    def stop(self, name: str) -> None:
        """Ask a process to stop, as a service manager does, and wait until it has."""
        self.processes[name].terminate()
        self.processes[name].wait(120)
        del self.processes[name]

    def kill(self, name: str) -> None:
        """Kill a process, and all that it has started."""
        process, family = self.processes[name], []
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            parent.suspend()  # Or a worker would replace the children that it loses.
            family = parent.children(recursive=True)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.kill()
        process.wait()
        del self.processes[name]

    def call(self, method: str, path: str, **body: object) -> Any:
        """Call Airflow's REST API."""
        url = f"{self.api_url}/api/v2/{path}"
        response = self._http.request(method, url, json=body or None, headers=self._headers)
        if response.status >= 400:
            raise ClusterError(f"{method} {path} got {response.status}: {response.data.decode()}")
        return response.json() if response.data else None

    def trigger(self, dag_id: str, run_id: str, **conf: object) -> str:
        """Start a DAG run, and return its path in the REST API."""
        self.call("POST", f"dags/{dag_id}/dagRuns", dag_run_id=run_id, logical_date=None, conf=conf)
        return f"dags/{dag_id}/dagRuns/{run_id}"

    def wait_for_run(self, path: str) -> Any:
        def ended() -> Any:
            run = self.call("GET", path)
            return run if run["state"] in ("success", "failed") else None

        return self.wait_for(ended, path, pause=1.0)

    def wait_for_log(self, name: str, text: str) -> None:
        self.wait_for(lambda: text in self.log(name), f"{name} to log {text!r}")

    def wait_for(
        self, condition: Callable[[], _Result], what: str, seconds: float = 300, pause: float = 0.3
    ) -> _Result:
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            for name, process in self.processes.items():
                if process.poll() is not None:
                    raise ClusterError(f"{name} has stopped:\n{self.log(name)[-3000:]}")
            if time.monotonic() > deadline:
                raise ClusterError(f"gave up waiting for {what}")
            time.sleep(pause)
        return result

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def records(self) -> list[dict[str, Any]]:
        """Return what the tasks have written to `records.jsonl`, a line each."""
        path = self.folder / "records.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def _log_in(self) -> bool:
        with suppress(urllib3.exceptions.HTTPError):
            token = self._http.request("GET", f"{self.api_url}/auth/token").json()["access_token"]
            self._headers = {"Authorization": f"Bearer {token}"}
        return bool(self._headers)

    def _spawn(self, name: str, command: Sequence[str], **variables: str) -> None:
        with self._lock, (self.folder / f"{name}.log").open("wb") as log:
            if self._is_closed:
                raise ClusterError("the cluster is closed")
            self.processes[name] = subprocess.Popen(
                command,
                cwd=self.folder,
                env=self.environment | variables | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C reaches only us, and we stop them all.
                start_new_session=True,
            )


def _free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports
