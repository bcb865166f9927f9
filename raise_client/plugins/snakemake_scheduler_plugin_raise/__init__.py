"""`snakemake --scheduler raise`. Snakemake finds this package by its name.

Every Snakemake process imports it, remote jobs too, so the client is loaded only when it is used.
See docs/guides/snakemake.md.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snakemake_interface_scheduler_plugins.base import SchedulerBase
from snakemake_interface_scheduler_plugins.settings import SchedulerSettingsBase


def _setting(default: object, kind: type, metavar: str, help: str, env_var: bool = False) -> Any:
    metadata = {"type": kind, "metavar": metavar, "help": help, "env_var": env_var}
    return field(default=default, metadata=metadata, repr=metavar != "KEY")


@dataclass
class SchedulerSettings(SchedulerSettingsBase):
    url: str = _setting("", str, "URL", "The service's address. Commas part replicas.", True)
    pool: str = _setting("snakemake", str, "NAME", "The pool that this run shares.", True)
    api_key: str = _setting("", str, "KEY", "The service's API key.", True)
    owner: str = _setting("", str, "NAME", "Whose share the run uses. Default: your user name.")
    priority: float = _setting(0.0, float, "NUMBER", "Puts this run before its owner's others.")
    timeout: float = _setting(5.0, float, "SECONDS", "How long a call to the service may take.")
    machines: str = _setting("", str, "FILE", "A machine file. Default: the pool's machines.")

    def __post_init__(self) -> None:
        # `--directory` changes the working directory before the file is read.
        self.machines = self.machines and str(Path(self.machines).expanduser().absolute())


class Scheduler(SchedulerBase):
    def __post_init__(self) -> None:
        self._plugin = None
        if self.dag.workflow.is_main_process:
            from raise_client._engines.snakemake_plugin import Plugin

            self._plugin = Plugin(self.dag, self.settings or SchedulerSettings(), self.logger)

    def select_jobs(
        self,
        selectable_jobs: Sequence[Any],
        remaining_jobs: Sequence[Any],
        available_resources: Mapping[str, int],
        input_sizes: Mapping[Any, int],
    ) -> Sequence[Any] | None:
        """Return the jobs to start, or None to leave the choice to Snakemake's greedy scheduler."""
        if self._plugin is None:
            return None
        return self._plugin.select(selectable_jobs, available_resources["_job_count"])
