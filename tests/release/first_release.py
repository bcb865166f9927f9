"""Release 11df95b, taken from git, beside this code. `scripts/test-release` runs it.

The usual tests leave it out, since it compiles that release's kernels and needs git's history.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import pytest

from raise_client import Client
from simulator_client.bench.harness.redis_servers import RedisServer
from support.processes import metric, wait_for

RELEASE = "11df95b"
ROOT = Path(__file__).resolve().parents[2]
QUICK_LEARNING = ("--learner", "thread", "--learner-cpu", 1, "--window", 64)
QUICK_LEARNING += ("--set", "gate.enabled=false", "--set", "replay.windows=0")
PARENTS = {"a": [], "b": ["a"], "c": ["a"], "d": ["a"], "e": ["b", "c", "d"]}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp(RELEASE)
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True)
    return folder


@pytest.fixture(params=["its own client", "this client"])
def library(request, release, tmp_path):
    """Where a released program imports from. Of the packages, only `raise_client` is public."""
    if request.param == "its own client":
        return [release]
    (tmp_path / "raise_client").symlink_to(ROOT / "raise_client")
    return [tmp_path, release]


def python(folders, *arguments, **options):
    """Start a Python that imports from these folders first."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [sys.executable, "-P", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, **options)


def output_of(folders, *arguments):
    with python(folders, *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        printed, errors = process.communicate()
    assert process.returncode == 0, errors
    return printed


@contextmanager
def serving(code, folder, *flags, on_redis=False):
    """Yield the URL of a server of that code, which keeps its whole store in the folder."""
    folder.mkdir(exist_ok=True)
    log = folder / "server.log"
    with ExitStack() as stack:
        if on_redis:
            redis = RedisServer(folder / "redis", "--appendfsync", "always")
            stack.callback(redis.kill)
            flags += ("--redis-url", redis.url)
        command = ("-m", "raise_cli", "serve", "--port", 0, "--data-dir", folder / "data", *flags)
        server = stack.enter_context(
            python([code], *command, stderr=stack.enter_context(log.open("w")))
        )
        stack.callback(server.kill)

        def listening():
            assert server.poll() is None, log.read_text()
            return re.search(r"listening on (\S+)\n", log.read_text())

        url = wait_for(listening, "the server", seconds=400)[1]
        with Client(url, timeout=120) as client:
            has_dispatch = "/dispatch" in client.request("/openapi.json")["paths"]
        assert has_dispatch == (code == ROOT), "the server runs the wrong code"
        yield url


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with serving(ROOT, tmp_path_factory.mktemp("server"), "--learner", "off") as address:
        yield address


def test_the_dask_example_runs(release, library, url, tmp_path):
    example, picture = release / "examples/dask_pegasus.py", tmp_path / "picture.png"
    flags = ("--url", url, "--workflows", 2, "--mean-task", 0.05, "--out", picture)
    with Client(url, pool="dask-example") as service:
        service.delete_pool()
        assert "RaisePlugin: mean flowtime" in output_of(library, example, *flags)
        # Without the service, the plugin would leave every task to Dask and print the same.
        assert service.status()["assignments"] > 0
    assert picture.exists()


def test_the_manuals_program_runs(release, library, url):
    blocks = re.findall(r"```python\n(.*?)```", (release / "docs/engines.md").read_text(), re.S)
    [program] = [each for each in blocks if "from raise_client import Client" in each]
    with Client(url, pool="python") as service:
        service.delete_pool()
        printed = output_of(library, "-c", program.replace("http://127.0.0.1:8000", url))
        [task] = service.workflow("w1")["tasks"]
    assert (task["status"], task["machine_id"]) == ("finished", printed.strip())


@pytest.mark.parametrize("policy", ["eft", "raise"])
def test_the_replay_command_gets_the_same_decisions_from_both(release, policy, tmp_path):
    flags = ["--learner", "off", "--policy", policy]
    flags += ["--model", release / "model_store/shipped/raise"] * (policy == "raise")
    reports = []
    for code in (release, ROOT):
        with serving(code, tmp_path / code.name, *flags) as address:
            replay = ("-m", "raise_cli", "replay", "--url", address, "-n", 12, "--json")
            reports.append(json.loads(output_of([release], *replay)))
    released, now = reports
    assert now["answers_by_policy"] == {policy: now["tasks"]}
    assert now["decisions_sha256"] == released["decisions_sha256"]


def run_workflow(service, number, finished="abcde"):
    """Submit a workflow and place its ready tasks, of which some finish. Return all answers."""
    name, time = f"w{number}", 100.0 * number
    tasks = [
        {"id": task, "type": task, "workload": 10 + (number + 7 * at) % 23, "parents": parents}
        for at, (task, parents) in enumerate(PARENTS.items())
    ]
    answers = [service.submit_workflow(name, tasks, time=time)]
    for task, parents in PARENTS.items():
        if all(parent in finished for parent in parents):
            answers.append(service.assign(name, task, time=time))
            if task in finished:
                time = answers[-1]["expected_finish"]
                end = {"type": "task_finished", "workflow_id": name, "task_id": task, "time": time}
                answers.append(service.report([end]))
    return answers


def write_a_store(service, url):
    """Leave a snapshot, a journal after it, a learned model, and work that is under way."""
    machines = [{"id": f"m{n}", "speed": 1 + n, "slots": 1 + n % 2} for n in range(4)]
    service.declare_machines(machines, clock="virtual", time=0)
    for number in range(40):
        run_workflow(service, number)
    # Three windows are then full, and each gives a version.
    wait_for(lambda: service.status()["model"]["version"] == 4, "learning", seconds=400)
    with httpx2.Client(base_url=url, timeout=120, trust_env=False) as client:
        wait_for(lambda: metric(client, "raise_snapshots_total", outcome="taken"), "a snapshot")
    run_workflow(service, 40, finished="ab")


def answers_on_a_store(service):
    return {
        "status": service.status(),
        "models": service.request("/models"),
        "workflows": [service.workflow(f"w{number}") for number in range(41)],
        "a repeated question": service.assign("w40", "c"),
        "new work": [run_workflow(service, number) for number in range(41, 46)],
    }


def differences(released, now, place=""):
    """Yield where an answer differs from the released one. It may have more fields."""
    if isinstance(released, dict) and isinstance(now, dict):
        for key, value in released.items():
            yield from differences(value, now.get(key, "missing"), f"{place}.{key}")
    elif isinstance(released, list) and isinstance(now, list) and len(released) == len(now):
        for at, pair in enumerate(zip(released, now, strict=True)):
            yield from differences(*pair, f"{place}[{at}]")
    elif now != (pytest.approx(released) if isinstance(released, float) else released):
        yield f"{place}: {released!r}, and now {now!r}"


@pytest.mark.parametrize("on_redis", [False, True], ids=["SQLite", "Redis"])
def test_both_answer_alike_from_a_store_that_the_release_wrote(
    release, on_redis, tmp_path, program
):
    if on_redis:
        program("redis-server")
    written, flags = tmp_path / "written", (*QUICK_LEARNING, "--snapshot-every", 16)
    with (
        serving(release, written, *flags, on_redis=on_redis) as address,
        Client(address, timeout=120) as service,
    ):
        write_a_store(service, address)
    answers = []
    for code in (release, ROOT):
        copy = shutil.copytree(written, tmp_path / code.name)
        with (
            serving(code, copy, "--learner", "off", on_redis=on_redis) as address,
            Client(address, timeout=120) as service,
        ):
            answers.append(answers_on_a_store(service))
    released, now = answers
    assert released["new work"][0][1]["model_version"] == 4
    found = list(differences(released, now))
    assert not found, "\n".join(found)
