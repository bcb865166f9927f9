"""The Dask workers that `train` and `bench` fan out over."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from service.core.errors import InvalidInputError, UnavailableError

_EXTRA_MODULES = ("deap", "distributed", "jinja2", "matplotlib")
_CONNECT_SECONDS = 10
_LOCAL_SETTINGS = {
    # The work is long, compiled calls. Watching it costs time and only raises false alarms.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.scheduler.worker-ttl": None,
    # Dask's own value hands memory back so eagerly that torch spends its time in page faults.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}


def require_extra() -> None:
    if missing := [name for name in _EXTRA_MODULES if not find_spec(name)]:
        raise UnavailableError(
            "missing_extra",
            f"this command needs {', '.join(missing)}; install raise-scheduler with its `bench` "
            'extra, as in: pip install ".[bench]"',
        )


@contextmanager
def dask_executor(address: str | None, workers: int | None) -> Iterator[Executor]:
    """Use the cluster at `address`, or start a worker on loopback for each core."""
    import dask.config
    from distributed import Client, LocalCluster

    if address and workers:
        raise InvalidInputError("conflicting_flags", "give --dask or --workers, not both")
    with ExitStack() as stack:
        if not address:
            stack.enter_context(dask.config.set(_LOCAL_SETTINGS))
            cluster = LocalCluster(
                n_workers=workers or os.cpu_count(),
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
                memory_limit=None,
                silence_logs=logging.ERROR,
            )
            address = stack.enter_context(cluster).scheduler_address
        try:
            client = stack.enter_context(Client(address, timeout=_CONNECT_SECONDS))
        except (OSError, ValueError) as error:
            raise UnavailableError(
                "no_cluster", f"cannot use the Dask scheduler at {address!r}: {error}"
            ) from error
        yield client.get_executor(pure=False)
