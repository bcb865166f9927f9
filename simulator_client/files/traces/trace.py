"""A workflow as its file gave it, whatever the format."""

from dataclasses import dataclass, field

from msgspec import structs

from service.core.dag import Dag
from service.core.specs import Input, TaskSpec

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

    @property
    def missing_runtimes(self) -> int:
        return sum(spec.workload is None for spec in self.dag.specs)

    @property
    def has_runtimes(self) -> bool:
        return self.missing_runtimes < len(self.dag)

    def workloads(
        self, reference_speed: float, default_runtime: float | None, with_inputs: bool = False
    ) -> Dag:
        """Return the workflow to schedule. Without a default, a missing runtime stays unknown."""

        def workload(runtime: float | None) -> float | None:
            runtime = default_runtime if runtime is None else runtime
            return None if runtime is None else runtime * reference_speed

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
