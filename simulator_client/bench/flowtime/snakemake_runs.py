"""The snakemake suite: flowtime with `--scheduler raise`, beside Snakemake and a batch queue."""

import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import raise_client
from service.core.errors import UnavailableError
from simulator_client.bench.figures import Figure
from simulator_client.bench.frame import Cases, Options, Result
from simulator_client.replay.local_service import temporary_service

# The example has the Snakefile and the cluster. It is in a checkout, and not in a wheel.
CHECKOUT = Path(__file__).parents[3]
_INSTALL = CHECKOUT / "examples" / "snakemake" / "install"
if not _INSTALL.is_file():
    raise UnavailableError("missing_file", "this suite needs a checkout, with its examples folder")
sys.path.append(str(CHECKOUT))
from examples.snakemake.cluster import Cluster  # noqa: E402
from examples.snakemake.workflows import SPEEDS, Workflow, command, flowtimes  # noqa: E402

_CASE = "three workflows, unequal nodes"
_TARGET = 0.75
_SAMPLES, _WARM_UP_SAMPLES = (2, 3, 5), 4
_SAMPLE_BYTES = (500, 1500)
_LAST_ARRIVAL = 15.0
_POOL = "snakemake"


def cases(options: Options) -> Cases:
    return {_CASE: _figure(options)}


def install_snakemake() -> None:
    if subprocess.run([_INSTALL]).returncode:
        raise UnavailableError("install_failed", "examples/snakemake/install has failed")


def _figure(options: Options) -> Iterator[Figure]:
    install_snakemake()
    seeds = options.seeds(range(1, 6))
    jobs = {("snakemake", _CASE, seed): partial(_run, seed) for seed in seeds}
    runs = list(options.run_all(_CASE, jobs, 1).values())
    alone, ours, placed = (fmean(run[what] for run in runs) for what in ("alone", "ours", "placed"))
    by_seed = " ".join(f"{run['ours'] / run['alone']:.2f}" for run in runs)
    note = f"beside Snakemake alone; by seed {by_seed}; placed {placed:.3f}"
    yield Figure(_CASE, ours, "s", alone, _TARGET, note=note)


def _run(seed: int) -> Result:
    """Run the same workflows without the plugin, and with it after a warm-up in a new pool."""
    draw = random.Random(seed)

    def workflow(name: str, arrival: float, samples: int) -> Workflow:
        return Workflow(name, arrival, [draw.randint(*_SAMPLE_BYTES) for _ in range(samples)])

    arrivals = [0.0, *(draw.uniform(0, _LAST_ARRIVAL) for _ in _SAMPLES[1:])]
    sizes = zip(arrivals, draw.sample(_SAMPLES, len(_SAMPLES)), strict=True)
    workflows = [workflow(f"w{number}", *each) for number, each in enumerate(sizes)]
    warm_up = [workflow("warm-up", 0.0, _WARM_UP_SAMPLES)]
    # The nodes' names and their order in the queue say nothing of their speeds.
    shuffled = draw.sample([*SPEEDS.values()], len(SPEEDS))
    speeds = {f"node{number}": speed for number, speed in enumerate(shuffled, 1)}
    alone = _mean_flowtime(workflows, speeds, None)
    with temporary_service() as (url, _, _), raise_client.Client(url, pool=_POOL) as service:
        _mean_flowtime(warm_up, speeds, url)
        before = service.status()["assignments"]
        ours = _mean_flowtime(workflows, speeds, url)
        placed = service.status()["assignments"] - before
    return {"alone": alone, "ours": ours, "placed": placed / (2 * sum(_SAMPLES) + len(_SAMPLES))}


def _mean_flowtime(
    workflows: Sequence[Workflow], speeds: Mapping[str, float], url: str | None
) -> float:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), speeds) as cluster:
        return fmean(flowtimes(workflows, command(cluster, url, _POOL), Path(folder)))
