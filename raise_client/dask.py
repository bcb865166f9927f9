"""Lets the service place a Dask cluster's tasks.

from raise_client.dask import RaisePlugin
client.register_plugin(RaisePlugin("http://127.0.0.1:8000"))
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin

from raise_client import ConfigurationError
from raise_client._engines.dask_engine import DaskEngine
from raise_client._engines.dask_hints import keep_hints_on_collections
from raise_client._engines.dask_holds import require_supported_dask
from raise_client.adapters import Settings
from raise_client.adapters._settings import lookahead_for
from raise_client.adapters._values import as_hint, checked_speeds

__all__ = ["RaisePlugin"]


class RaisePlugin(SchedulerPlugin):
    """A scheduler plugin that lets the service say when and where each task runs.

    Dask places the tasks itself whenever the service does not answer within `timeout` seconds, and
    those of a graph of short tasks, by a threshold that starts from `min_task_seconds`. The cluster
    needs a `pool` of its own. With `shadow`, it only reports. With `defer`, a task waits on the
    scheduler until it can start within `lookahead` seconds. `speeds` are hints, by worker name. A
    task's hints are the annotations `raise_workload` and `raise_type`.

    A process that has made a plugin does not fuse arrays or bags that have hints, unless you set
    `array_optimize` or `bag_optimize` yourself. A dataframe keeps no annotations while it is built,
    so annotate its `compute()` or `persist()`. Work stealing may move a task that is stuck behind
    an overrun. A graph with hints always goes to the service, and one of over 100,000 tasks never.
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
        lookahead: float = 0.03,
        speeds: Mapping[Any, float] | None = None,
        min_task_seconds: float = 0.025,
    ) -> None:
        self._settings = Settings(
            url,
            pool=pool,
            engine="Dask",
            api_key=api_key,
            timeout=timeout,
            lookahead=lookahead_for(defer, lookahead),
            owns_machines=True,
            shadow=shadow,
        )
        if as_hint(min_task_seconds) is None:
            raise ConfigurationError("invalid_setting", "min_task_seconds must be 0 or more")
        self._speeds = checked_speeds(speeds)
        self._min_task_seconds = min_task_seconds
        self._engine: DaskEngine | None = None
        keep_hints_on_collections()

    async def start(self, scheduler: Scheduler) -> None:
        require_supported_dask(scheduler)
        for name, other in list(scheduler.plugins.items()):
            if isinstance(other, RaisePlugin) and other is not self:
                await other.close()
                scheduler.plugins.pop(name, None)
        self._engine = DaskEngine(
            scheduler,
            # With one name, two clusters that met in a pool would cancel each other's work.
            replace(self._settings, engine=f"Dask {scheduler.id}"),
            self._speeds,
            self._min_task_seconds,
            lambda: self in scheduler.plugins.values(),
        )

    async def before_close(self) -> None:
        await self.close()

    async def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            await engine.close()

    def update_graph(self, scheduler: Scheduler, *, client: str, keys: set[Key], **_: Any) -> None:
        if self._engine:
            self._engine.run_hook(self._engine.add_graph, client, keys)

    def transition(
        self, key: Key, start: str, finish: str, *args: Any, stimulus_id: str = "", **kwargs: Any
    ) -> None:
        if self._engine:
            self._engine.run_hook(self._engine.follow, key, stimulus_id, kwargs)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._change_workers()

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._change_workers(removed=worker)

    def log_event(self, topic: str, msg: Any) -> None:
        if isinstance(msg, dict) and msg.get("action") == "worker-status-change":
            self._change_workers()

    def _change_workers(self, removed: str | None = None) -> None:
        if self._engine:
            self._engine.run_hook(self._engine.change_workers, removed)
