"""A workflow as its file gave it, whatever the format."""

from dataclasses import dataclass, field
from pathlib import Path

from msgspec import structs

from service.core.dag import Dag
from service.core.specs import Input, MachineSpec, TaskSpec

# Each resource's amount, with the cores under `SLOTS`.
Needs = dict[str, float]

# A task that takes one second in a trace takes one second on a machine of this speed.
REFERENCE_SPEED = 16.0


@dataclass(frozen=True)
class Trace:
    format: str
    # A task's workload here is its runtime in the file's own seconds, or None.
    dag: Dag
    # Bytes that a parent hands to a child, by their ids. Edges with no known size are left out.
    edge_bytes: dict[tuple[str, str], int]
    repairs: list[str]
    # By the ids of the tasks that have any recorded. The DAG's own tasks each take one slot.
    needs: dict[str, Needs] = field(default_factory=dict)
    # The sum of each task's input files, whoever wrote them. Left out where no size is known.
    input_bytes: dict[str, float] = field(default_factory=dict)
    # Those that the file lists, with their cores as slots and their memory, and no speed.
    machines: list[MachineSpec] = field(default_factory=list)
    # The id of each task's recorded machine, which `machines` need not list.
    ran_on: dict[str, str] = field(default_factory=dict)
    # The other files that were read to make it, by their real paths.
    parts: frozenset[Path] = frozenset()
    # How many tasks run nothing. Their runtime of 0 was not measured.
    no_ops: int = 0
    # The seconds that the recorded run took, from its start to its end.
    makespan: float | None = None
    # From a history of several runs: this one's name, or how many runs it stands for.
    name: str | None = None
    runs: int = 1
    # Whether the file gives workloads, which no reference speed scales, in place of runtimes.
    has_workloads: bool = False

    @property
    def missing_runtimes(self) -> int:
        return sum(spec.workload is None for spec in self.dag.specs)

    @property
    def has_runtimes(self) -> bool:
        missing = self.missing_runtimes
        return not missing or missing + self.no_ops < len(self.dag)

    def workloads(
        self, reference_speed: float, default_runtime: float | None, with_inputs: bool = False
    ) -> Dag:
        """Return the workflow to schedule. Without a default, a missing runtime stays unknown."""
        scale = 1.0 if self.has_workloads else reference_speed

        def workload(runtime: float | None) -> float | None:
            if runtime is not None:
                return runtime * scale
            return None if default_runtime is None else default_runtime * reference_speed

        def inputs(spec: TaskSpec) -> tuple[Input, ...]:
            sizes = ((self.edge_bytes.get((p, spec.id)), p) for p in spec.parents if with_inputs)
            return tuple(Input(size, parent) for size, parent in sizes if size)

        return Dag(
            structs.replace(spec, workload=workload(spec.workload), inputs=inputs(spec))
            for spec in self.dag.specs
        )

    def in_seconds(self) -> Dag:
        """Return the workflow with runtimes as workloads, and missing ones as zero."""
        return self.workloads(1.0, 0.0) if self.missing_runtimes else self.dag
