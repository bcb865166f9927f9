"""Runs three workflows on four unequal nodes, and prints where and when each job ran."""

import signal
import sys
import tempfile
import time
from pathlib import Path

from examples.snakemake.cluster import Cluster
from examples.snakemake.workflows import SPEEDS, Workflow, command, flowtimes

POOL = "snakemake"
WORKFLOWS = [
    Workflow("large", 0, [500, 300, 600, 400]),
    Workflow("medium", 4, [400, 600, 300]),
    Workflow("small", 8, [500, 400]),
]


def main(url: str) -> None:
    nodes = ", ".join(f"{name} ({speed:g})" for name, speed in SPEEDS.items())
    print(f"Nodes, with speeds that the service is not told: {nodes}")
    print(f"Running {len(WORKFLOWS)} workflows in the pool {POOL}. This takes under a minute.")
    with tempfile.TemporaryDirectory() as name, Cluster(folder := Path(name), SPEEDS) as cluster:
        first = time.monotonic()
        seconds = flowtimes(WORKFLOWS, command(cluster, url, POOL), folder)
        logs = [(folder / each.name / "snakemake.log").read_text() for each in WORKFLOWS]
    print(f"\n{'workflow':10}{'job':10}{'node':8}{'start':>7}{'end':>7}")
    for ran in sorted(cluster.history, key=lambda ran: ran.start):
        times = f"{ran.start - first:7.1f}{ran.end - first:7.1f}"
        print(f"{ran.workflow:10}{ran.job:10}{ran.node:8}{times}")
    for workflow, flowtime, log in zip(WORKFLOWS, seconds, logs, strict=True):
        print(f"\n{workflow.name} finished in {flowtime:.1f} s")
        for line in log.splitlines():
            if line.startswith("raise:"):
                print(f"  {line}")


if __name__ == "__main__":
    # These unwind as Ctrl-C does, which stops every process that was started.
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.default_int_handler)
    try:
        main(sys.argv[1])
    except KeyboardInterrupt:
        sys.exit(130)
    except RuntimeError as error:
        sys.exit(f"error: {error}")
