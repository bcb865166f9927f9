"""The reader of Snakemake's records, on what the real Snakemake writes."""

import subprocess
import time

import pytest

import raise_client
from examples.snakemake.cluster import Cluster
from examples.snakemake.workflows import Workflow, command, flowtimes
from simulator_client.files.histories.snakemake import read_snakemake
from support.marks import long
from support.snakemake_runs import VENV, install, workflows_in

SNAKEFILE = """
LONG = "/".join(["d" * 90] * 3)
rule all:
    input: "merged"
rule split:
    output: temp("{s}.a"), "{s}.b"
    threads: 2
    resources: mem_mb=500, gpu=1
    benchmark: repeat("bench/split/{s}.tsv", 2)
    shell: "sleep 0.05; echo aaaa > {output[0]}; touch {output[1]}"
rule folder:
    input: "{s}.a"
    output: directory("dir/{s}")
    benchmark: "bench/{s}.folder.jsonl"
    message: "making {output}"
    shell: "mkdir {output}"
rule flaky:
    output: LONG
    retries: 1
    shell: "if [ -e once ]; then touch {output}; else touch once; exit 1; fi"
rule merge:
    input: "dir/x", LONG
    output: touch("merged")
"""


@pytest.mark.parametrize("backend", ["file", pytest.param("db", marks=long)])
def test_a_local_run_is_read_with_and_without_its_log(tmp_path, backend):
    install()
    (tmp_path / "Snakefile").write_text(SNAKEFILE)
    flags = ["-c3", "--scheduler=greedy", "--benchmark-extended", "--persistence-backend", backend]
    before = time.time()
    subprocess.run([VENV / "bin/python", "-m", "snakemake", *flags], cwd=tmp_path, check=True)
    history = read_snakemake(tmp_path)
    (run,) = history.runs
    assert (history.notes, [machine.slots for machine in history.machines]) == ([], [3])
    assert [task.failed for task in run.tasks if task.id == "flaky"] == [True, False]
    tasks = {task.id: task for task in run.tasks}
    assert {name: {*task.parents} for name, task in tasks.items()} == {
        "split[s=x]": set(),
        "flaky": set(),
        "folder[s=x]": {"split[s=x]"},
        "merge": {"flaky", "folder[s=x]"},
    }
    split, folder = tasks["split[s=x]"], tasks["folder[s=x]"]
    assert before < run.arrival < split.start < split.end <= folder.start
    assert (split.cores, split.memory, split.gpus, folder.size) == (2, 5e8, 1, 5)
    assert split.runtime >= 0.1

    next(tmp_path.glob(".snakemake/log/*")).unlink()
    (run,) = read_snakemake(tmp_path).runs
    unlogged = {task.type: task for task in run.tasks}
    assert (len(run.tasks), len(unlogged["merge"].parents)) == (4, 2)
    assert (unlogged["split"].runtime, unlogged["split"].cores) == (split.runtime, 2)
    assert unlogged["folder"].parents == ("split[s=x]",)


@long
def test_a_remote_run_has_the_plugins_tasks_and_times_that_enclose_the_real_ones(
    tmp_path, start_server
):
    install()
    url = start_server("--learner", "off").url
    with Cluster(tmp_path, {"only": 2.0}) as cluster:
        flowtimes([Workflow("w", 0, [300, 100])], command(cluster, url, "pool"), tmp_path)
    lead = time.time() - time.monotonic()
    (run,) = read_snakemake(tmp_path / "w").runs
    with raise_client.Client(url, pool="pool") as api:
        (workflow,) = workflows_in(api)
    assert {task.id: (task.type, task.size, {*task.parents}) for task in run.tasks} == {
        name: (task["type"], task["size"], {*task["parents"]})
        for name, task in workflow["tasks"].items()
    }
    tasks = {task.id.replace("[sample=", " ").rstrip("]"): task for task in run.tasks}
    for ran in cluster.history:
        task = tasks[ran.job]
        slept = {"trim": 3, "align": 9, "merge": 2}[task.type] * task.size / 2000
        assert task.start is None
        assert slept - 0.01 <= task.runtime <= ran.end - ran.start
        assert task.submit - 1 <= ran.start + lead <= task.end - task.runtime
