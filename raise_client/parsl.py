"""Lets the service choose among several Parsl executors.

from raise_client.parsl import RaiseExecutor
Config(executors=[RaiseExecutor("http://127.0.0.1:8000", [small, large])])
"""

import asyncio
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from parsl.data_provider.staging import Staging
from parsl.executors.base import ParslExecutor
from parsl.executors.status_handling import BlockProviderExecutor
from parsl.jobs.job_status_poller import JobStatusPoller
from parsl.monitoring.radios.base import RadioConfig

from raise_client import ConfigurationError, bodies
from raise_client._engines.connection import Settings, checked_speeds
from raise_client._engines.engine_state import MAX_SLOTS, as_id
from raise_client._engines.parsl_engine import AppCall, ParslEngine

__all__ = ["RaiseExecutor"]

# Parsl's own defaults.
_IDLE_SECONDS, _STRATEGY_SECONDS = 120.0, 5.0


class RaiseExecutor(ParslExecutor):
    """An executor that asks the service which of its child `executors` should run each app.

    It starts, scales and stops the children, so list only this executor in the `Config`. Without
    the service, the least busy child gets the app. `slots` and `speeds` go by the children's
    labels, and `strategy` scales their blocks. The other arguments are Parsl's or `RaisePlugin`'s.
    """

    def __init__(
        self,
        url: str | Sequence[str],
        executors: Sequence[ParslExecutor],
        *,
        label: str = "raise",
        pool: str = "parsl",
        api_key: str | None = None,
        timeout: float = 0.5,
        shadow: bool = False,
        defer: bool = True,
        lookahead: float = 0.01,
        slots: Mapping[str, int] | None = None,
        speeds: Mapping[str, float] | None = None,
        strategy: str = "simple",
        working_dir: str | None = None,
        storage_access: list[Staging] | None = None,
        remote_monitoring_radio: RadioConfig | None = None,
    ) -> None:
        super().__init__()
        self.label = label
        self.executors = tuple(executors)
        # Parsl reads these before a child is chosen, so they must suit every child.
        self.working_dir, self.storage_access = working_dir, storage_access
        self.remote_monitoring_radio = remote_monitoring_radio
        self._settings = Settings(url, pool, api_key, timeout, shadow, defer, lookahead)
        self._strategy = strategy
        self._children = {as_id(child.label): child for child in executors}
        if not executors or len(self._children) < len(executors):
            raise ConfigurationError(
                "invalid_setting", "give at least one executor, and each a label of its own"
            )
        slots, speeds = slots or {}, checked_speeds(speeds)
        if unknown := {*slots, *speeds} - {*self._children}:
            raise ConfigurationError(
                "invalid_setting", f"no executor has the label {unknown.pop()!r}"
            )
        self._machines: dict[str, bodies.Machine] = {
            name: {"id": name, "slots": _slots_of(child, slots), "speed": speeds.get(name)}
            for name, child in self._children.items()
        }
        self._engine: ParslEngine | None = None

    def __repr__(self) -> str:
        return f"RaiseExecutor({self._settings!r}, {self.executors!r}, label={self.label!r})"

    def start(self) -> None:
        self._poller = JobStatusPoller(
            strategy=self._strategy, max_idletime=_IDLE_SECONDS, strategy_period=_STRATEGY_SECONDS
        )
        for child in self.executors:
            child.run_id, child.run_dir = self.run_id, self.run_dir
            child.log_config = self.log_config
            provider = getattr(child, "provider", None)
            if provider is not None and hasattr(provider, "script_dir"):
                provider.script_dir = os.path.join(self.run_dir, "submit_scripts")
                os.makedirs(provider.script_dir, exist_ok=True)
            child.start()
        self._poller.add_executors(
            [child for child in self.executors if isinstance(child, BlockProviderExecutor)]
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="raise", daemon=True)
        self._thread.start()

        async def make_engine() -> ParslEngine:
            return ParslEngine(self._settings, self._children, self._machines)

        self._engine = asyncio.run_coroutine_threadsafe(make_engine(), self._loop).result()

    def submit(
        self,
        func: Callable[..., Any],
        resource_specification: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Future[Any]:
        if self._engine is None:
            raise RuntimeError(f"the executor {self.label!r} is not running")
        if not isinstance(resource_specification or {}, dict):
            raise TypeError("parsl_resource_specification must be a dict")
        call = AppCall(func, resource_specification, args, kwargs)
        self._loop.call_soon_threadsafe(self._engine.take, call)
        return call.future

    def shutdown(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            # Waiting apps go to the children first, as they would have without us.
            asyncio.run_coroutine_threadsafe(engine.close(), self._loop).result()
            self._poller.close()
            for child in self.executors:
                child.shutdown()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
        super().shutdown()

    def monitor_resources(self) -> bool:
        return False


def _slots_of(child: ParslExecutor, given: Mapping[str, int]) -> int:
    """Return a child's slots at full scale, since its blocks start only once it is given apps."""
    slots = given.get(child.label, getattr(child, "max_threads", None))
    if slots is None and isinstance(child, BlockProviderExecutor) and child.provider:
        nodes = child.provider.nodes_per_block * child.provider.max_blocks
        # With nothing to go by, Parsl says 1, and then starts a worker on every core.
        is_a_guess = child.workers_per_node == 1 and getattr(child, "max_workers_per_node", 1) > 1
        slots = None if is_a_guess else max(1, int(child.workers_per_node * nodes))
    if not isinstance(slots, int) or slots < 1:
        raise ConfigurationError(
            "invalid_setting",
            f"say how many apps {child.label!r} runs at once, as in slots={{{child.label!r}: 4}}",
        )
    return min(slots, MAX_SLOTS)
