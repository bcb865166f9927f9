"""The prediction suite: predicts from a real Snakemake run, and then runs it with the service."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from service.core.specs import MachineSpec
from simulator_client.bench.figures import Table
from simulator_client.bench.flowtime.snakemake_runs import CHECKOUT, install_snakemake
from simulator_client.bench.frame import Cases, Options, Result
from simulator_client.files.histories.history import History
from simulator_client.files.histories.joining import joined
from simulator_client.files.walking import read_histories
from simulator_client.gain.cluster import work_out_cluster
from simulator_client.gain.period import DEFAULT_TASKS, choose_period
from simulator_client.gain.summary import summarise
from simulator_client.replay.local_service import temporary_service

sys.path.append(str(CHECKOUT))
from examples.snakemake.cluster import Cluster
from examples.snakemake.main import POOL, WORKFLOWS
from examples.snakemake.workflows import SPEEDS, command, flowtimes

_CASE = "the Snakemake example"
_REPEATS = 3
_NODES = [MachineSpec(name, speed) for name, speed in SPEEDS.items()]


def cases(options: Options) -> Cases:
    return {_CASE: _table(options)}


def _table(options: Options) -> Iterator[Table]:
    install_snakemake()
    jobs = {("prediction", repeat): _predict_and_run for repeat in range(_REPEATS)}
    rows = [
        [
            f"{repeat + 1}, {flags}",
            f"{each['recorded']:.1f}",
            f"{each['replayed']:.1f}",
            "{1:.1f} ({0:.1f} to {2:.1f})".format(*each["predicted"]),
            f"{result['real']:.1f}",
        ]
        for (_, repeat), result in options.run_all(_CASE, jobs, 1).items()
        for flags, each in result["predictions"].items()
    ]
    yield Table(["mean flowtime (s)", "recorded", "replayed", "predicted", "real"], rows)


def _predict_and_run() -> Result:
    history, predictions = _record(None), {}
    for flags, machines in (("no flags", None), ("--machines", _NODES)):
        found = summarise(history, work_out_cluster(history, machines), DEFAULT_TASKS).prediction
        predictions[flags] = {
            "recorded": found.recorded,
            "replayed": found.replayed,
            "predicted": found.ours,
        }
    with temporary_service() as (url, _, _):
        real = choose_period(_record(url).runs, DEFAULT_TASKS).workflows
    return {"predictions": predictions, "real": fmean(each.flowtime or 0.0 for each in real)}


def _record(url: str | None) -> History:
    """Run the example, with the service if it has a URL, and read what Snakemake recorded."""
    with tempfile.TemporaryDirectory() as name, Cluster(folder := Path(name), SPEEDS) as cluster:
        flowtimes(WORKFLOWS, command(cluster, url, POOL), folder)
        return joined(read_histories([folder / each.name for each in WORKFLOWS], print))
