"""The airflow suite: flowtime with the executor, beside Airflow's own CeleryExecutor."""

import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import fmean

import raise_client
from service.core.errors import UnavailableError
from simulator_client.bench.figures import Figure
from simulator_client.bench.frame import Cases, Options, Result
from simulator_client.replay.local_service import temporary_service

# The example has the DAGs and the cluster. It is in a checkout, and not in a wheel.
_CHECKOUT = Path(__file__).parents[3]
if not (_CHECKOUT / "examples" / "airflow").is_dir():
    raise UnavailableError("missing_file", "this suite needs a checkout, with its examples folder")
sys.path.append(str(_CHECKOUT))
from examples.airflow.cluster import HERE, Cluster, ClusterError, Worker  # noqa: E402

_WORKERS = tuple(Worker(f"w{n}", speed) for n, speed in enumerate((4.0, 2.0, 1.0, 0.5)))
# The seconds that each of the example's DAGs sleeps in all, at speed 1.
_WORK = {"report": 28, "ingest": 74, "train": 68}
_RUNS_OF_EACH = 3
# The sleep's share of the workers' time. Airflow's own overhead comes on top.
_LOAD = 0.7
_TARGET = 0.75
_CASE = "unequal workers"


def cases(options: Options) -> Cases:
    return {_CASE: _figure(options)}


def _figure(options: Options) -> Iterator[Figure]:
    if subprocess.run([HERE / "install"], check=False).returncode:
        raise UnavailableError("no_airflow", "could not install Airflow; see the lines above")
    key = repr(("airflow", _WORKERS, _WORK, _RUNS_OF_EACH, _LOAD))
    seeds = options.seeds(range(1, 6))
    jobs = {(key, seed): partial(_run, seed) for seed in seeds}
    runs = list(options.run_all(_CASE, jobs, processes=1).values())
    ours, alone, placed = (fmean(run[what] for run in runs) for what in ("ours", "alone", "placed"))
    by_seed = " ".join(f"{run['ours'] / run['alone']:.2f}" for run in runs)
    note = f"beside CeleryExecutor; by seed {by_seed}; placed {placed:.2f}"
    yield Figure(_CASE, ours, "s", alone, _TARGET, note=note)


def _arrivals(seed: int) -> list[tuple[float, str]]:
    """Return when each run arrives, and its DAG: a Poisson stream with a fixed count."""
    rng, dags = random.Random(seed), [*_WORK] * _RUNS_OF_EACH
    seconds = sum(_WORK[dag] for dag in dags) / sum(each.speed for each in _WORKERS) / _LOAD
    arrivals = sorted((rng.uniform(0, seconds), dag) for dag in dags)
    return [(at - arrivals[0][0], dag) for at, dag in arrivals]


def _run(seed: int) -> Result:
    """Run one stream on two Airflows at once, which differ only in their executors."""
    with ExitStack() as stack:
        url, _, _ = stack.enter_context(temporary_service(flags=("--learner", "off")))
        service = stack.enter_context(raise_client.Client(url, pool="airflow"))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raise-airflow-")))
        threads = stack.enter_context(ThreadPoolExecutor())
        clusters = [
            stack.enter_context(Cluster(folder / name, HERE / "dags.py", its_url))
            for name, its_url in (("ours", url), ("alone", None))
        ]
        list(threads.map(lambda cluster: cluster.start(_WORKERS), clusters))
        warm_up = [(0.0, dag) for dag in _WORK]
        list(threads.map(partial(_mean_flowtime, warm_up, "warm-up", seed), clusters))
        before = service.status()["assignments"]
        ours, alone = threads.map(partial(_mean_flowtime, _arrivals(seed), "run", seed), clusters)
        tasks = sum(each["run"].startswith("run") for each in clusters[0].records())
        placed = (service.status()["assignments"] - before) / tasks
    return {"ours": ours, "alone": alone, "placed": placed}


def _mean_flowtime(
    arrivals: Sequence[tuple[float, str]], prefix: str, seed: int, cluster: Cluster
) -> float:
    begin, paths = time.monotonic(), []
    for number, (at, dag) in enumerate(arrivals):
        time.sleep(max(0.0, begin + at - time.monotonic()))
        paths.append(cluster.trigger(dag, f"{prefix}-{number}", seed=seed))
    runs = [cluster.wait_for_run(path) for path in paths]
    if failed := [run["dag_run_id"] for run in runs if run["state"] != "success"]:
        raise ClusterError(f"these runs have failed: {', '.join(failed)}")
    read = datetime.fromisoformat
    return fmean((read(run["end_date"]) - read(run["queued_at"])).total_seconds() for run in runs)
