"""`snakemake --scheduler raise` with the cluster-generic and Slurm executors."""

# ruff: noqa: F811

import re
import signal
import subprocess

import psutil
import pytest

from support.marks import long
from support.processes import has_ended, wait_for
from support.slurm import slurm_cluster
from support.snakemake_runs import EXAMPLE, VENV, project, workflows_in  # noqa: F401

# It keeps each job script, and starts it at once.
SUBMIT = """#!/bin/sh
cat "$2" >> scripts.log
NODE=$1 sh "$2" >> jobs.log 2>&1 &
"""
GENERIC = [
    *("--executor", "cluster-generic", "--jobs", 10, "--seconds-between-status-checks", 1),
    *("--cluster-generic-submit-cmd", "./submit {resources.raise_node}"),
]
PLAIN = """
    rule all:
        input: expand("out/{n}", n=range(4))
    rule work:
        output: touch("out/{n}")
        shell: note("{wildcards.n}") + gate("{wildcards.n}") + "true"
"""
# Sets a job's first mark back, as if it had run for an hour.
BACKDATE = '''"touch -d '1 hour ago' .snakemake/raise/*/started/*"'''
ODD_NAME = "a b;$(touch made)'"


def generic(project, snakefile, **options):
    run = project(snakefile, **options)
    run.write("submit", SUBMIT)
    return run


def test_jobs_and_groups_go_to_the_nodes_of_the_machine_file(project, api):
    api.declare_machines([{"id": "not-ours", "slots": 64, "resources": {"gpu": 8, "memory": 1e12}}])
    run = generic(
        project,
        """
        localrules: report
        rule report:
            input: "second", "trained"
            output: touch("report")
            shell: note("report")
        rule first:
            output: touch("first")
            group: "pair"
            resources: mem_mb=20000, licence=1
            shell: note("first")
        rule second:
            input: "first"
            output: touch("second")
            group: "pair"
            shell: note("second")
        rule train:
            output: touch("trained")
            threads: 16
            resources: gres="gpu:a100:2"
            shell: note("train") + "env >> env.log; [ -e tried ] || ! touch tried"
        """,
    )
    run.write("nodes.csv", f"id,cores,memory,gpus\n{ODD_NAME},2,32 GB,\ngpu,4,8 GB,2\n")
    flags = ["--scheduler-raise-machines", "nodes.csv", "--retries", 1, *GENERIC]
    run.run(*flags, SNAKEMAKE_SCHEDULER_RAISE_API_KEY="the-secret")
    pair = [("first", ODD_NAME), ("second", ODD_NAME)]
    assert sorted(run.placed) == sorted([*pair, ("report", "here"), *[("train", "gpu")] * 2])
    assert not (run.folder / "made").exists()
    for name in ("scripts.log", "env.log", "snakemake-0.log"):
        assert "the-secret" not in (run.folder / name).read_text()
    assert "--scheduler raise" not in (run.folder / "scripts.log").read_text().replace("'", "")
    [workflow] = workflows_in(api)
    train, group = workflow["tasks"]["train"], workflow["tasks"]["group:first"]
    assert (train["slots"], train["resources"]["gpu"], train["failures"]) == (4, 2, 1)
    assert (group["resources"], group["machine_id"]) == ({"memory": 20e9}, ODD_NAME)
    assert (workflow["status"], api.status()["assignments"]) == ("finished", 3)


def test_an_end_frees_its_node_and_teaches_its_run_time_before_snakemake_hears(project, api):
    api.declare_machines([{"id": "only"}])
    run = generic(project, PLAIN.replace("range(4)", "range(2)").replace('"true"', BACKDATE))
    run.write("go")
    run.write("status", "#!/bin/sh\n[ -e heard ] && echo success || echo running\n")
    run.start(*GENERIC, "--cluster-generic-status-cmd", "./status")

    def statuses():
        return {t["status"] for each in workflows_in(api) for t in each["tasks"].values()}

    run.wait_until(lambda: statuses() == {"finished"}, "both ends")
    assert sorted(run.placed) == [("0", "only"), ("1", "only")]
    [estimate] = api.status()["estimates"]
    assert 3000 < estimate["workload_p50"] < 4500
    run.write("heard")
    run.finish()
    assert [each["status"] for each in workflows_in(api)] == ["finished"]


@long
def test_with_the_service_killed_nodes_are_not_overfilled(project, start_server, pool):
    server = start_server("--learner", "off")
    server.post("/machines", pool, machines=[{"id": "a"}, {"id": "b"}])
    run = generic(project, PLAIN, url=server.url)
    run.start(*GENERIC)
    run.wait_until(lambda: len(run.ran) == 2, "both nodes to fill")
    server.kill()
    job, node = run.placed[0]
    run.write(f"go-{job}")
    run.wait_until(lambda: len(run.ran) == 3, "a job to start without the service")
    assert run.placed[2][1] == node
    assert (run.folder / "scripts.log").read_text().count("# properties") == 3
    server = start_server("--learner", "off", port=server.port)
    run.wait_until(lambda: "has the state of" in run.log, "the sync")
    before = server.status(pool)["assignments"]
    run.write("go")
    run.finish()
    status = server.status(pool)
    assert (sorted(run.ran), status["assignments"] - before) == ([*"0123"], 1)
    assert status["workflows"]["finished"] == 1


@long
@pytest.mark.parametrize(("nodes", "expected"), [("id\na\nb\n", {"a", "b"}), (None, {"here"})])
def test_with_the_service_down_from_the_start_every_job_runs_once(
    project, start_server, nodes, expected
):
    server = start_server("--learner", "off")
    server.kill()
    run = generic(project, PLAIN, url=server.url)
    run.write("go")
    flags = ["--scheduler-raise-machines", run.write("nodes.csv", nodes)] if nodes else []
    assert "cannot use the scheduling service" in run.run(*GENERIC, *flags)
    assert (sorted(run.ran), {node for _, node in run.placed}) == ([*"0123"], expected)


@long
def test_a_fault_in_the_plugin_does_not_stop_the_run(project, api):
    api.declare_machines([{"id": "a"}])
    fault = """
    from raise_client._engines.snakemake_run import Run
    Run._report_success = lambda *_: 1 / 0
    """
    run = generic(project, PLAIN + fault)
    run.write("go")
    run.start(*GENERIC)
    assert "the plugin has failed" in run.finish(may_fail_over=True)
    assert sorted(run.placed) == [(job, "a") for job in "0123"]
    assert api.status()["machines"][0]["queued"] == 0


@long
def test_a_name_is_left_out_where_quoting_would_not_hold_and_a_job_keeps_its_own_node(project, api):
    api.declare_machines([{"id": name} for name in (ODD_NAME, "-oOption", "a", "b")])
    run = generic(
        project,
        PLAIN.replace(
            "shell:", 'resources: raise_node=lambda w: "b" * (w.n < "2")\n        shell:'
        ),
    )
    run.write("go")
    log = run.run(*GENERIC, "--cluster-generic-submit-cmd", './submit "{resources.raise_node}"')
    nodes = dict(run.placed)
    assert (nodes["0"], nodes["1"], {nodes["2"], nodes["3"]} - {"a", "b"}) == ("b", "b", set())
    assert log.count("its name cannot go in the command") == 2
    assert not (run.folder / "made").exists()


SLURM_RULES = """
    rule all:
        input: "wide", "train", "own", "unknown"
    rule wide:
        output: touch("wide")
        threads: 2
        resources: slurm_extra="--nice=5"
        shell: note("wide")
    rule train:
        output: touch("train")
        resources: constraint="ssd"
        shell: note("train")
    rule own:
        output: touch("own")
        resources: slurm_extra="--nodelist=small"
        shell: note("own")
    rule unknown:
        output: touch("unknown")
        resources: constraint="big|ssd"
        shell: note("unknown")
"""
SLURM_NODES = "id,cores,labels\nbig-J1,2,\nsmall,1,ssd\n"
SLURM = [
    *("--executor", "slurm", "--jobs", 10, "--slurm-init-seconds-before-status-checks", 1),
    *("--seconds-between-status-checks", 1, "--slurm-status-command", "squeue"),
    *("--scheduler-raise-machines", "nodes.csv", "--slurm-no-account"),
    *("--default-resources", "mem_mb=100", "slurm_partition=main"),
]
UNUSABLE_NODES = "elsewhere,2,ssd\ndrained,2,ssd\nsilent,2,ssd\n"
SINFO = """#!/bin/sh
case "$*" in *--Node*) ;; *) echo 'main*'; exit 0 ;; esac
printf '%s\\n' 'elsewhere|gpu|idle' 'drained|main*|drained' 'silent|main*|idle*' \\
    'big-J1|main*|mixed' 'small|main*|idle~'
"""
# It logs its arguments and makes the rule's output, without the cost of another Snakemake.
SBATCH = """#!/bin/sh
case "$*" in *--wrap*) ;; *) exit 0 ;; esac
rule=$(echo "$*" | sed 's/.*--comment rule_\\([a-z]*\\).*/\\1/')
echo "$rule $*" | sed 's/--wrap.*//' >> ran.log
touch "$rule"
echo "$$|COMPLETED" >> states
echo $$
"""


def test_slurm_gets_a_nodelist_unless_only_slurm_can_place_the_job(project, api, monkeypatch):
    run = project(SLURM_RULES)
    run.write("nodes.csv", SLURM_NODES.replace("\n", f"\n{UNUSABLE_NODES}", 1))
    run.write("bin/sinfo", SINFO)
    run.write("bin/sbatch", SBATCH)
    run.write("bin/squeue", "#!/bin/sh\ncat states 2>/dev/null\ntrue\n")
    for name in ("sacct", "sacctmgr", "srun", "scancel"):
        run.write(f"bin/{name}", "#!/bin/sh\n")
    run.write("bin/scontrol", "#!/bin/sh\necho 'MinJobAge = 300 sec'\n")
    monkeypatch.setenv("PATH", str(run.folder / "bin"), prepend=":")
    run.run(*SLURM, PYTHONPATH=VENV / "slurm")
    lists = {rule: re.findall(r"--nodelist=(\S+)", line) for rule, line in run.placed}
    assert lists == {"wide": ["big-J1"], "train": ["small"], "own": ["small"], "unknown": []}
    assert "--nice=5" in dict(run.placed)["wide"]
    [workflow] = workflows_in(api)
    assert (workflow["status"], api.status()["assignments"]) == ("finished", 2)


@long
def test_a_real_slurm_runs_each_job_on_its_node(project, api):
    plain = """
    rule many:
        output: touch("many/{n}")
        shell: note("many[n={wildcards.n}]")
    """
    run = project(SLURM_RULES + plain)
    run.write("nodes.csv", SLURM_NODES + "elsewhere,2,ssd\ndrained,2,ssd\n")
    targets = ["all", *(f"many/{n}" for n in range(4))]
    nodes = {"big-J1": "CPUs=2 Features=big", "small": "CPUs=1 Features=ssd"}
    nodes |= dict.fromkeys(("elsewhere", "drained"), "CPUs=2 Features=ssd")
    with slurm_cluster(nodes, outside_main="elsewhere") as variables:
        drain = ["scontrol", "update", "NodeName=drained", "State=DRAIN", "Reason=test"]
        subprocess.run(drain, env={**variables}, check=True)
        # No job names a partition.
        run.run(*targets, *SLURM[:-1], PYTHONPATH=VENV / "slurm", **variables)
    [workflow] = workflows_in(api)
    placed = {
        id: task["machine_id"] for id, task in workflow["tasks"].items() if task["machine_id"]
    }
    assert (len(run.placed), len(placed), workflow["status"]) == (8, 6, "finished")
    assert placed.items() <= dict(run.placed).items()


@long
def test_the_example_finishes_every_workflow_though_the_service_is_killed(start_server):
    server = start_server("--learner", "off")
    command = [EXAMPLE / "run", server.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as example:
        wait_for(lambda: server.status("snakemake").get("assignments", 0) > 8, "some jobs")
        server.kill()
        output = example.communicate(timeout=300)[0]
    jobs = re.findall(r"^(\w+ +(?:trim s\d|align s\d|merge)) ", output, re.MULTILINE)
    assert (example.returncode, len(jobs), len({*jobs})) == (0, 21, 21)
    assert "cannot use the scheduling service" in output


@long
def test_an_interrupted_example_leaves_no_process_and_holds_no_node(start_server):
    server = start_server("--learner", "off")
    with subprocess.Popen([EXAMPLE / "run", server.url], stdout=subprocess.DEVNULL) as example:
        wait_for(lambda: server.status("snakemake").get("assignments", 0) > 4, "some jobs")
        started = psutil.Process(example.pid).children(recursive=True)
        example.send_signal(signal.SIGINT)
    status = server.status("snakemake")
    assert (example.returncode, status["workflows"]["running"]) == (130, 0)
    assert not any(machine["queued"] for machine in status["machines"])
    wait_for(lambda: all(map(has_ended, started)), "its processes to end", 20)
