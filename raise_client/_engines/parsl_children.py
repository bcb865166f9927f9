"""What Parsl does for the executors in its `Config`, done for the children of ours."""

import inspect
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from parsl import DataFlowKernel
from parsl.executors.base import ParslExecutor
from parsl.executors.status_handling import BlockProviderExecutor
from parsl.executors.taskvine import TaskVineExecutor
from parsl.jobs.job_status_poller import JobStatusPoller
from parsl.monitoring.radios.base import RadioConfig
from parsl.monitoring.radios.filesystem import FilesystemRadio
from parsl.providers import LocalProvider

from raise_client import ConfigurationError

logger = logging.getLogger("raise_client")

# Parsl's own defaults.
_IDLE_SECONDS, _STRATEGY_SECONDS = 120.0, 5.0


def starting_kernel() -> DataFlowKernel | None:
    """Return the kernel that is starting an executor. `parsl.dfk()` has it only later."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), DataFlowKernel):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def start_children(
    parent: ParslExecutor,
    children: Sequence[ParslExecutor],
    strategy: str,
    kernel: DataFlowKernel | None,
) -> JobStatusPoller:
    """Start the children, and return the poller that scales them."""
    poller = JobStatusPoller(
        strategy=strategy,
        max_idletime=kernel.config.max_idletime if kernel else _IDLE_SECONDS,
        strategy_period=kernel.config.strategy_period if kernel else _STRATEGY_SECONDS,
    )
    for child in children:
        child.run_id, child.run_dir = parent.run_id, parent.run_dir
        child.log_config, child.monitoring_messages = parent.log_config, parent.monitoring_messages
        provider = getattr(child, "provider", None)
        if provider is not None and hasattr(provider, "script_dir"):
            provider.script_dir = os.path.join(parent.run_dir, "submit_scripts")
            os.makedirs(provider.script_dir, exist_ok=True)
        child.start()
    poller.add_executors([each for each in children if isinstance(each, BlockProviderExecutor)])
    return poller


def shared_radio(children: Sequence[ParslExecutor]) -> RadioConfig:
    """Return a monitoring radio for every child: theirs if they agree, else one that uses files."""
    radios = [child.remote_monitoring_radio for child in children]
    return radios[0] if radios[0] and len({*map(type, radios)}) == 1 else FilesystemRadio()


class NamedChild(ParslExecutor):
    """Stands for a child that an app names in its `executors`, so that the service hears of it."""

    def __init__(
        self, child: ParslExecutor, radio: RadioConfig | None, submit: Callable[..., Future[Any]]
    ) -> None:
        super().__init__(run_dir=child.run_dir, run_id=child.run_id)
        self.label, self.remote_monitoring_radio = child.label, radio
        self.working_dir = getattr(child, "working_dir", None)
        self.storage_access = getattr(child, "storage_access", None)
        self._child, self._submit = child, submit

    def submit(
        self,
        func: Callable[..., Any],
        resource_specification: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Future[Any]:
        return self._submit(func, resource_specification, args, kwargs)

    def monitor_resources(self) -> bool:
        return self._child.monitor_resources()

    def shutdown(self) -> None:
        """Do nothing, since the parent stops the child."""


class ExecutorsByLabel(dict[str, ParslExecutor]):
    """A kernel's executors. The children can be looked up, but are not among those for "all"."""

    def __init__(
        self, listed: dict[str, ParslExecutor], children: Mapping[str, ParslExecutor]
    ) -> None:
        super().__init__(listed)
        earlier = listed._children if isinstance(listed, ExecutorsByLabel) else {}
        self._children: dict[str, ParslExecutor] = {**earlier, **children}

    def __missing__(self, label: str) -> ParslExecutor:
        return self._children[label]


def slots_of(child: ParslExecutor, given: int | None) -> int:
    """Return a child's slots at full scale, since its blocks start only once it is given apps."""
    slots = getattr(child, "max_threads", None) if given is None else given
    if slots is None and isinstance(child, BlockProviderExecutor):
        slots = _slots_of_blocks(child)
    if not isinstance(slots, int) or slots < 1:
        raise ConfigurationError(
            "invalid_setting",
            f"say how many apps {child.label!r} runs at once, as in slots={{{child.label!r}: 4}}",
        )
    return slots


def _slots_of_blocks(child: BlockProviderExecutor) -> int | None:
    if isinstance(child, TaskVineExecutor) and child.worker_launch_method == "factory":
        return (child.factory_config.cores or 0) * child.factory_config.max_workers or None
    if child.provider is None:
        return None
    nodes = child.provider.nodes_per_block * child.provider.max_blocks
    if isinstance(child, TaskVineExecutor):
        # Its one worker on a node has all of the cores there, and runs several apps.
        is_local = isinstance(child.provider, LocalProvider)
        cores = os.cpu_count() if is_local else getattr(child.provider, "cores_per_node", None)
        if not cores:
            advice = f"give its cores, as in slots={{{child.label!r}: 64}}"
            logger.warning("%r is taken to run one app on each node; %s", child.label, advice)
        return (cores or 1) * nodes
    # With nothing to go by, Parsl says 1, and then starts a worker on every core.
    is_a_guess = child.workers_per_node == 1 and getattr(child, "max_workers_per_node", 1) > 1
    return None if is_a_guess else max(1, int(child.workers_per_node * nodes))
