import logging
import os
import queue
import sys
import threading
import zipfile
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path

import parsl
import pytest
from parsl import HighThroughputExecutor, ThreadPoolExecutor, bash_app, python_app
from parsl.executors.taskvine import TaskVineExecutor, TaskVineFactoryConfig
from parsl.providers import LocalProvider, SlurmProvider

from raise_client import ConfigurationError
from raise_client._engines.parsl_children import slots_of
from raise_client.parsl import RaiseExecutor
from support.processes import wait_for

# Parsl leaves some of its files and children to the garbage collector.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


@pytest.fixture
def kernel(tmp_path):
    @contextmanager
    def load(url, children=(), retries=0, config=(), **options):
        threads = [
            ThreadPoolExecutor(name, 1, thread_name_prefix=name) for name in ("slow", "fast")
        ]
        executor = RaiseExecutor(url, [*threads, *children], **{"timeout": 60, **options})
        how = {"retries": retries, "run_dir": str(tmp_path), "initialize_logging": False}
        with parsl.load(parsl.Config([executor], **how, **dict(config))):
            yield executor

    return load


@python_app
def where(*after, parsl_resource_specification=None):
    import threading
    import time

    time.sleep(0.01)
    return threading.current_thread().name.partition("_")[0]


@python_app
def fails_on_fast(inputs=()):
    assert not threading.current_thread().name.startswith("fast"), "broken"
    return "done"


@bash_app
def write(text, path):
    return f"echo {text} > {path}"


def test_apps_run_where_they_are_assigned(kernel, service, api, pool, tmp_path):
    hints = {"raise_workload": 100, "raise_type": "probe"}
    with kernel(service.url, pool=pool, speeds={"slow": 1, "fast": 1e4}):
        first = [where(parsl_resource_specification=hints) for _ in range(4)]
        last = where(*first, parsl_resource_specification=hints)
        assert [app.result() for app in (*first, last)] == ["fast"] * 5
        assert write("hello", tmp_path / "out").result() == 0
    assert (tmp_path / "out").read_text() == "hello\n"
    status = api.status()
    assert status["assignments"] == status["workflows"]["finished"] == 6
    assert {estimate["type"] for estimate in status["estimates"]} == {"probe", "write"}


def test_an_app_that_names_a_child_runs_there_and_no_other_is_bound(kernel, service, api, pool):
    on_slow = python_app(where.func, executors=["slow"])
    with kernel(service.url, pool=pool, speeds={"slow": 1, "fast": 1e4}):
        hints = {"parsl_resource_specification": {"raise_workload": 100}}
        assert {where(**hints).result() for _ in range(12)} == {"fast"}
        assert {app.result() for app in [on_slow() for _ in range(3)]} == {"slow"}
    assert api.status()["assignments"] == 15


def test_the_children_of_two_executors_can_be_named(service, pool, tmp_path):
    executors = [
        RaiseExecutor(
            service.url,
            [ThreadPoolExecutor(name, 1, thread_name_prefix=name)],
            label=f"over {name}",
            pool=pool + name,
        )
        for name in "ab"
    ]
    with parsl.load(parsl.Config(executors, run_dir=str(tmp_path), initialize_logging=False)):
        assert [python_app(where.func, executors=[name])().result() for name in "ab"] == ["a", "b"]


def test_an_operator_cancels_an_app_that_waits(kernel, service, api, pool):
    go = threading.Event()
    blocked = python_app(lambda: go.wait(120), executors=["slow"])
    with kernel(service.url, pool=pool, retries=2, lookahead=0):
        running, waiting = blocked(), blocked()
        wait_for(lambda: service.status(pool).get("assignments"), "a start")
        wait_for(lambda: api.status()["tasks_waiting"], "the other to wait")
        latest = api.workflows()["workflows"][0]["id"]
        api.report([{"type": "workflow_cancelled", "workflow_id": latest}])
        assert isinstance(waiting.exception(timeout=120), CancelledError)
        go.set()
        assert running.result()
    assert api.status()["assignments"] == 1


def test_the_children_get_the_kernels_idle_time_and_monitoring(kernel, service, pool, monkeypatch):
    messages, start = queue.Queue(), RaiseExecutor.start

    def start_as_monitored(executor):
        executor.monitoring_messages = messages  # As the kernel does, given a MonitoringHub.
        start(executor)

    monkeypatch.setattr(RaiseExecutor, "start", start_as_monitored)
    with kernel(service.url, pool=pool, config={"max_idletime": 7.0}) as executor:
        assert executor._poller._strategy.max_idletime == 7
        assert [child.monitoring_messages for child in executor.executors] == [messages] * 2
        assert executor.remote_monitoring_radio is executor.executors[0].remote_monitoring_radio


@pytest.mark.parametrize(
    ("provider", "factory", "slots"),
    [
        (None, {"cores": 4, "max_workers": 3}, 12),
        (SlurmProvider(cores_per_node=16, nodes_per_block=2, max_blocks=2), {}, 64),
        (None, {}, None),
        (LocalProvider(), {}, os.cpu_count()),
    ],
)
def test_taskvines_slots_are_its_cores_or_must_be_given(provider, factory, slots):
    # Its constructor needs TaskVine's own programs.
    child = TaskVineExecutor.__new__(TaskVineExecutor)
    child._provider, child.factory_config = provider, TaskVineFactoryConfig(**factory)
    child.worker_launch_method = "provider" if provider else "factory"
    if slots:
        assert slots_of(child, None) == slots
    else:
        with pytest.raises(ConfigurationError, match="how many apps"):
            slots_of(child, None)


def test_files_are_staged(kernel, service, pool, tmp_path):
    @bash_app
    def greet(outputs):
        return f"mkdir -p $(dirname {outputs[0]}); echo hello > {outputs[0]}"

    with kernel(service.url, pool=pool, working_dir=str(tmp_path)):
        greet(outputs=[parsl.File(f"zip:{tmp_path}/out.zip/a.txt")]).outputs[0].result()
    assert zipfile.Path(tmp_path / "out.zip", "a.txt").read_text() == "hello\n"


def test_a_retry_avoids_the_executor_that_failed_it(kernel, service, api, pool):
    with kernel(service.url, pool=pool, retries=1, speeds={"slow": 1, "fast": 1e4}):
        assert fails_on_fast(inputs=[1]).result() == "done"
    machines = {machine["id"]: machine for machine in api.status()["machines"]}
    assert (machines["fast"]["failures_in_a_row"], machines["fast"]["observations"]) == (1, 0)


def test_a_failure_reaches_the_user_and_frees_its_executor(kernel, service, api, pool):
    with (
        kernel(service.url, pool=pool, speeds={"slow": 1, "fast": 1e4}),
        pytest.raises(AssertionError, match="broken"),
    ):
        fails_on_fast().result()
    assert api.status()["workflows"] == {"running": 0, "finished": 0}


def test_apps_go_on_without_the_service_which_then_catches_up(kernel, start_server, caplog):
    caplog.set_level(logging.INFO, "raise_client")
    server = start_server("--policy", "eft")
    with kernel(server.url, retries=1):
        apps = [where() for _ in range(100)]
        apps[5].result()
        server.kill()
        assert {app.result() for app in apps} == {"slow", "fast"}
        assert [fails_on_fast().result() for _ in range(2)] == ["done"] * 2
        server = start_server("--policy", "eft", port=server.port)
        wait_for(lambda: "is back, and" in caplog.text, "the executor to resynchronise")
        before = server.status("parsl")["assignments"]
        where().result()
    assert server.status("parsl")["assignments"] == before + 1
    assert server.status("parsl")["workflows"]["running"] == 0
    assert caplog.text.count("cannot use the scheduling service") == 1


def test_a_child_with_blocks_is_scaled_and_used(kernel, service, pool, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    blocks = HighThroughputExecutor(
        "blocks", LocalProvider(), address="127.0.0.1", max_workers_per_node=1, encrypted=False
    )
    speeds = {"slow": 1, "fast": 1, "blocks": 1e4}
    with kernel(service.url, [blocks], pool=pool, speeds=speeds):
        assert python_app(lambda: __import__("os").getpid())().result() != os.getpid()
    blocks.interchange_proc.stdin.close()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"executors": []}, "at least one"),
        ({"slots": {"typo": 2}}, "no executor has the label 'typo'"),
        ({"speeds": {"threads": 0}}, "speed of 'threads'"),
        ({"executors": [ThreadPoolExecutor(max_threads=None)]}, "how many apps"),
        ({"executors": [HighThroughputExecutor(address="127.0.0.1")]}, "how many apps"),
    ],
)
def test_a_wrong_setting_is_refused_at_once(options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        RaiseExecutor("http://127.0.0.1:1", **{"executors": [ThreadPoolExecutor()], **options})
