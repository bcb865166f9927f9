"""From a replica's death to another's first answer: `python -m simulator_client.bench.operations.takeover REDIS_URL`.

Run it on the Redis that `simulator_client.bench.operations.soak` has filled, for a pool at its largest.
"""

import sys
import time

import psutil

from raise_cli.output import print_table
from raise_client import Client, UnavailableError
from simulator_client.bench.operations.soak import POOL
from simulator_client.replay.local_service import temporary_service

KILLS = 5


def takeover_seconds(redis_url: str) -> float:
    flags = ("--redis-url", redis_url, "--learner", "external")
    with (
        temporary_service(flags=flags) as (_, owner, _),
        temporary_service(flags=flags) as (url, _, _),
        Client(url, pool=POOL, retries=0) as client,
    ):
        before = client.status()["assignments"]
        psutil.Process(owner).kill()
        killed = time.monotonic()
        while True:
            try:
                answer = client.assign(None, f"after-{before}", task={})
            except UnavailableError:
                time.sleep(0.05)
                continue
            if answer["assignment_id"] != f"a{before + 1}":
                sys.exit(f"{before} assignments were made, and the next is {answer}")
            return time.monotonic() - killed


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    seconds = [takeover_seconds(sys.argv[1]) for _ in range(KILLS)]
    print_table(("kill", "seconds"), [(str(n), f"{s:.1f}") for n, s in enumerate(seconds, 1)])
