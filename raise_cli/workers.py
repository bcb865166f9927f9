"""The Dask workers that `train` and `bench` fan out over."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

from raise_cli import output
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
_Result = TypeVar("_Result")
_job_lock = threading.Lock()


class _OneJobAProcess(Executor):
    """Has a worker with several threads run one job at a time.

    Jobs seed torch's generator and change settings of their process, so two at once would give
    other results.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def submit(self, fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        return self._executor.submit(_run_alone, partial(fn, *args, **kwargs))


def _run_alone(job: Callable[[], _Result]) -> _Result:
    with _job_lock:
        return job()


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
    is_local = not address
    with ExitStack() as stack:
        if is_local:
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
        executor, threads = client.get_executor(pure=False), client.nthreads()
        if is_local:
            yield executor
            return
        if not threads:
            output.remark(f"the Dask scheduler at {address} has no workers yet; waiting for one")
        elif max(threads.values()) > 1:
            output.remark(
                "each Dask worker runs one job at a time; to use all cores, start them with "
                "`dask worker --nworkers CORES --nthreads 1`"
            )
        yield _OneJobAProcess(executor)
