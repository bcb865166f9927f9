"""Lets the service choose among several Parsl executors.

from raise_client.parsl import RaiseExecutor
Config(executors=[RaiseExecutor("http://127.0.0.1:8000", [small, large])])
"""

import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from parsl.data_provider.staging import Staging
from parsl.executors.base import ParslExecutor
from parsl.monitoring.radios.base import RadioConfig

from raise_client import ConfigurationError, bodies
from raise_client._engines import parsl_children
from raise_client._engines.parsl_engine import AppCall, ParslEngine
from raise_client.adapters import Settings
from raise_client.adapters._settings import lookahead_for
from raise_client.adapters._values import as_id, checked_speeds

__all__ = ["RaiseExecutor"]


class RaiseExecutor(ParslExecutor):
    """An executor that asks the service which of its child `executors` should run each app.

    It starts, scales and stops the children, so list only this executor in the `Config`. Without
    the service, the least busy child gets the app. `slots` and `speeds` go by the children's
    labels, and `strategy` scales their blocks. The other arguments are Parsl's or `RaisePlugin`'s.

    A child's slots default to its threads, its workers at `max_blocks`, or TaskVine's cores. Files
    are staged before a child is chosen, so `working_dir` and `storage_access` must suit every
    child. An app with `executors=["child"]` waits its turn for that child, and is staged with the
    child's own settings. Apps' use of resources is monitored only if every child allows that.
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
        self._settings = Settings(
            url,
            pool=pool,
            engine=f"Parsl {uuid.uuid4().hex[:12]}",
            api_key=api_key,
            timeout=timeout,
            lookahead=lookahead_for(defer, lookahead),
            owns_machines=True,
            shadow=shadow,
        )
        self._strategy = strategy
        self._children = {as_id(child.label): child for child in executors}
        if not executors or len(self._children) < len(executors):
            raise ConfigurationError(
                "invalid_setting", "give at least one executor, and each a label of its own"
            )
        self.remote_monitoring_radio = remote_monitoring_radio or parsl_children.shared_radio(
            executors
        )
        slots, speeds = slots or {}, checked_speeds(speeds)
        if unknown := {*slots, *speeds} - {*self._children}:
            raise ConfigurationError(
                "invalid_setting", f"no executor has the label {unknown.pop()!r}"
            )
        self._machines: dict[str, bodies.Machine] = {
            name: {
                "id": name,
                "slots": parsl_children.slots_of(child, slots.get(name)),
                "speed": speeds.get(name),
            }
            for name, child in self._children.items()
        }
        self._engine: ParslEngine | None = None

    def __repr__(self) -> str:
        return f"RaiseExecutor({self._settings!r}, {self.executors!r}, label={self.label!r})"

    def start(self) -> None:
        kernel = parsl_children.starting_kernel()
        self._poller = parsl_children.start_children(self, self.executors, self._strategy, kernel)
        self._engine = ParslEngine(self._settings, self._children, self._machines)
        if kernel:
            named = {
                child.label: parsl_children.NamedChild(
                    child, self.remote_monitoring_radio, partial(self._submit, name)
                )
                for name, child in self._children.items()
            }
            kernel.executors = parsl_children.ExecutorsByLabel(kernel.executors, named)

    def submit(
        self,
        func: Callable[..., Any],
        resource_specification: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Future[Any]:
        return self._submit(None, func, resource_specification, args, kwargs)

    def shutdown(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.close(self._stop_children)
        super().shutdown()

    def monitor_resources(self) -> bool:
        return all(child.monitor_resources() for child in self.executors)

    def _submit(
        self,
        child: str | None,
        function: Callable[..., Any],
        resources: dict[str, Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Future[Any]:
        if self._engine is None:
            raise RuntimeError(f"the executor {self.label!r} is not running")
        if not isinstance(resources or {}, dict):
            raise TypeError("parsl_resource_specification must be a dict")
        call = AppCall(function, resources, args, kwargs, child)
        self._engine.take(call)
        return call.future

    def _stop_children(self) -> None:
        self._poller.close()
        for child in self.executors:
            child.shutdown()
