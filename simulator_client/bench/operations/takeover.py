"""The takeover suite: the time from a replica's death to another's first answer, on a full pool."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import psutil

from raise_client import Client
from raise_client import UnavailableError as NoAnswerError
from service.core.errors import UnavailableError
from simulator_client.bench.figures import Figure
from simulator_client.bench.frame import Cases, Options
from simulator_client.bench.harness.redis_servers import require_redis
from simulator_client.bench.harness.servers import Service
from simulator_client.bench.operations.memory import POOL, replay
from simulator_client.replay.local_service import temporary_service

_KILLS = 5


def cases(options: Options) -> Cases:
    require_redis()
    return {"kills": _kills(options)}


def _kills(options: Options) -> Iterator[Figure]:
    with Service("Redis") as service:
        replay(service, options)
        service.process.terminate()
        service.process.wait()
        for number in range(1, _KILLS + 1):
            seconds = _takeover_seconds((*service.store_flags, "--learner", "external"))
            yield Figure(f"takeover {number}", seconds, "s")


def _takeover_seconds(flags: Sequence[str]) -> float:
    with (
        temporary_service(flags=flags) as (_, owner, _),
        temporary_service(flags=flags) as (url, _, _),
        Client(url, pool=POOL, retries=0) as client,
    ):
        before = client.status()["assignments"]
        psutil.Process(owner).kill()
        killed = time.monotonic()
        while True:
            with suppress(NoAnswerError):
                answer = client.assign(None, f"after-{before}", task={})
                break
            time.sleep(0.05)
        if answer["assignment_id"] != f"a{before + 1}":
            raise UnavailableError("bench_failed", f"after {before} assignments came {answer}")
        return time.monotonic() - killed
