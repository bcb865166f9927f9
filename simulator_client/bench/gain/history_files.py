"""Writes long histories in each format, for the benchmark of reading them."""

import json
import random
import time
from base64 import urlsafe_b64encode
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import NamedTuple

_FIRST_SUBMIT = 1_780_000_000.0
_STEPS, _PAGE = 20, 100


class _Task(NamedTuple):
    number: int
    step: str
    sample: str
    node: str
    submit: float
    start: float
    end: float
    peak: int


def _tasks(count: int) -> Iterator[_Task]:
    draw = random.Random(0)
    for number in range(count):
        submit = _FIRST_SUBMIT + 3.1 * number
        start = submit + draw.expovariate(1 / 30)
        end = start + draw.lognormvariate(5, 1.5)
        names = f"STEP_{number % _STEPS}", f"sample_{number // _STEPS}", f"n{draw.randrange(40)}"
        yield _Task(number + 1, *names, submit, start, end, draw.randrange(2**20, 2**33))


def _date(seconds: float, separator: str = "T", timespec: str = "seconds") -> str:
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None).isoformat(separator, timespec)


def _in_words(seconds: float) -> str:
    minutes, rest = divmod(seconds, 60)
    return f"{minutes // 60:.0f}h {minutes % 60:.0f}m {rest:.0f}s" if minutes else f"{rest:.1f}s"


def _clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 1440}-{minutes // 60 % 24:02}:{minutes % 60:02}:{rest:02}"


def _nextflow(tasks: Iterator[_Task]) -> Iterator[str]:
    yield "task_id\thash\tname\tstatus\texit\tsubmit\tduration\trealtime\t%cpu\tpeak_rss"
    for t in tasks:
        times = (
            _date(t.submit, " ", "milliseconds"),
            *map(_in_words, (t.end - t.submit, t.end - t.start)),
        )
        yield (
            f"{t.number}\tab/{t.number:06x}\tMAIN:{t.step} ({t.sample})\tCOMPLETED\t0\t"
            + "\t".join(times)
            + f"\t{t.peak % 4000 / 10}%\t{t.peak / 2**20:.1f} MB"
        )


def _raw_nextflow(tasks: Iterator[_Task]) -> Iterator[str]:
    """Rows are as wide as those of a trace with every field."""
    counters = "".join(f";counter{n}" for n in range(20))
    yield (
        "task_id;hostname;process;tag;name;status;cpus;memory;submit;start;complete;realtime;%cpu;"
        f"peak_rss;workdir{counters}"
    )
    for t in tasks:
        process = f"NFCORE_PIPELINE:PIPELINE:SUBWORKFLOW:{t.step}"
        times = (round(1000 * each) for each in (t.submit, t.start, t.end, t.end - t.start))
        yield (
            f"{t.number};{t.node};{process};{t.sample};{process} ({t.sample});COMPLETED;6;"
            f"{36 * 2**30};{';'.join(map(str, times))};{t.peak % 4000 / 10};{t.peak};"
            f"/data/work/{t.number:032x}{f';{t.peak}' * 20}"
        )


def _sacct(tasks: Iterator[_Task]) -> Iterator[str]:
    """Each job has a row for its batch step too."""
    yield "JobID|JobName|Account|Submit|Start|End|Elapsed|State|NodeList|AllocTRES|MaxRSS|TotalCPU"
    for t in tasks:
        dates = "|".join(map(_date, (t.submit, t.start, t.end)))
        rest = f"{dates}|{_clock(t.end - t.start)}|COMPLETED|{t.node}|cpu=4,mem=16G,node=1"
        busy = _clock(2 * (t.end - t.start))
        yield f"{t.number}|{t.step}|lab_{t.number % 7}|{rest}||{busy}"
        yield f"{t.number}.batch|batch|lab_{t.number % 7}|{rest}|{t.peak // 1024}K|{busy}"


def _csv(tasks: Iterator[_Task]) -> Iterator[str]:
    yield "workflow,task,parents,submit,start,end,machine,cores,memory"
    for t in tasks:
        parent = f"STEP_{(t.number - 2) % _STEPS}" * (t.step != "STEP_0")
        dates = ",".join(map(_date, (t.submit, t.start, t.end)))
        yield f"{t.sample},{t.step},{parent},{dates},{t.node},2,8 GiB"


def _write_airflow(count: int, folder: Path) -> None:
    tasks = _tasks(count)
    for page in range(0, count, _PAGE):
        instances = [
            {
                "task_id": t.step,
                "dag_id": "nightly",
                "dag_run_id": t.sample,
                "map_index": -1,
                "state": "success",
                "try_number": 1,
                "queued_when": f"{_date(t.submit)}Z",
                "start_date": f"{_date(t.start)}Z",
                "end_date": f"{_date(t.end)}Z",
                "duration": t.end - t.start,
                "hostname": t.node,
                "queue": "default",
                "pool_slots": 1,
                "operator": "BashOperator",
            }
            for t in islice(tasks, _PAGE)
        ]
        answer = {"task_instances": instances, "total_entries": count}
        (folder / f"page-{page:07}.json").write_text(json.dumps(answer))


def _write_snakemake(count: int, folder: Path) -> None:
    """Each job is in the log, and has a file of metadata and a benchmark file."""
    for name in (".snakemake/metadata", ".snakemake/log", "benchmarks"):
        (folder / name).mkdir(parents=True)
    with (folder / ".snakemake/log/2026-05-28T000000.000000.snakemake.log").open("w") as log:
        log.write("Provided remote nodes: 100\n")
        for t in _tasks(count):
            source, output = f"out/{t.number - 1}.txt", f"out/{t.number}.txt"
            benchmark = f"benchmarks/{t.number}.tsv"
            log.write(
                f"[{time.asctime(time.gmtime(t.submit))}]\nrule {t.step}:\n    input: {source}\n"
                f"    output: {output}\n    jobid: {t.number}\n    benchmark: {benchmark}\n"
                f"    reason: Missing output files: {output}\n    wildcards: sample={t.sample}\n"
                f"    resources: mem_mb=4000\n[{time.asctime(time.gmtime(t.end))}]\n"
                f"Finished jobid: {t.number} (Rule: {t.step})\n"
            )
            record = {"rule": t.step, "input": [source], "job_hash": t.number, "endtime": t.end}
            name = urlsafe_b64encode(output.encode()).decode()
            (folder / ".snakemake/metadata" / name).write_text(json.dumps(record))
            measures = f"{t.end - t.start:.2f}\t{t.peak / 2**20:.2f}\t95.00"
            (folder / benchmark).write_text(f"s\tmax_rss\tmean_load\n{measures}\n")


_FOLDERS = {"Airflow": _write_airflow, "Snakemake": _write_snakemake}
_TABLES = {"Nextflow": _nextflow, "raw Nextflow": _raw_nextflow, "sacct": _sacct, "CSV": _csv}
FORMATS = (*_TABLES, *_FOLDERS)


def write_history(name: str, count: int, folder: Path) -> None:
    if name in _FOLDERS:
        _FOLDERS[name](count, folder)
        return
    with (folder / "history.txt").open("w") as file:
        file.writelines(f"{line}\n" for line in _TABLES[name](_tasks(count)))
