"""The reader of Snakemake's records, on folders that the tests write."""

import json
import os
import sqlite3
import time
from base64 import urlsafe_b64encode
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from service.core.errors import InvalidInputError
from simulator_client.files.histories import history as limits
from simulator_client.files.histories.snakemake import read_snakemake, workdir_of

T0, DAY, MIB = 1_780_000_000, 86_400, 2**20
LOCAL, REMOTE = "host: box\nProvided cores: 4\n", "Provided remote nodes: 9\n"
COLUMNS = "s\th:m:s\tmax_rss\tmean_load\tcpu_time"


class Folder:
    def __init__(self, path):
        self.path = path

    def write(self, name, text, modified=None):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if modified:
            os.utime(path, (T0 + modified,) * 2)

    def record(self, output, rule, start, end, inputs=(), kind="metadata", **more):
        fields = {"rule": rule, "input": inputs, "starttime": T0 + start, "endtime": T0 + end}
        name = urlsafe_b64encode(output.encode()).decode()
        self.write(f".snakemake/{kind}/{name}", json.dumps({"job_hash": int(end)} | fields | more))

    def log(self, arrival, header, *events, zone=0):
        name = datetime.fromtimestamp(T0 + arrival + zone, UTC).strftime("%Y-%m-%dT%H%M%S.%f")
        lines = (f"[{time.asctime(time.gmtime(T0 + at + zone))}]\n{text}\n" for at, text in events)
        self.write(f".snakemake/log/{name}.snakemake.log", header + "".join(lines))

    def read(self):
        return read_snakemake(self.path)

    def tasks(self):
        (run,) = self.read().runs
        return {task.id: task for task in run.tasks}


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def job(rule, number, **fields):
    lines = (f"\n    {name}: {value}" for name, value in {"jobid": number, **fields}.items())
    return f"rule {rule}:{''.join(lines)}"


def finished(number, rule="any"):
    return f"Finished jobid: {number} (Rule: {rule})"


def times(task):
    return [each and round(each - T0, 2) for each in (task.submit, task.start, task.end)]


def test_a_working_folder_is_found_from_itself_and_from_its_metadata(folder, monkeypatch):
    assert workdir_of(folder.path) is None
    folder.record("a", "make", 0, 1)
    for inner in ("", ".snakemake", ".snakemake/metadata"):
        assert workdir_of(folder.path / inner) == folder.path
    assert workdir_of(folder.path / "metadata") is None
    monkeypatch.chdir(folder.path / ".snakemake")
    assert workdir_of(Path()) == workdir_of(Path("metadata")) == folder.path


def test_metadata_alone_gives_jobs_edges_and_a_run_for_each_burst(folder):
    folder.record("a.1", "split", 0, 10)
    folder.record("a.2", "split", 0, 10)
    folder.record("dir", "unpack", 10, 5000, ["a.1", "a.2"])
    folder.record("b", "use", 5001, 5010, ["dir/deep/file", "outside"])
    folder.record("c", "use", 3 * DAY, 3 * DAY + 5, ["b"])
    history = folder.read()
    assert [[(task.id, task.type, task.parents) for task in run.tasks] for run in history.runs] == [
        [
            ("split[a.1]", "split", ()),
            ("unpack[dir]", "unpack", ("split[a.1]",)),
            ("use[b]", "use", ("unpack[dir]",)),
        ],
        [("use[c]", "use", ())],
    ]
    assert history.notes == ["2 runs without a log, told from others by pauses"]


@pytest.mark.parametrize("starts", [(100.004, 200.004), (-DAY, 100 - DAY)], ids=["first", "rerun"])
def test_starts_of_remote_jobs_are_not_believed_even_without_a_log(folder, starts):
    folder.record("a", "first", starts[0], 100)
    folder.record("b", "second", starts[1], 200, ["a"])
    assert [times(task) for task in folder.tasks().values()] == [
        [None, None, 100],
        [None, None, 200],
    ]
    assert folder.read().placer == "batch"


@pytest.mark.parametrize("zone", [0, -8 * 3600, 5 * 3600 + 2700])
def test_a_remote_job_has_its_logged_submission_in_any_time_zone(folder, zone):
    folder.record("a", "first", -DAY, 100.25)
    folder.record("b", "second", 200.5, 200.5, ["a"])
    folder.write("a", "12345")
    folder.write("b.tsv", f"{COLUMNS}\n30\t-\t100\t150\t40\n20\t-\t200\tNA\t10\n")
    resources = "mem_mb=1000, gres=gpu:a100:2, slurm_extra=a, b"
    second = job(
        "second", 1, input="a", output="b", benchmark="b.tsv", threads=4, resources=resources
    )
    events = [
        (3, job("first", 2, output="a")),
        (100, finished(2)),
        (100, second),
        (200, finished(1)),
    ]
    folder.log(1.5, REMOTE, *events, zone=zone)
    history = folder.read()
    first, second = history.runs[0].tasks
    assert (history.placer, history.machines, history.runs[0].arrival) == ("batch", [], T0 + 1.5)
    assert (times(first), first.runtime) == ([3.5, None, 100.25], None)
    assert (times(second), second.runtime) == ([100.25, None, 200.5], 50)
    assert (second.cores, second.memory, second.gpus, second.size) == (4, 1e9, 2, 5)
    assert (second.used_cores, second.used_memory) == (1.0, 200 * MIB)


def test_the_database_is_read_as_the_files_are(folder):
    folder.write(".snakemake/metadata.db", "")
    columns = "target, rule, input, log, shellcmd, job_hash, incomplete, starttime, endtime"
    rows = [
        ("a", "first", "[]", "[]", None, 1, 0, T0, T0 + 1.25),
        ("b", "second", '["a"]', "[]", None, 2, 0, T0 + 2, T0 + 3),
        ("c", None, None, None, None, None, 1, T0 + 4, None),
    ]
    with closing(sqlite3.connect(folder.path / ".snakemake/metadata.db")) as database, database:
        database.execute(f"CREATE TABLE snakemake_metadata ({columns})")
        database.executemany("INSERT INTO snakemake_metadata VALUES (?,?,?,?,?,?,?,?,?)", rows)
    first, second = folder.tasks().values()
    assert (times(first), second.parents) == ([0, 0, 1.25], ("first[a]",))
    assert "1 output of a job that never ended left out" in folder.read().notes


def test_slurm_counts_memory_in_mebibytes(folder):
    resources = "mem_mb_per_cpu=100, cpus_per_task=3"
    events = [(0, job("a", 1, output="a", resources=resources)), (9, finished(1))]
    folder.log(0, "SLURM run ID: 7\n" + REMOTE, *events)
    assert (folder.tasks()["a"].cores, folder.tasks()["a"].memory) == (3, 300 * MIB)


def test_a_log_keeps_an_invocation_whose_metadata_and_benchmark_were_overwritten(folder):
    block = job("make", 1, output="a", benchmark="a.tsv", wildcards="unit=2, sample=x")
    folder.log(0, LOCAL, (2, block), (60, "Finished job 1."), zone=3600)
    folder.log(DAY, LOCAL, (DAY + 2, block), (DAY + 12, finished(1)), zone=3600)
    folder.log(2 * DAY, "Nothing to be done.\n")
    folder.record("a", "make", DAY + 2.25, DAY + 12.25)
    folder.write("a.tsv", f"{COLUMNS}\n9.5\n")
    history = folder.read()
    old, new = (run.tasks[0] for run in history.runs)
    assert (old.id, old.machine) == (new.id, new.machine) == ("make[sample=x,unit=2]", "box")
    assert (times(old), old.runtime) == ([2.5, 2.5, 60.5], None)
    assert (times(new), new.runtime) == ([DAY + 2.25, DAY + 2.25, DAY + 12.25], 9.5)
    assert [(machine.id, machine.slots) for machine in history.machines] == [("box", 4)]


def test_a_group_is_one_task_that_runs_level_by_level(folder):
    members = [
        job("b", 2, input="p", output="b", threads=2, benchmark="b.tsv"),
        job("c", 3, input="b", output="c", threads=2, benchmark="c.tsv"),
        job("a", 1, output="p (pipe)", benchmark="a.tsv"),
    ]
    stamp = f"\n[{time.asctime(time.gmtime(T0))}]\n"
    group = "group job 1f (jobs in lexicogr. order):" + "".join(
        (stamp + member).replace("\n", "\n    ") for member in members
    )
    ends = [(50, finished(number)) for number in (1, 2, 3)]
    folder.log(
        0, REMOTE, (0, group), *ends, (50, job("d", 4, input="c", output="d")), (70, finished(4))
    )
    for name, seconds in {"a": 10, "b": 11, "c": 5}.items():
        folder.write(f"{name}.tsv", f"{COLUMNS}\n{seconds}\n")
    group, after = folder.tasks().values()
    assert (group.id, group.type, group.runtime, group.cores) == ("group:a", "a+b+c", 16, 3)
    assert after.parents == ("group:a",)


def test_jobs_with_a_message_and_quiet_runs_are_joined_to_their_logs(folder):
    folder.log(0, LOCAL, (1, "Job 1: hello\nReason: Forced execution"), (9, finished(1, "greet")))
    folder.record("a", "greet", 1.5, 9.5)
    folder.write(
        f".snakemake/log/{datetime.fromtimestamp(T0 + DAY, UTC):%FT%H%M%S}.snakemake.log", ""
    )
    folder.record("b", "quiet", DAY + 3, DAY + 8)
    runs = folder.read().runs
    assert [(run.arrival - T0, [task.type for task in run.tasks]) for run in runs] == [
        (0, ["greet"]),
        (DAY, ["quiet"]),
    ]


def test_benchmarks_that_no_log_names_are_found_by_rule_and_words_or_by_time(folder):
    for number, sample in enumerate(["s1", "s2", "1_2", "2_1"]):
        folder.record(f"out/{sample}.bam", "bwa_mem", 0, 50 + number)
    folder.record("total", "merge", 60, 70)
    folder.write("benchmarks/bwa_mem/s2.txt", f"{COLUMNS}\n42\n")
    folder.write("benchmarks/bwa_mem/2_1.txt", f"{COLUMNS}\n43\n", modified=53)
    folder.write("logs/last.benchmark", f"{COLUMNS}\n7\n", modified=70)
    extended = {"s": 41, "rule_name": "bwa_mem", "threads": 8, "wildcards": {"sample": "s1"}}
    extended |= {"resources": {"mem_mb": 5}, "input_size_mb": {"gone": 1.5}}
    folder.write("benchmarks/s1.jsonl", json.dumps(extended))
    folder.write("benchmarks/notes.md", "not a benchmark")
    tasks = folder.tasks()
    assert [task.runtime for task in tasks.values()] == [41, 42, None, 43, 7]
    first = tasks["bwa_mem[sample=s1]"]
    assert (first.cores, first.memory, first.size) == (8, 5e6, 1.5 * MIB)


def test_unfinished_jobs_and_damaged_files_are_noted(folder):
    folder.record("a", "good", 0, 5)
    folder.record("c", "killed", 0, 0, kind="incomplete")
    folder.record("d", "bad", 0, 5, input=7)
    folder.write(".snakemake/metadata/Yg==", '{"rule": "cut sh')
    folder.write(".snakemake/metadata/.DS_Store", "")
    folder.write("a.tsv", f"{COLUMNS}\nsoon\n")
    good = job("good", 1, output="a", benchmark="a.tsv")
    folder.log(0, LOCAL, (0, good), (0, job("killed", 2, output="c")), (5, finished(1)))
    assert [*folder.tasks()] == ["good"]
    assert folder.read().notes == [
        "2 records of metadata that cannot be parsed left out",
        "1 benchmark file that cannot be read ignored",
        "1 job that never ended left out",
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [("metadata/YQ==", "no job that has ended; some metadata"), ("metadata.db", "metadata.db")],
)
def test_a_folder_with_nothing_to_read_is_refused(folder, name, message):
    folder.write(f".snakemake/{name}", "neither JSON nor a database")
    with pytest.raises(InvalidInputError, match=message):
        folder.read()


def test_too_many_jobs_are_refused(folder, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ATTEMPTS", 1)
    folder.record("a", "make", 0, 1)
    folder.record("b", "make", 0, 2)
    with pytest.raises(InvalidInputError, match="the limit"):
        folder.read()
