"""Runs the Snakefile on several sets of samples, each as a Snakemake run of its own."""

import shlex
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from examples.snakemake.cluster import Cluster, stop

HERE = Path(__file__).parent
SPEEDS = {"fast": 4.0, "quick": 2.0, "plain": 1.0, "slow": 0.5}


class Workflow(NamedTuple):
    name: str
    # Seconds from the first's start.
    arrival: float
    sample_bytes: Sequence[int]


def command(cluster: Cluster, url: str | None, pool: str) -> list[str]:
    """Return Snakemake's command line. Without a URL, it runs alone and the queue picks nodes."""
    node = "{resources.raise_node}" if url else "''"
    flags = {
        "--snakefile": HERE / "Snakefile",
        "--executor": "cluster-generic",
        "--cluster-generic-submit-cmd": f"{shlex.quote(str(cluster.submit))} {node}",
        "--jobs": 100,
        # It starts the same jobs here as the default does, and sooner, since it runs no solver.
        "--scheduler": "greedy",
        "--seconds-between-status-checks": 1,
        "--max-status-checks-per-second": 100,
    }
    if url:
        flags |= {
            "--scheduler": "raise",
            "--scheduler-raise-url": url,
            "--scheduler-raise-pool": pool,
            "--scheduler-raise-machines": cluster.machine_file,
        }
    program = [str(HERE / ".venv" / "bin" / "python"), "-m", "snakemake"]
    return program + [str(part) for flag in flags.items() for part in flag]


def flowtimes(workflows: Sequence[Workflow], command: Sequence[str], folder: Path) -> list[float]:
    """Run each workflow in a folder of its name, and return the seconds from start to exit."""
    for workflow in workflows:
        (folder / workflow.name / "reads").mkdir(parents=True)
        for number, size in enumerate(workflow.sample_bytes, 1):
            (folder / workflow.name / "reads" / f"s{number}.txt").write_text("A" * size)
    running: dict[str, tuple[subprocess.Popen[bytes], float]] = {}
    seconds: dict[str, float] = {}
    first = time.monotonic()
    with ExitStack() as stack:
        while len(seconds) < len(workflows):
            for name, arrival, _ in workflows:
                log, now = folder / name / "snakemake.log", time.monotonic()
                if name not in running and now >= first + arrival:
                    output = stack.enter_context(log.open("w"))
                    process = subprocess.Popen(
                        command,
                        cwd=log.parent,
                        stdout=output,
                        stderr=output,
                        start_new_session=True,
                    )
                    stack.callback(stop, process)
                    running[name] = process, now
                if name in running.keys() - seconds.keys() and running[name][0].poll() is not None:
                    if running[name][0].returncode:
                        raise RuntimeError(f"the workflow {name} has failed:\n{log.read_text()}")
                    seconds[name] = now - running[name][1]
            time.sleep(0.02)
    return [seconds[workflow.name] for workflow in workflows]
