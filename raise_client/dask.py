"""Lets the service place a Dask cluster's tasks.

from raise_client.dask import RaisePlugin
client.register_plugin(RaisePlugin("http://127.0.0.1:8000"))
"""

from collections.abc import Mapping, Sequence
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin

from raise_client._engines.connection import Settings, checked_speeds
from raise_client._engines.dask_engine import DaskEngine
from raise_client._engines.dask_holds import require_supported_dask

__all__ = ["RaisePlugin"]


class RaisePlugin(SchedulerPlugin):
    """A scheduler plugin that asks the service where each task should run.

    Dask places the tasks itself whenever the service does not answer within `timeout` seconds.
    The cluster needs a `pool` of its own. With `shadow`, it only reports. With `defer`, a task
    waits on the scheduler until it can start within `lookahead` seconds. `speeds` are hints, by
    worker name. A task's hints are the annotations `raise_workload` and `raise_type`.
    """

    name = "raise"

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        pool: str = "dask",
        api_key: str | None = None,
        timeout: float = 0.5,
        shadow: bool = False,
        defer: bool = True,
        lookahead: float = 0.01,
        speeds: Mapping[Any, float] | None = None,
    ) -> None:
        self._settings = Settings(url, pool, api_key, timeout, shadow, defer, lookahead)
        self._speeds = checked_speeds(speeds)
        self._engine: DaskEngine | None = None

    async def start(self, scheduler: Scheduler) -> None:
        require_supported_dask(scheduler)
        for name, other in list(scheduler.plugins.items()):
            if isinstance(other, RaisePlugin) and other is not self:
                await other.close()
                scheduler.plugins.pop(name, None)
        self._engine = DaskEngine(
            scheduler, self._settings, self._speeds, lambda: self in scheduler.plugins.values()
        )

    async def before_close(self) -> None:
        await self.close()

    async def close(self) -> None:
        if self._engine:
            await self._engine.connection.close()
        self._engine = None

    def transition(
        self, key: Key, start: str, finish: str, *args: Any, stimulus_id: str = "", **kwargs: Any
    ) -> None:
        if self._engine is None or self._engine.connection.has_ended:
            return
        try:
            self._engine.follow(key, finish, stimulus_id, kwargs)
        except Exception as error:
            # Dask would swallow the error, and leave the held tasks waiting for ever.
            self._engine.connection.fail(error)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._wake()

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        if self._engine:
            self._engine.workers.remove(worker)
        self._wake()

    def log_event(self, topic: str, msg: Any) -> None:
        if isinstance(msg, dict) and msg.get("action") == "worker-status-change":
            self._wake()

    def _wake(self) -> None:
        if self._engine:
            self._engine.connection.wake()
