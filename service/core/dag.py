"""A workflow's tasks and dependencies: validated once, then shared and never changed."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from math import log
from statistics import fmean

from service.core.errors import InvalidInputError
from service.core.resources import Resources
from service.core.specs import TaskSpec

_CYCLE_TASKS_SHOWN = 20


class Dag:
    """Tasks by position, with path lengths in units of workload.

    When it adds to a running workflow, parents may also be among that workflow's `known` ids.
    """

    def __init__(self, specs: Iterable[TaskSpec], known: Container[str] = ()) -> None:
        self.specs = tuple(specs)
        self.positions = _positions(self.specs)
        self.workloads = _workloads(self.specs)
        self.parents = [_parent_positions(spec, self.positions, known) for spec in self.specs]
        children_of: list[list[int]] = [[] for _ in self.specs]
        for child, parents in enumerate(self.parents):
            for parent in parents:
                children_of[parent].append(child)
        self.children = [tuple(children) for children in children_of]
        self.order = self._parents_first()

        self.path_to_exit = list(self.workloads)
        for task in reversed(self.order):
            if children := self.children[task]:
                self.path_to_exit[task] += max(self.path_to_exit[child] for child in children)
        self.roots = [task for task, parents in enumerate(self.parents) if not parents]
        self.log_sizes = self._log_sizes()
        self.critical_path = max(self.path_to_exit)
        self.total_work = sum(self.workloads)
        # What a task holds beyond one slot, on average over the work.
        self.mean_extras = _mean_extras(self.specs, self.workloads)
        self.reference_count = sum(spec.reference_count for spec in self.specs)
        self.has_resources_or_data_details = any(
            spec.has_resources_or_data_details for spec in self.specs
        )

    def __len__(self) -> int:
        return len(self.specs)

    @property
    def edge_count(self) -> int:
        return sum(map(len, self.parents))

    def declares_same_tasks(self, other: "Dag") -> bool:
        """Compare without regard to the order of tasks."""
        return self.positions.keys() == other.positions.keys() and all(
            spec.means_the_same(other.specs[other.positions[spec.id]]) for spec in self.specs
        )

    def _log_sizes(self) -> list[float | None]:
        """Return the logarithm of each task's size, or None if it has none, or one of 0.

        An entry task that reads nothing, such as a download, has the size of what follows it.
        """
        own = [spec.total_size for spec in self.specs]
        sizes = list(own)
        for root in self.roots:
            if not (own[root] or self.specs[root].parents):
                sizes[root] = sum([own[child] for child in self.children[root]])
        return [log(size) if size else None for size in sizes]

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


def _parent_positions(
    spec: TaskSpec, positions: dict[str, int], known: Container[str]
) -> tuple[int, ...]:
    found = []
    for parent in dict.fromkeys(spec.parents):
        if parent in positions:
            found.append(positions[parent])
        elif parent not in known:
            raise InvalidInputError(
                "unknown_parent",
                f"task {spec.id!r} has the unknown parent {parent!r}; "
                "add that task or remove the dependency",
            )
    return tuple(found)


def _mean_extras(specs: Sequence[TaskSpec], workloads: Sequence[float]) -> Resources:
    sums: defaultdict[str, float] = defaultdict(float)
    for spec, workload in zip(specs, workloads, strict=True):
        for name, amount in spec.extras:
            sums[name] += workload * amount
    total = sum(workloads)
    return tuple(sorted((name, use / total) for name, use in sums.items() if use))


def _workloads(specs: Sequence[TaskSpec]) -> list[float]:
    """Fill each missing workload with the mean of the given ones, or with 1."""
    given = [spec.workload for spec in specs if spec.workload is not None]
    guess = fmean(given) if given else 1.0
    return [guess if spec.workload is None else spec.workload for spec in specs]
