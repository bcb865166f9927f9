"""Tasks and machines as their owners declare them. Workloads and speeds are only hints."""

from functools import lru_cache
from math import log
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from service.core.errors import InvalidInputError
from service.core.resources import GPU, SLOTS, Resources, amount_of

# Together these keep every sum of run times finite.
MAX_WORKLOAD = 1e18
MIN_SPEED = 1e-9
MAX_SPEED = 1e18
MAX_SLOTS = 4096


class Input(Struct, frozen=True, omit_defaults=True, gc=False):
    """Bytes that a task reads: a parent's output, data on one machine, or data from outside."""

    size: float
    task_id: str | None = None
    machine_id: str | None = None
    # Names a file: within the workflow if a task writes it, and otherwise within the pool.
    id: str | None = None


class Need(NamedTuple):
    """What a task asks of a machine."""

    slots: int = 1
    resources: Resources = ()
    labels: tuple[str, ...] = ()
    candidates: tuple[str, ...] | None = None


# A cycle reads hundreds of needs, and finding one is quicker than making it.
_shared_need = lru_cache(maxsize=256)(Need)


class TaskSpec(Struct, frozen=True, omit_defaults=True, gc=False):
    """A task, which runs for `workload / speed` seconds on a machine with all of its labels."""

    id: str
    workload: float | None = None
    type: str | None = None
    parents: tuple[str, ...] = ()
    slots: int = 1
    labels: tuple[str, ...] = ()
    # The only machines that it may run on. None is any.
    candidates: tuple[str, ...] | None = None
    inputs: tuple[Input, ...] = ()
    resources: Resources = ()
    # A number that its run time grows with. None stands for the sum of its inputs.
    size: float | None = None

    def __post_init__(self) -> None:
        if self.workload is not None and not 0 <= self.workload <= MAX_WORKLOAD:
            raise InvalidInputError(
                "invalid_workload",
                f"task {self.id!r} has workload {self.workload}; "
                f"give a number from 0 to {MAX_WORKLOAD:g}",
            )
        if self.inputs:
            strangers = {source.task_id for source in self.inputs} - {None, *self.parents}
            if strangers:
                raise InvalidInputError(
                    "unknown_parent",
                    f"task {self.id!r} has an input from {strangers.pop()!r}; "
                    "list that task among its parents",
                )

    @property
    def need(self) -> Need:
        return _shared_need(self.slots, self.resources, self.labels, self.candidates)

    @property
    def extras(self) -> Resources:
        """What it holds beyond one slot."""
        return ((SLOTS, self.slots - 1), *self.resources) if self.slots > 1 else self.resources

    @property
    def total_size(self) -> float:
        """Its size, or else the sum of its inputs."""
        if self.size is None:
            return sum([source.size for source in self.inputs]) if self.inputs else 0.0
        return self.size

    @property
    def log_size(self) -> float | None:
        return log(size) if (size := self.total_size) else None

    @property
    def gpu_count(self) -> int:
        return int(amount_of(self.resources, GPU)) if self.resources else 0

    @property
    def reference_count(self) -> int:
        """How many parents, inputs, labels, candidates and resources it lists."""
        listed = len(self.parents) + len(self.inputs) + len(self.labels) + len(self.resources)
        return listed + len(self.candidates or ())

    @property
    def has_resources_or_data_details(self) -> bool:
        """Whether it gives resources, a size, or an input's id."""
        if self.resources or self.size is not None:
            return True
        return bool(self.inputs) and any(source.id is not None for source in self.inputs)

    def means_the_same(self, other: "TaskSpec") -> bool:
        """Compare without regard to the order of parents, labels, candidates or inputs."""
        return self == other or self._in_order() == other._in_order()

    def _in_order(self) -> "TaskSpec":
        return replace(
            self,
            parents=tuple(sorted({*self.parents})),
            labels=tuple(sorted({*self.labels})),
            candidates=self.candidates and tuple(sorted({*self.candidates})),
            inputs=tuple(sorted(self.inputs, key=repr)),
        )


def kind_key(kind: str) -> str:
    """Return a kind's name in a form that no machine's `kind_key` clashes with."""
    return f"kind {kind}"


class MachineSpec(Struct, frozen=True, omit_defaults=True, gc=False):
    """A machine. `speed` is each slot's workload a second, and `bandwidth` is bytes a second."""

    id: str
    speed: float | None = None
    slots: int = 1
    labels: tuple[str, ...] = ()
    bandwidth: float | None = None
    available_until: float | None = None
    resources: Resources = ()
    # Machines of one kind are alike.
    kind: str | None = None

    def __post_init__(self) -> None:
        for name, rate in (("speed", self.speed), ("bandwidth", self.bandwidth)):
            if rate is not None and not MIN_SPEED <= rate <= MAX_SPEED:
                raise InvalidInputError(
                    f"invalid_{name}",
                    f"machine {self.id!r} has {name} {rate}; "
                    f"give a number from {MIN_SPEED:g} to {MAX_SPEED:g}",
                )
        if not 1 <= self.slots <= MAX_SLOTS:
            raise InvalidInputError(
                "invalid_slots",
                f"machine {self.id!r} has {self.slots} slots; give 1 to {MAX_SLOTS}",
            )

    @property
    def gpu_count(self) -> int:
        return int(amount_of(self.resources, GPU))

    @property
    def kind_key(self) -> str:
        """What it shares its speed-ups by. A machine without a kind is a kind of its own."""
        return f"machine {self.id}" if self.kind is None else kind_key(self.kind)

    @property
    def is_set_apart(self) -> bool:
        """Whether it declares anything by which some types could run faster on it."""
        return self.kind is not None or bool(self.labels or self.resources)

    def seconds_to_fetch(self, size: float, source: "MachineSpec | None") -> float:
        """Return a transfer's time at the slower end's bandwidth. None sets no limit."""
        if source is not None and source.id == self.id:
            return 0.0
        limits = [end.bandwidth for end in (self, source) if end and end.bandwidth]
        return size / min(limits) if limits else 0.0
