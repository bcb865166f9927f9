"""How a job gets to its node, for each of Snakemake's executors."""

import itertools
import os
import re
import shlex
import socket
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from raise_client import bodies
from raise_client._engines.snakemake_jobs import (
    Job,
    amounts_in,
    gpu_model_in,
    numbers_in,
    set_resource,
)
from raise_client._engines.snakemake_nodes import Needs, Nodes, Shape
from raise_client._engines.snakemake_sinfo import Partitions
from raise_client.adapters import Session

NODE_RESOURCE = "raise_node"
_PARTITIONS_VARIABLE = "SNAKEMAKE_SLURM_PARTITIONS"
# A shell takes such a name as text wherever it stands, and no program takes it for an option.
_PLAIN_NAME = re.compile(r"\w[\w.:@-]*", re.ASCII)
_SLURM_PLACEMENT = re.compile(r"(^|\s)(-[wxF]|--(nodelist|nodefile|exclude|exclusive)\b)")


class Local(Nodes):
    """Jobs run on this host, so the service only gives their order.

    If the host is one of the nodes, runs share it. Otherwise the run's limits are its own machine.
    """

    def join(self, session: Session[Any]) -> None:
        host = socket.gethostname()
        self._name = self._own = session.settings.engine
        limits = dict(self._workflow.scheduler.global_resources)
        resources = amounts_in(limits)
        session.set_machine(
            {"id": self._own, "kind": host, "slots": limits["_cores"], "resources": resources}
        )
        super().join(session)
        if names := [name for name in (host, host.partition(".")[0]) if name in session.machines]:
            self._name = names[0]
            self.leave()
            self.refresh()

    def leave(self) -> None:
        self._session.lose_machine(self._own)

    def is_usable(self, name: str) -> bool:
        return self.accepts(name)

    def accepts(self, name: str) -> bool:
        return name == self._name

    def needs(self, job: Job, resources: Mapping[str, Any]) -> Needs | None:
        if resources.get("_cores") == 0 or not self.shapes:
            return None
        return self._within_reach(numbers_in(resources).get("_cores", 1), amounts_in(resources))

    def choose(self, needs: Needs, loads: Mapping[str, Counter[str]]) -> tuple[bool, str | None]:
        return True, self._name

    def bind(self, job: Job, node: str | None) -> None:
        pass


class ClusterGeneric(Nodes):
    """The submit command gets the node as `{resources.raise_node}`."""

    def __init__(self, workflow: Any, listed: Sequence[bodies.Machine]) -> None:
        super().__init__(workflow, listed)
        command, field = workflow.executor_settings.submit_cmd, f"{{resources.{NODE_RESOURCE}}}"
        before, found, after = command.partition(field)
        # Quoting a name protects it only where the command has no quoting of its own around it.
        self._quotes = bool(found) and not {*"'\"`\\"} & {*before} and NODE_RESOURCE not in after
        self._turns = itertools.count()

    def accepts(self, name: str) -> bool:
        is_quotable = self._quotes and name.isprintable() and not name.startswith("-")
        return is_quotable or _PLAIN_NAME.fullmatch(name) is not None

    def needs(self, job: Job, resources: Mapping[str, Any]) -> Needs | None:
        chosen = resources.get(NODE_RESOURCE) or None
        if job.is_local or not self.shapes or (chosen and chosen not in self.shapes):
            return None
        needs = self._within_reach(numbers_in(resources).get("_cores", 1), amounts_in(resources))
        return needs._replace(node=chosen)

    def choose(self, needs: Needs, loads: Mapping[str, Counter[str]]) -> tuple[bool, str | None]:
        """Wait for a node with room, since the submit command may start a job at once."""

        def room(name: str) -> float:
            wanted = Counter(needs.amounts) + loads.get(name, Counter())
            return self.shapes[name].coverage(Needs(wanted))

        names = [name for name in self.shapes if needs.node in (None, name)]
        fitting = [name for name in names if self.shapes[name].coverage(needs) >= 1]
        if not fitting:
            return True, max(names, key=room, default=None)
        best = max([name for name in fitting if name not in self._closed] or fitting, key=room)
        return room(best) >= 1, best

    def bind(self, job: Job, node: str | None) -> None:
        if not (job.is_local or job.resources.get(NODE_RESOURCE)):
            name = node or ""
            set_resource(job, NODE_RESOURCE, shlex.quote(name) if self._quotes else name)

    def bind_in_turn(self, jobs: Iterable[Job]) -> None:
        names = [*filter(self.accepts, self.shapes or self._listed)] or [""]
        for job in jobs:
            self.bind(job, names[next(self._turns) % len(names)])


class Slurm(Nodes):
    """A job gets `--nodelist`. Slurm refuses a node that cannot have the job, so in doubt, none."""

    def __init__(self, workflow: Any, listed: Sequence[bodies.Machine]) -> None:
        super().__init__(workflow, listed)
        self._partitions = Partitions()
        # For each partition that a job has named: its nodes that take jobs, and their shapes.
        self._reach: dict[str | None, tuple[list[str] | None, set[Shape]]] = {}

    def refresh(self, other: str | None = None) -> bool:
        has_changed = super().refresh(other) | self._partitions.refresh()
        if has_changed:
            self._reach.clear()
        return has_changed

    def candidates_for(self, resources: Mapping[str, Any]) -> list[str] | None:
        return self._reach_of(resources)[0]

    def _reach_of(self, resources: Mapping[str, Any]) -> tuple[list[str] | None, set[Shape]]:
        partition = str(resources.get("slurm_partition") or "") or os.getenv("SBATCH_PARTITION")
        if partition not in self._reach:
            nodes = self._partitions.nodes_of(partition)
            names = self.shapes.keys() if nodes is None else self.shapes.keys() & nodes
            # An offer without candidates keeps those of the last, so all nodes are named too.
            candidates = self.candidates if nodes is None else sorted(names)
            self._reach[partition] = candidates, {self.shapes[name] for name in names}
        return self._reach[partition]

    def accepts(self, name: str) -> bool:
        return _PLAIN_NAME.fullmatch(name) is not None

    def needs(self, job: Job, resources: Mapping[str, Any]) -> Needs | None:
        if job.is_local or self._is_for_slurm_to_place(job, resources):
            return None
        numbers, amounts = numbers_in(resources), amounts_in(resources, megabyte=2**20)
        threads = numbers.get("cpus_per_task") or numbers.get("_cores", 1)
        if "cpus_per_gpu" in numbers and "gpu" in amounts and "cpus_per_task" not in numbers:
            threads = numbers["cpus_per_gpu"] * amounts["gpu"]
        slots = threads * numbers.get("tasks", 1)
        if "mem_mb_per_cpu" in numbers:
            amounts["memory"] = numbers["mem_mb_per_cpu"] * 2**20 * slots
        # Every node has memory, declared or not, but only some have GPUs.
        required = {"gpu", str(resources.get("gres", "")).partition(":")[0], *self._declared}
        labels = {*str(resources.get("constraint") or "").split("&"), gpu_model_in(resources)}
        needs = Needs(
            {name: n for name, n in amounts.items() if name in required and n} | {"slots": slots},
            frozenset(str(label) for label in labels if label),
        )
        _, shapes = self._reach_of(resources)
        return needs if any(each.coverage(needs) >= 1 for each in shapes) else None

    def _is_for_slurm_to_place(self, job: Job, resources: Mapping[str, Any]) -> bool:
        settings = self._workflow.executor_settings
        arrays = getattr(settings, "array_jobs", None) or ""
        # With a file of partitions, the executor chooses one only as it submits.
        chooses = getattr(settings, "partition_config", None) or os.getenv(_PARTITIONS_VARIABLE)
        return bool(
            any(resources.get(name) for name in ("mpi", "cluster", "clusters", "slurm_cluster"))
            or (chooses and not resources.get("slurm_partition"))
            or numbers_in(resources).get("nodes", 1) > 1
            or _SLURM_PLACEMENT.search(str(resources.get("slurm_extra", "")))
            or {"all", job.name} & {*re.split(r"[,;\s]+", arrays)}
        )

    def bind(self, job: Job, node: str | None) -> None:
        if node:
            # The executor refuses any `-J` in `slurm_extra`, even inside a name.
            option = "--nodelist=" + node.replace("-J", "-''J")
            extra = job.resources.get("slurm_extra") or ""
            set_resource(job, "slurm_extra", f"{extra} {option}".strip())


EXECUTORS: dict[str, Callable[[Any, Sequence[bodies.Machine]], Nodes]] = {
    "local": Local,
    "cluster-generic": ClusterGeneric,
    "slurm": Slurm,
}
