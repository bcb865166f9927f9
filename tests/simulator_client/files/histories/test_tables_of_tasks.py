"""Nextflow traces, sacct's output and plain CSV."""

import csv
import gzip
import io
import os
import re
import threading

import pytest

from service.core.errors import InvalidInputError
from simulator_client.files.histories import history as history_module
from simulator_client.files.histories.joining import joined
from simulator_client.files.histories.sacct import node_names
from simulator_client.files.walking import read_histories, read_traces
from support.commands import json_here, run_here

GIB = 2**30
NEXTFLOW = """task_id|hash|name|status|exit|submit|duration|realtime|%cpu|peak_rss
1|aa/01|FETCH|CACHED|0|2026-05-01 07:00:00.000|4s|200ms|10.0%|2 MB
2|aa/02|MAP (é 1)|FAILED|1|2026-05-20 10:00:00.000|32s|30s|-|-
3|aa/03|MAP (é 2)|COMPLETED|0|2026-05-20 10:00:00.500|1h 1m 5s|1h 1m|205.0%|1.5 GB
4|aa/04|MAP (é 1)|COMPLETED|0|2026-05-20 10:00:33.000|10m 2s|10m|190.0%|1 GB
5|aa/05|SUM|COMPLETED|0|2026-05-20 11:01:07.000|2.5s|750ms|99.0%|10 MB
6|aa/06|PLOT|ABORTED|-|2026-05-20 11:01:10.000|-|-|-|-"""
SACCT = """JobID|JobName|Account|AllocCPUS|ReqMem|Submit|Start|End|Elapsed|NodeList|State|MaxRSS
7|fold_1|x|4|8G|2026-05-20T10:00:00|2026-05-20T10:00:02|2026-05-20T10:30:02|00:30:00|a1|COMPLETED|
7.batch|batch|x|4|||2026-05-20T10:00:02|2026-05-20T10:30:02|00:30:00|a1|COMPLETED|1024K
8_1|scan|y|3|500Mc|2026-05-20T10:01:00|2026-05-20T10:30:02|2026-05-21T11:30:02|1-01:00:00|a1|TIMEOUT|
8_2|scan|y|3|2Gn|2026-05-20T10:01:00|2026-05-20T10:01:00|2026-05-20T10:03:10|02:10|a2|COMPLETED|
8_[3-9]|scan|y|3|2Gn|2026-05-20T10:01:00|Unknown|Unknown|00:00:00|None assigned|PENDING|
9|late|x|1|1G|2026-05-20T10:05:00|2026-05-20T10:06:00|2026-05-20T10:06:00|00:00|None|CANCELLED|
10|long|x|1|1G|2026-05-20T10:05:00|2026-05-20T10:06:00|Unknown|09:00:00|a2|RUNNING|"""
TASKS = """Workflow|Task|Parents|Start|End|Node|Cores|Memory (GiB)
w1|get||2026-05-20 10:00:00|2026-05-20 10:01:00|n1|1|2
w1|fit_1|get|2026-05-20 10:01:00|2026-05-20 10:11:00|n1|4|0.5
w1|sum|get fit_1|2026-05-20 10:11:00|2026-05-20 10:11:30|n2|1|
w2|get||2026-05-20 10:02:00|2026-05-20 10:02:45|n2|1|2"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "history"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return joined(read_histories([path], pytest.fail))

    return read


def tasks_of(history):
    return {task.id: task for run in history.runs for task in run.tasks}


def saved(text, separator, quoting=csv.QUOTE_MINIMAL):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, quoting=quoting).writerows(
        line.split("|") for line in text.splitlines()
    )
    return out.getvalue()


def with_header(text, change):
    header, _, rows = text.partition("\n")
    return f"{change(header)}\n{rows}"


FORMS = {
    "tabs": lambda text: saved(text, "\t"),
    "commas": lambda text: saved(text, ","),
    "semicolons, all quoted": lambda text: saved(text, ";", csv.QUOTE_ALL),
    "upper case": lambda text: with_header(text, str.upper),
    "words in headings": lambda text: with_header(
        text, lambda header: re.sub("(?<=[a-z])(?=[A-Z])|_", " ", header)
    ),
    "a title and empty rows": lambda text: "Runs, May\n\n" + text.replace("\n", "\n|||\n\n"),
    "spaces": lambda text: text.replace("|", " | "),
    "a separator at each end of line": lambda text: text.replace("\n", "|\n") + "|\n",
    "dates in words": lambda text: text.replace("2026-05-20T", "20 May 2026 "),
    "the day first": lambda text: text.replace("2026-05-01 ", "01/05/2026 ").replace(
        "2026-05-20 ", "20/05/2026 "
    ),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("text", [NEXTFLOW, SACCT, TASKS], ids=["nextflow", "sacct", "csv"])
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, text, form):
    assert read(FORMS[form](text)) == read(text)


def test_a_default_trace_has_retries_and_leaves_out_what_did_not_run(read):
    history = read(NEXTFLOW)
    [run] = history.runs
    assert [(t.id, t.runtime, t.failed, t.cores) for t in run.tasks] == [
        ("MAP (é 1)", 30, True, 2),
        ("MAP (é 2)", 3660, False, 2),
        ("MAP (é 1)", 600, False, 2),
        ("SUM", 0.75, False, 1),
    ]
    second = run.tasks[1]
    assert (second.type, second.tag, second.used_memory) == ("MAP", "é 2", 1.5 * GIB)
    assert (second.start - second.submit, second.end - second.submit) == (5, 3665)
    assert history.notes[:2] == ["1 cached task left out", "1 unfinished task left out"]


@pytest.mark.parametrize("tag", ["a;b", ";;", 'say "x";y', "a (b); c"])
def test_a_raw_trace_may_have_the_separator_in_a_tag(read, tag):
    history = read(
        "task_id;process;tag;name;status;cpus;memory;submit;start;complete;realtime;queue\n"
        f"1;CUT;{tag};CUT ({tag});COMPLETED;3;{GIB};1780000000000;1780000004000;1780000010000;"
        "5500;q"
    )
    [task] = tasks_of(history).values()
    assert (task.id, task.tag, task.cores, task.memory) == (f"CUT ({tag})", tag, 3, GIB)
    assert (task.runtime, task.seconds, task.labels, history.placer) == (5.5, 6, ("q",), "batch")


def test_namesakes_are_separate_tasks_and_joined_traces_are_separate_runs(read):
    trace = NEXTFLOW.replace("FAILED", "COMPLETED")
    first, second = read(f"{trace}\n{trace}").runs
    assert [task.id for task in first.tasks] == ["MAP (é 1)", "MAP (é 2)", "MAP (é 1) #2", "SUM"]
    assert second.tasks == first.tasks


def test_sacct_gives_a_run_for_each_job_or_array_that_ran(read):
    history = read(SACCT)
    assert [(run.id, run.owner, len(run.tasks)) for run in history.runs] == [
        ("7", "x", 1),
        ("8", "y", 2),
    ]
    found = {name: (t.type, t.seconds, t.memory, t.failed) for name, t in tasks_of(history).items()}
    assert found == {
        "7": ("fold", 1800, 8 * GIB, False),
        "8_1": ("scan", 90000, 1500 * 2**20, True),
        "8_2": ("scan", 130, 2 * GIB, False),
    }
    assert tasks_of(history)["7"].used_memory == 2**20
    assert history.notes == ["2 jobs that never started left out", "1 unfinished job left out"]


def test_sacct_splits_a_job_over_its_nodes_and_goes_by_elapsed_when_the_clocks_change(read):
    tasks = tasks_of(
        read(
            "JobID|JobName|Submit|Eligible|Start|End|Elapsed|NodeList|AllocTRES|TotalCPU\n"
            "5|a|b|2026-03-28T00:00:00|2026-03-29T01:00:00|2026-03-29T01:30:00|2026-03-29T03:30:00|"
            "01:00:00|g[09-10]|cpu=16,gres/gpu:a100=4,gres/gpu=4,gres/gpumem=80G,mem=64G|04:00:00"
        )
    )
    assert [*tasks] == ["5/1", "5/2"]
    for task, node in zip(tasks.values(), ["g09", "g10"], strict=True):
        assert (task.machine, task.cores, task.memory, task.gpus) == (node, 8, 32 * GIB, 2)
        assert (task.type, task.start - task.submit, task.seconds) == ("a|b", 1800, 3600)
        assert task.used_cores == 2


def test_lists_of_nodes():
    assert node_names("r[1-2]n[08,10],big") == ("r1n08", "r1n10", "r2n08", "r2n10", "big")


def test_a_plain_csv_has_workflows_parents_and_units(read):
    history = read(TASKS)
    assert [len(run.tasks) for run in history.runs] == [3, 1]
    _, fit, last = history.runs[0].tasks
    assert (fit.type, fit.seconds, fit.cores, fit.memory) == ("fit", 600, 4, GIB / 2)
    assert last.parents == ("get", "fit_1")
    runtimes = tasks_of(read("task,Runtime (min)\na,1.5\nb,20s"))
    assert [task.runtime for task in runtimes.values()] == [90, 20]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (NEXTFLOW.replace("|1h 1m|", "|long|"), "line 4: realtime is 'long'"),
        (NEXTFLOW[: NEXTFLOW.index("|COMPLETED")], "line 4: the status is ''.*cut short"),
        (NEXTFLOW.replace("2026-05-20", "02/05/2026"), "line 3: submit .* is ambiguous"),
        (NEXTFLOW.replace("2026-05-20 10:00:00.000", "1.77927E+12"), "line 3: .* has rounded"),
        (NEXTFLOW.replace("2026-05-20 10:00:00.000", "46162.4"), "line 3: .* count of days"),
        (NEXTFLOW.replace("%cpu", "script"), "leave them out of trace.fields"),
        (NEXTFLOW.partition("\n2|")[0], r"no task in the history ran \(1 cached task"),
        (SACCT.replace("|a2|C", "|a[1-99999]|C"), "line 5: NodeList .* up to 10,000 nodes"),
        (SACCT.replace("|8G|", "|lots|"), "line 2: ReqMem is 'lots'"),
        ("JobID|JobName|State\n1|a|COMPLETED", "neither Elapsed, nor Start and End"),
        ("JobID    JobName \n-------- ------- \n1        a", "unless it is given -P"),
        (TASKS.replace("get fit_1", "gone"), "the parent 'gone', which did not run"),
        (TASKS.replace("w2", "w1"), "'get' is in the workflow 'w1' twice"),
        (TASKS.replace("10:11:30", "10:10:30"), "line 4: the task ends .* before its start"),
        ("task,start,end\na,46162.40,46162.45", "a spreadsheet's count of days"),
        ("task,runtime\na,1\nTotal,1", "line 3: 'Total' looks like a row of totals"),
        ("task,runtime (h)\na,1:30", "1:30 is ambiguous"),
        ("task,submit,start,end\na,9,1,2", "ends before its submission"),
        ("task,runtime\na,0", "no task in the history has a run time above 0"),
        ("task,runtime\na,1,5", "line 2 has 3 cells .* decimal comma"),
        ('task,runtime\n"a,1\nb,2', "line 2: bad CSV"),
        ("task,runtime,runtime\na,1,2", "two columns are headed 'runtime'"),
        ("task,runtime\n" + "x" * 2**20, "over 1 MiB in one line"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_faulty_table_is_refused_with_the_place_and_the_cause(read, text, words):
    with pytest.raises(InvalidInputError, match=words):
        read(text)


@pytest.mark.parametrize("text", [NEXTFLOW, SACCT, TASKS], ids=["nextflow", "sacct", "csv"])
def test_too_many_tasks_are_refused(read, text, monkeypatch):
    monkeypatch.setattr(history_module, "MAX_ATTEMPTS", 2)
    with pytest.raises(InvalidInputError, match="over 2 tasks"):
        read(text)


def test_a_folder_is_read_past_broken_files_and_copies_count_once(tmp_path):
    for name, text in {
        "a.txt": SACCT,
        "copy.txt": SACCT,
        "cut.txt": NEXTFLOW.replace("|1h 1m|", "|long|"),
        "notes.md": "Hello",
        "work/ab/tasks.csv": TASKS,
        ".nextflow/history": "",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    remarks = []
    history = joined(read_histories([tmp_path], remarks.append))
    assert [*tasks_of(history)] == ["7", "8_2", "8_1"]
    assert "3 tasks that another file has too left out" in history.notes
    broken, skipped = remarks
    assert "cut.txt: line 4" in broken
    assert "notes.md" in skipped


def test_a_history_can_come_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[SACCT], daemon=True).start()
    assert [len(trace.dag) for _, trace in read_traces(pipe, pytest.fail)] == [1, 2]


@pytest.mark.parametrize(
    ("text", "workflows", "tasks", "seconds"),
    [(NEXTFLOW, 1, 3, 4260.75), (SACCT, 2, 3, 91930), (TASKS, 2, 4, 735)],
    ids=["nextflow", "sacct", "csv"],
)
def test_inspect_and_simulate_read_histories(tmp_path, text, workflows, tasks, seconds):
    (path := tmp_path / "history").write_text(text)
    found = json_here("inspect", path)
    assert [found[n] for n in ("workflows", "tasks", "total_runtime")] == [
        workflows,
        tasks,
        seconds,
    ]
    result = run_here("simulate", path, "-n", 4, "--policy", "eft")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("name", "tasks", "seconds"),
    [
        ("cases/default.trace.txt", 3, 5535.5),
        ("cases/separator-in-tag.trace.csv", 2, 60),
        ("cases/jobs.sacct.txt", 3, 97530),
        ("workflows/histories/rnaseq-1.trace.csv.gz", 433, 1718.675),
        ("workflows/histories/sarek-2.trace.csv.gz", 114, 2016.321),
    ],
)
def test_public_files_have_their_known_values(shared, name, tasks, seconds):
    found = json_here("inspect", shared / name)
    assert (found["tasks"], found["total_runtime"]) == (tasks, pytest.approx(seconds))


@pytest.mark.parametrize(("processes", "gibibytes"), [("", 8), ("2", 2)])
def test_a_steps_peak_memory_is_that_of_one_process(read, processes, gibibytes):
    history = read(
        "JobID|AllocCPUS|AllocGRES|NTasks|Elapsed|MaxRSS\n1|8|gpu:2(IDX:0-1)||01:00|\n"
        f"1.batch|8||1|01:00|10M\n1.0|8||{processes}|01:00|1G"
    )
    assert (tasks_of(history)["1"].used_memory, tasks_of(history)["1"].gpus) == (gibibytes * GIB, 2)


def test_an_array_in_two_exports_is_one_run(tmp_path, read):
    header, *rows = SACCT.splitlines()
    (tmp_path / "a").write_text("\n".join([header, *rows[:3]]))
    (tmp_path / "b").write_text("\n".join([header, *rows[2:]]))
    assert joined(read_histories([tmp_path], pytest.fail)).runs == read(SACCT).runs


@pytest.mark.parametrize("header", ["JobID,type,start,end", "task_id,tag,start,complete"])
def test_a_csv_with_an_engines_headings_is_still_a_csv(read, header):
    history = read(f"{header},machine,cores\n7,x,0,60,m,4")
    assert (history.format, tasks_of(history)["7"].cores) == ("CSV of tasks", 4)


def test_statuses_in_a_csv_and_edges_through_a_task_that_did_not_run(read):
    rows = "a,,1,Passed\nb,a,,cached\nc,b,1,137\nc,b,1,0\nd,c,1,OOMKilled"
    [run] = read(f"task,parents,runtime,status\n{rows}").runs
    assert [(task.id, task.failed, task.parents) for task in run.tasks] == [
        ("a", False, ()),
        ("c", True, ("a",)),
        ("c", False, ("a",)),
        ("d", True, ("c",)),
    ]


def test_tables_beside_workflow_files_are_not_taken_for_more_work(tmp_path):
    (tmp_path / "a.xml").write_text('<adag><job id="a" runtime="5"/></adag>')
    (tmp_path / "notes.csv").write_text("name,duration\nlunch,about an hour")
    (tmp_path / "timings.csv").write_text("task,runtime\na,5")
    remarks = []
    assert [path.name for path, _ in read_traces(tmp_path, remarks.append)] == ["a.xml"]
    assert ["not a workflow" in remarks[0], "name it to use it" in remarks[1]] == [True, True]


def test_an_empty_trace_of_an_aborted_launch_is_skipped(tmp_path):
    (tmp_path / "trace_0.txt").write_text(NEXTFLOW.partition("\n")[0])
    (tmp_path / "trace_1.txt").write_text(NEXTFLOW)
    assert [path.name for path, _ in read_traces(tmp_path, print)] == ["trace_1.txt"]
