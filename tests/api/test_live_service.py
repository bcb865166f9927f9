"""The service as a real process, on both stores."""

import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from service.models.loading import Model
from service.models.pool_models import PoolModels
from service.policies.architecture import Architecture
from service.policies.ensemble.networks import weights_of
from service.policies.ensemble.policy import Ensemble
from service.policies.rules import EFT
from service.simulation.in_process import simulate
from service.simulation.scenario import Arrival, Scenario
from simulator_client.replay.pool_client import PoolClient
from simulator_client.replay.runs import run_over_http
from support.builders import dag, machines, publish, scrambled_networks, stream
from support.processes import has_ended, metric, run_command, start_command, wait_for

# Algorithm 1 alone: each window's weights are served at once.
UNGATED = ["--set", "gate.enabled=false", "--set", "replay.windows=0", "--learner-cpu", "1"]


def replay(server, scenario, pool="p", after_workflow=lambda done: None):
    with closing(PoolClient(server.url, pool)) as client:
        return run_over_http(scenario, client, [EFT], lambda _, done, __: after_workflow(done))


def test_http_and_the_simulator_make_the_same_decisions(start_server, store_flags, tmp_path):
    # Scrambled actors often tie, so the critics and their coin are compared too.
    networks = scrambled_networks(Architecture())
    publish(tmp_path / "model", networks)
    server = start_server("--learner", "off", "--model", tmp_path / "model", *store_flags)
    scenario = stream(25)
    run = replay(server, scenario)
    assert run.outcome == simulate(scenario, Model.load(tmp_path / "model").ensemble())
    assert metric(server.client, "raise_vote_ties_total") > 10
    assert run.report["answers_by_policy"] == {"raise": scenario.task_count}
    total = metric(server.client, "raise_workflow_flowtime_seconds_sum", pool="p")
    assert total == pytest.approx(sum(run.outcome.flowtimes), rel=1e-12)


def test_a_replay_across_kills_equals_an_unbroken_one(start_server, store_flags):
    servers = [start_server("--learner", "off", *store_flags)]

    def kill_and_restart(done):
        if done in (5, 14):
            before = servers[-1].status("p")
            servers[-1].kill()
            servers.append(start_server("--learner", "off", *store_flags, port=servers[0].port))
            assert servers[-1].status("p") == before
            assert before["workflows"]["running"] > 0

    scenario = stream(25)
    run = replay(servers[0], scenario, after_workflow=kill_and_restart)
    assert len(servers) == 3
    assert run.outcome == simulate(scenario, Model.load().ensemble())


def test_recovery_does_not_ask_the_policy_again(start_server, store_flags):
    server = start_server("--policy", "est", *store_flags)
    server.post("/machines", machines=[{"id": "slow", "speed": 1}, {"id": "fast", "speed": 99}])
    server.post("/workflows", id="w", tasks=[{"id": "a", "workload": 500}])
    answer = server.post("/assign", workflow_id="w", task_id="a")
    assert answer["machine_id"] == "slow"
    server.kill()
    assert start_server(*store_flags).post("/assign", workflow_id="w", task_id="a") == answer


def test_the_learner_swaps_weights_under_concurrent_requests(start_server, store_flags):
    # Each mode on one store, since a run is slow. Other tests have a learner's process on Redis.
    mode = "thread" if "--redis-url" in store_flags else "process"
    server = start_server("--learner", mode, "--window", 32, *UNGATED, *store_flags)
    server.post("/machines", machines=[{"id": f"m{s}", "speed": s} for s in (1, 2, 4)])
    enough = threading.Event()

    def engine(name):
        versions = []
        with closing(PoolClient(server.url, "default")) as client:
            for number in range(20_000):
                ids = {"workflow_id": f"{name}-{number}", "task_id": "a"}
                client.call("/workflows", {"id": ids["workflow_id"], "tasks": [{"id": "a"}]})
                answer = client.call("/assign", ids)
                client.call("/events", {"events": [{"type": "task_finished", **ids}]})
                assert answer["policy"] == "raise"
                versions.append(answer["model_version"])
                if answer["model_version"] >= 5 and len(set(versions)) >= 3:
                    enough.set()
                # The pause leaves the niced learner some of a busy machine.
                if enough.wait(0.02):
                    break
        return versions

    with ThreadPoolExecutor(4) as threads:
        seen = list(threads.map(engine, "abcd"))
    assert enough.is_set()
    assert all(versions == sorted(versions) for versions in seen)
    assert metric(server.client, "raise_errors_total") == 0
    assert metric(server.client, "raise_learner_windows_total") >= 4
    assert server.status()["learner"]["last_window"]["actors_updated"] == 5


def test_every_answer_comes_whole_from_the_version_that_it_names(start_server, tmp_path):
    """Each probe meets idle machines and the same history, so only the weights can differ."""
    architecture = Architecture(prior_weight=0, actor_hidden=8, critic_hidden=8, members=1)
    speeds = machines(**{f"m{s}": s for s in (1, 2, 4, 8, 16, 32)})
    server = start_server("--learner", "external")
    folder = PoolModels(tmp_path / "data", Model.load()).store("p").folder
    versions = [scrambled_networks(architecture, seed) for seed in range(7)]
    publish(folder, versions[0])
    answered = []
    with closing(PoolClient(server.url, "p")) as client:
        client.call("/machines", {"machines": speeds, "clock": "virtual"})
        for number in range(20_000):
            ids = {"workflow_id": str(number), "task_id": str(number)}
            body = {"task_id": str(number), "task": {"workload": 32}, "time": 1000 * number}
            answer = client.call("/assign", body)
            finished = {"type": "task_finished", **ids, "time": answer["expected_finish"]}
            client.call("/events", {"events": [finished]})
            version = answer["model_version"]
            if version == len(versions):
                break
            # Requests go on without a pause while the swap happens.
            if not answered or version != answered[-1][0]:
                publish(folder, versions[version])
            answered.append((version, answer["machine_id"]))

    probes = Scenario(speeds, [Arrival(1000 * i, str(i), dag(a=32)) for i in range(len(answered))])
    ensembles = [Ensemble(architecture, weights_of(networks), 0) for networks in versions]
    expected = [simulate(probes, ensemble).placements for ensemble in ensembles]
    assert answered == [(v, speeds[expected[v - 1][i]].id) for i, (v, _) in enumerate(answered)]
    assert {version for version, _ in answered} == set(range(1, 7))
    assert len({machine for _, machine in answered}) > 2


def test_sigterm_does_not_wait_for_a_stalled_client(start_server):
    server = start_server()
    with socket.create_connection(("127.0.0.1", server.port)) as stalled:
        stalled.sendall(b"POST /assign HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\n{")
        server.status()
        server.process.terminate()
        assert server.process.wait(timeout=60) == -signal.SIGTERM


def test_a_killed_learner_comes_back_and_none_outlives_the_server(start_server):
    server = start_server("--window", 16, *UNGATED)
    replay(server, stream(1), "first")
    [first] = wait_for(psutil.Process(server.process.pid).children, "the learner")
    first.kill()
    replay(server, stream(2), "second")
    wait_for(lambda: server.status("second")["learner"]["windows"] >= 3, "learning to go on")
    assert metric(server.client, "raise_learner_restarts_total") == 1

    [second] = psutil.Process(server.process.pid).children()
    assert second.nice() == 19
    version = server.status("second")["model"]["version"]
    server.kill()
    wait_for(lambda: has_ended(second), "the learner to end")
    assert start_server("--learner", "off").status("second")["model"]["version"] >= version > 1


def test_learn_serves_a_server_from_outside(start_server, store_flags, tmp_path):
    flags = ["--window", "16", *UNGATED, *store_flags]
    server = start_server("--learner", "external", *flags)
    replay(server, stream(2))
    with start_command("learn", "--data-dir", tmp_path / "data", *flags) as learner:
        try:
            wait_for(lambda: server.status("p")["learner"]["windows"] >= 3, "three windows")
        finally:
            learner.terminate()
    assert learner.returncode == 0
    assert psutil.Process(server.process.pid).children() == []


def test_a_bad_start_is_one_clear_line(start_server, tmp_path):
    taken = start_server("--learner", "off").port
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "journal.sqlite3").write_text("not a database" * 100)
    for flags, words in [
        (["--port", taken], f"cannot listen on 127.0.0.1:{taken}"),
        (["--port", 0, "--data-dir", tmp_path / "data"], "another server is using"),
        (["--port", 0, "--model", tmp_path / "nothing"], "no model in"),
        (["--port", 0, "--data-dir", tmp_path / "broken"], "journal.sqlite3"),
        (["--port", 0, "--redis-url", "localhost"], "Redis URL"),
        (["--port", 0, "--redis-url", f"unix://{tmp_path}/none.sock"], "cannot use Redis"),
    ]:
        result = run_command("serve", *flags, cwd=tmp_path)
        assert result.returncode == 1
        [line] = result.stderr.splitlines()
        assert words in line
