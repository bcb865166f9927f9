"""`snakemake --scheduler raise` with the local executor. Slower cases need LONG=1."""

# ruff: noqa: F811

import getpass
import os
import signal
import socket

import psutil
import pytest

import raise_client
from support.marks import long
from support.processes import wait_for
from support.snakemake_runs import project, workflows_in  # noqa: F401

GATED = """
    rule all:
        input: expand("out/{n}", n=range(int(config.get("jobs", 6))))
    rule work:
        output: "out/{n}"
        shell: "echo $$ > pid-{wildcards.n}; " + note("{wildcards.n}") + gate("{wildcards.n}") \
            + "touch {output}"
"""
RANKED = """
    rule all:
        input: expand("low/{n}", n=range(3)), "high", "asked"
    rule low:
        output: touch("low/{n}")
        shell: note("low")
    rule high:
        output: touch("high")
        priority: 5
        shell: note("high")
    rule before:
        output: touch("before")
        shell: note("before")
    rule asked:
        input: "before"
        output: touch("asked")
        shell: note("asked")
"""


def share_host(api, slots):
    api.declare_machines([{"id": socket.gethostname(), "slots": slots}])


def busy_slots(api):
    return sum(machine["busy_slots"] for machine in api.status()["machines"])


def test_a_workflow_reaches_the_service_as_its_snakefile_has_it(project, api):
    run = project("""
        rule all:
            input: "gathered", "flaky", "piped", "sized"
        checkpoint split:
            output: directory("parts")
            threads: 2
            resources: mem="1GB", gpus=1, runtime="2h", licence=3
            shell: note("split") + "until [ -e tried ]; do sleep 0.05; done; sleep 0.3; "
                "mkdir parts; echo abc > parts/a; echo abcdef > parts/b"
        rule part:
            input: "parts/{name}"
            output: "done/{name}"
            shell: note("part") + "cp {input} {output}"
        def parts(wildcards):
            folder = checkpoints.split.get().output[0]
            return expand("done/{name}", name=[n for n in os.listdir(folder) if n[0] != "."])
        rule gather:
            input: parts
            output: "gathered"
            shell: note("gather") + "cat {input} > {output}"
        rule sized:
            input: "gathered"
            output: touch("sized")
            resources: mem_mib=lambda wildcards, input: len(open(input[0]).read())
            shell: note("sized")
        # Its retry needs all the memory, and so waits while the checkpoint ends.
        rule flaky:
            output: touch("flaky")
            retries: 1
            resources: mem_mb=lambda wildcards, attempt: 1000 * attempt
            shell: note("flaky") + "[ -e tried ] || ! touch tried"
        rule source:
            output: pipe("stream")
            shell: note("source") + "echo x > {output}"
        rule sink:
            input: "stream"
            output: "piped"
            shell: note("sink") + "cat {input} > {output}"
    """)
    limits = ["--cores", 5, "--resources", "mem_mb=2000", "gpus=1"]
    run.run("--dry-run", *limits)
    with pytest.raises(raise_client.NotFoundError):
        api.status()

    run.run("--scheduler-raise-priority", 2, *limits)
    once = ["gather", "sink", "sized", "source", "split"]
    assert sorted(run.ran) == sorted([*once, "flaky", "flaky", "part", "part"])
    [workflow] = workflows_in(api)
    tasks = workflow["tasks"]
    assert (workflow["status"], workflow["priority"]) == ("finished", 2)
    assert workflow["owner"] == getpass.getuser()
    split = tasks["split"]
    assert (split["type"], split["slots"], split["workload"]) == ("split", 2, 7200)
    assert split["resources"] == {"memory": 1e9, "gpu": 1}
    assert (tasks["part[name=a]"]["size"], tasks["part[name=b]"]["size"]) == (4, 7)
    assert tasks["sized"]["parents"] == ["gather"]
    assert tasks["sized#2"]["resources"]["memory"] == pytest.approx(11 * 2**20, rel=0.1)
    assert (tasks["flaky"]["failures"], tasks["flaky#2"]["resources"]) == (1, {"memory": 2e9})
    assert (tasks["group:sink"]["type"], tasks["group:sink"]["slots"]) == ("sink+source", 2)
    assert {id for id, task in tasks.items() if task["status"] != "finished"} == {"flaky", "sized"}
    status = api.status()
    assert status["assignments"] == 8
    assert all(machine["state"] == "lost" for machine in status["machines"])


@pytest.mark.parametrize("host_slots", [pytest.param(None, marks=long), 8])
def test_priorities_give_the_order_within_snakemakes_own_limits(project, api, host_slots):
    if host_slots:
        share_host(api, host_slots)
    run = project(RANKED)
    run.run("--cores", 1, "--prioritize", "asked")
    assert run.ran == ["before", "asked", "high", "low", "low", "low"]
    assert [each["status"] for each in workflows_in(api)] == ["finished"]


def test_two_runs_share_a_host_and_each_can_be_stopped(project, api):
    share_host(api, 2)
    first, second = project(GATED), project(GATED)
    first.start("--cores", 4, "--scheduler-raise-owner", "a")
    first.wait_until(lambda: len(first.ran) == 2, "the first run to fill the host")
    second.start("--cores", 1, "--scheduler-raise-owner", "b")
    second.wait_until(lambda: api.status()["tasks_waiting"] == 10, "the second run's offers")
    first.write(f"go-{first.ran[0]}")
    second.wait_until(lambda: second.ran, "the second owner's turn")
    assert len(first.ran) == 2

    api.report([{"type": "workflow_cancelled", "workflow_id": workflows_in(api)[0]["id"]}])
    assert "an operator has cancelled this run" in first.finish(code=1)
    assert not psutil.pid_exists(int((first.folder / f"pid-{first.ran[1]}").read_text()))
    # The second run is held to one core, and must not keep the room that it cannot use.
    second.wait_until(lambda: (busy_slots(api), api.status()["tasks_waiting"]) == (1, 0), "room")

    os.killpg(second.processes[0].pid, signal.SIGINT)
    assert "Terminating processes on user request" in second.finish(code=1)
    assert (len(first.ran), len(second.ran), busy_slots(api)) == (2, 1, 0)
    one, other = workflows_in(api)
    assert (one["status"], other["status"]) == ("cancelled", "cancelled")
    assert one["engine"] != other["engine"]


def test_a_rerun_frees_what_a_killed_run_held_and_a_failed_run_is_not_finished(project, api):
    share_host(api, 2)
    run = project(
        GATED
        + """
    rule broken:
        output: "never"
        priority: 1
        shell: note("broken") + "false"
    """
    )
    run.start("--cores", 2)
    run.wait_until(lambda: len(run.ran) == 2, "the host to fill")
    run.kill()
    run.write("go")
    run.run("all", "never", "--cores", 2, "--keep-going", "--nolock", "--rerun-incomplete", code=1)
    assert sorted(run.ran[2:]) == [*"012345", "broken"]
    killed, failed = workflows_in(api)
    assert (killed["status"], failed["status"], busy_slots(api)) == ("cancelled", "cancelled", 0)
    assert killed["engine"] == failed["engine"]
    assert sum(task["status"] == "finished" for task in failed["tasks"].values()) == 6


def test_the_run_goes_on_without_the_service_which_then_takes_over(project, start_server, pool):
    server = start_server("--learner", "off")
    run = project(GATED, server.url)
    run.start("--cores", 1)
    run.wait_until(lambda: run.ran, "the first job")
    server.kill()
    run.write(f"go-{run.ran[0]}")
    run.wait_until(lambda: len(run.ran) == 2, "a job to start without the service")
    server = start_server("--learner", "off", port=server.port)
    run.wait_until(lambda: "has the state of" in run.log, "the sync")
    before = server.status(pool)["assignments"]
    run.write("go")
    run.finish()
    assert sorted(run.ran) == [*"012345"]
    status = server.status(pool)
    assert (status["assignments"] - before, status["workflows"]["finished"]) == (4, 1)


@long
def test_a_failure_stops_the_run_and_its_offers(project, api):
    share_host(api, 2)
    run = project(
        GATED
        + """
    rule no_output:
        output: "never"
        priority: 1
        shell: note("no_output")
    """
    )
    run.start("all", "never", "--cores", 2, "--latency-wait", 0)
    run.wait_until(lambda: "MissingOutputException" in run.log, "the failure")
    run.wait_until(lambda: (busy_slots(api), api.status()["tasks_waiting"]) == (1, 0), "room")
    run.write("go")
    run.finish(code=1)
    [workflow] = workflows_in(api)
    assert (len(run.ran), workflow["status"]) == (2, "cancelled")
    assert workflow["tasks"]["no_output"]["failures"] == 1


@long
def test_two_runs_in_one_folder_are_two_engines_and_sigterm_lets_jobs_end(project, api):
    run = project(GATED)
    first = run.start("out/0", "out/1", "--cores", 1)
    run.wait_until(lambda: len(run.ran) == 1, "the first run")
    run.start("out/2", "--cores", 1)
    run.wait_until(lambda: len(run.ran) == 2, "the second run")
    first.terminate()
    wait_for(lambda: api.status()["tasks_waiting"] == 0, "the first run to withdraw its offer")
    run.write("go")
    run.finish()
    assert (first.wait(60), len(run.ran)) == (1, 2)
    assert [each["status"] for each in workflows_in(api)] == ["cancelled", "finished"]
    assert len({each["engine"] for each in workflows_in(api)}) == 2


@long
def test_settings_come_from_a_profile_and_the_key_from_its_variable(project, start_server):
    server = start_server("--learner", "off", "--api-key", "k" * 32)
    run = project(RANKED)
    run.flags = ["--profile", "profile", "--cores", 1]
    settings = f"scheduler: raise\nscheduler-raise-url: {server.url}\nscheduler-raise-owner: lab\n"
    run.write("profile/config.yaml", settings)
    assert "cannot use the scheduling service" in run.run("high")
    run.run(SNAKEMAKE_SCHEDULER_RAISE_API_KEY="k" * 32)
    with raise_client.Client(server.url, pool="snakemake", api_key="k" * 32) as api:
        [workflow] = workflows_in(api)
    assert (workflow["owner"], workflow["status"], len(workflow["tasks"])) == ("lab", "finished", 5)


@long
def test_a_run_of_only_a_target_rule_is_no_workflow(project, api):
    log = project("rule all:\n    input: []").run("--cores", 1, "--forceall")
    assert "1 of 1 steps" in log
    assert ("cannot use" in log, workflows_in(api)) == (False, [])


@long
def test_touch_and_a_run_with_nothing_to_do_leave_no_trace(project, api):
    run = project(GATED)
    for number in range(6):
        run.write(f"out/{number}")
    run.run("--cores", 1, "--touch", "--forceall")
    assert "Nothing to be done" in run.run("--cores", 1)
    assert run.ran == []
    with pytest.raises(raise_client.NotFoundError):
        api.status()


@long
def test_run_blocks_zero_threads_and_a_snakefiles_own_error(project, api):
    run = project("""
        rule python:
            input: "light"
            output: touch("python")
            run: shell(note("python"))
        rule light:
            output: touch("light")
            threads: 0
            shell: note("light")
        rule wrong:
            input: "python"
            output: touch("wrong")
            resources: mem_mb=lambda wildcards, input: int(open(input[0]).read())
            shell: note("wrong")
    """)
    assert "invalid literal for int()" in run.run("wrong", "--cores", 1, code=1)
    assert run.ran == ["light", "python"]
    assert [each["status"] for each in workflows_in(api)] == ["cancelled"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--scheduler-raise-machines", "nodes.csv"], "line 2: the memory of 'a' is '24G'"),
        pytest.param(["--scheduler-raise-machines", "no.csv"], "cannot read it", marks=long),
        pytest.param(["--scheduler-raise-url", ""], "give --scheduler-raise-url", marks=long),
        pytest.param(["--scheduler-raise-url", "nonsense"], "nonsense", marks=long),
        pytest.param(["--scheduler-raise-timeout", "0"], "timeout", marks=long),
        pytest.param(["--scheduler-raise-priority", "nan"], "finite number", marks=long),
    ],
)
def test_a_wrong_setting_is_refused_before_any_job_runs(project, flags, message):
    run = project(RANKED)
    run.write("nodes.csv", "id,memory\na,24G\n")
    log = run.run("--cores", 1, *flags, code=1)
    assert message in log.partition("--scheduler raise: ")[2]
    assert ("Traceback" in log, run.ran) == (False, [])
