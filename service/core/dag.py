"""A workflow's tasks and dependencies: validated once, then shared and never changed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from service.core.errors import InvalidInputError

# With the bounds on speed, this keeps every sum of run times finite.
MAX_WORKLOAD = 1e18
_CYCLE_TASKS_SHOWN = 20


@dataclass(frozen=True, slots=True)
class TaskSpec:
    """A task as its workflow declares it. It runs for `workload / speed` seconds."""

    id: str
    workload: float | None = None
    type: str | None = None
    parents: tuple[str, ...] = ()


class Dag:
    """Tasks by position, with the path lengths that policies need, in units of workload.

    `parents[i]` and `children[i]` list the task with the longest path to the exit first, so that
    a prefix of either holds the neighbours that matter most.
    """

    def __init__(self, specs: Iterable[TaskSpec]) -> None:
        self.specs = tuple(specs)
        self.positions = _positions(self.specs)
        self.workloads = _workloads(self.specs)
        self.parents = [_parent_positions(spec, self.positions) for spec in self.specs]
        self.children: list[list[int]] = [[] for _ in self.specs]
        for child, parents in enumerate(self.parents):
            for parent in parents:
                self.children[parent].append(child)
        self.order = self._parents_first()

        self.path_after = [0.0] * len(self)
        self.path_to_exit = list(self.workloads)
        for task in reversed(self.order):
            if children := self.children[task]:
                self.path_after[task] = max(self.path_to_exit[child] for child in children)
                self.path_to_exit[task] += self.path_after[task]
        for neighbours in (*self.parents, *self.children):
            if len(neighbours) > 1:
                neighbours.sort()
                neighbours.sort(key=self.path_to_exit.__getitem__, reverse=True)

        self.roots = [task for task, parents in enumerate(self.parents) if not parents]
        self.critical_path = max(self.path_to_exit)
        self.total_work = sum(self.workloads)

    def __len__(self) -> int:
        return len(self.specs)

    @property
    def edge_count(self) -> int:
        return sum(map(len, self.parents))

    @cached_property
    def lightest_path_after(self) -> list[float]:
        """For each task, the lightest path from one of its children to an exit."""
        lightest = [0.0] * len(self)
        for task in reversed(self.order):
            lightest[task] = min(
                (self.workloads[child] + lightest[child] for child in self.children[task]),
                default=0.0,
            )
        return lightest

    def declares_same_tasks(self, other: "Dag") -> bool:
        """Compare without regard to the order of tasks or of parents."""

        def declared(dag: Dag) -> dict[str, object]:
            return {s.id: (s.workload, s.type, frozenset(s.parents)) for s in dag.specs}

        return declared(self) == declared(other)

    def _parents_first(self) -> list[int]:
        blockers = [len(parents) for parents in self.parents]
        order = [task for task, count in enumerate(blockers) if count == 0]
        for task in order:
            for child in self.children[task]:
                blockers[child] -= 1
                if blockers[child] == 0:
                    order.append(child)
        if len(order) < len(self):
            raise self._cycle_error(blockers)
        return order

    def _cycle_error(self, blockers: list[int]) -> InvalidInputError:
        # Every blocked task has a blocked parent, so walking upwards must come round.
        step_of: dict[int, int] = {}
        task = next(task for task, count in enumerate(blockers) if count)
        while task not in step_of:
            step_of[task] = len(step_of)
            task = next(parent for parent in self.parents[task] if blockers[parent])
        cycle = [task, *reversed(list(step_of)[step_of[task] :])]
        names = [repr(self.specs[task].id) for task in cycle]
        if len(names) > _CYCLE_TASKS_SHOWN:
            names[_CYCLE_TASKS_SHOWN - 1 : -1] = [f"... ({len(cycle) - 1} tasks in all)"]
        return InvalidInputError(
            "cycle", f"tasks form a cycle: {' -> '.join(names)}; remove one of these dependencies"
        )


def _positions(specs: Sequence[TaskSpec]) -> dict[str, int]:
    if not specs:
        raise InvalidInputError("no_tasks", "the workflow has no tasks; give at least one")
    positions: dict[str, int] = {}
    for position, spec in enumerate(specs):
        if positions.setdefault(spec.id, position) != position:
            raise InvalidInputError(
                "duplicate_task", f"duplicate task id {spec.id!r}; give each task its own id"
            )
    return positions


def _parent_positions(spec: TaskSpec, positions: dict[str, int]) -> list[int]:
    try:
        return [positions[parent] for parent in dict.fromkeys(spec.parents)]
    except KeyError as error:
        raise InvalidInputError(
            "unknown_parent",
            f"task {spec.id!r} has the unknown parent {error.args[0]!r}; "
            "add that task or remove the dependency",
        ) from None


def _workloads(specs: Sequence[TaskSpec]) -> list[float]:
    """Fill each missing workload with the mean of the given ones, or with 1."""
    for spec in specs:
        if spec.workload is not None and not 0 <= spec.workload <= MAX_WORKLOAD:
            raise InvalidInputError(
                "invalid_workload",
                f"task {spec.id!r} has workload {spec.workload}; "
                f"give a number from 0 to {MAX_WORKLOAD:g}",
            )
    given = [spec.workload for spec in specs if spec.workload is not None]
    guess = fmean(given) if given else 1.0
    return [guess if spec.workload is None else spec.workload for spec in specs]
