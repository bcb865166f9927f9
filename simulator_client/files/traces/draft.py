"""A workflow while it is being read, with the checks and repairs that all formats share."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from raise_client._files import values
from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.specs import TaskSpec
from simulator_client.files.errors import broken
from simulator_client.files.traces.needs import Fields, amount_in
from simulator_client.files.traces.trace import Needs, Trace

MAX_TASKS = 1_000_000
MAX_EDGES = 5_000_000

# Only the first three tie tasks together.
_LINKS = ("input", "output", "inout", "checkpoint", "none", "")


@dataclass(slots=True)
class DraftTask:
    id: str
    type: str | None
    runtime: float | None
    # Each file's name, and its size if known.
    inputs: dict[str, float | None] = field(default_factory=dict)
    outputs: dict[str, float | None] = field(default_factory=dict)
    unknown_links: int = 0
    needs: Needs | None = None

    def use(self, file: str, link: str | None, size: float | None) -> None:
        link = (link or "").casefold()
        self.unknown_links += link not in _LINKS
        if link in ("input", "inout"):
            self.inputs[file] = size
        if link in ("output", "inout"):
            self.outputs[file] = size


class Draft:
    """A format's reader adds tasks and edges, and `finish` turns them into a trace."""

    def __init__(self) -> None:
        self.tasks: dict[str, DraftTask] = {}
        # In the file's order, which `tasks` may leave.
        self._listed: list[DraftTask] = []
        # Each child's parents, and where the file first declares that edge.
        self._parents: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._edge_count = self._non_numeric_sizes = self._unreadable_needs = 0
        self._repairs: list[str] = []

    def add_task(self, task: DraftTask, place: str) -> None:
        if self.tasks.setdefault(task.id, task) is not task:
            raise InvalidInputError(
                "duplicate_task", f"{place}: duplicate task id {task.id!r}; give each its own id"
            )
        self._listed.append(task)
        if len(self.tasks) > MAX_TASKS:
            raise too_many(MAX_TASKS, "tasks")

    def add_edge(self, parent: str, child: str, place: str) -> None:
        parents = self._parents[child]
        if parent not in parents:
            parents[parent] = place
            self._edge_count += 1
            if self._edge_count > MAX_EDGES:
                raise too_many(MAX_EDGES, "edges")

    def size(self, value: object, place: str) -> float | None:
        """Parse a size in free-form metadata, where a word such as `large` counts as unknown."""
        if isinstance(value, str) and re.search(r"[a-df-zA-DF-Z]", value):
            self._non_numeric_sizes += 1
            return None
        return values.number(value, place)

    def needs_in(
        self, record: Mapping[str, object], fields: Fields, known: Needs | None = None
    ) -> Needs | None:
        """Return the `known` needs, and the others that the record gives."""
        for key, (name, unit) in fields.items():
            if record.get(key) is not None:
                amount = amount_in(record[key], name, unit)
                self._unreadable_needs += amount is None
                known = known if amount is None else {name: amount, **(known or {})}
        return known

    def order_children_as_declared(self) -> None:
        """Sort tasks with parents as their dependencies are listed, which breaks later ties."""
        self._check_edges()
        declared = iter(self._parents)
        ids = [next(declared) if task in self._parents else task for task in self.tasks]
        self.tasks = {task: self.tasks[task] for task in ids}

    def finish(self, format_name: str, files_imply_edges: bool = False) -> Trace:
        """Return the trace. Only with `files_imply_edges` do files add to the declared edges."""
        self._check_edges()
        self._repair_negative_runtimes()
        if not self._parents:
            dag = self._with_inferred_edges()
        else:
            dag = self._with_implied_edges() if files_imply_edges else self._dag()
        edge_bytes = self._edge_bytes()
        self.note(self._non_numeric_sizes, "size", "ignored, being no number of bytes")
        unknown_links = sum(task.unknown_links for task in self.tasks.values())
        self.note(unknown_links, "file link", "ignored, being neither input nor output")
        self.note(self._unreadable_needs, "need", "of cores, memory or GPUs ignored: no amount")
        missing = sum(task.runtime is None for task in self.tasks.values())
        self.note(missing, "runtime", f"missing, of {len(dag)}")
        needs = {task.id: task.needs for task in self.tasks.values() if task.needs}
        input_bytes = {
            task.id: total
            for task in self.tasks.values()
            if (total := sum(max(size or 0.0, 0.0) for size in task.inputs.values()))
        }
        return Trace(format_name, dag, edge_bytes, self._repairs, needs, input_bytes)

    def _dag(self) -> Dag:
        return Dag(
            TaskSpec(task.id, task.runtime, task.type, tuple(self._parents.get(task.id, ())))
            for task in self.tasks.values()
        )

    def _with_inferred_edges(self) -> Dag:
        self._infer_edges()
        try:
            return self._dag()
        except InvalidInputError as error:
            if error.code != "cycle":
                raise
            cycle = error.detail.rpartition("; ")[0]
            advice = "these edges come from the files that they share; declare the real ones"
            raise InvalidInputError("cycle", f"{cycle}; {advice}") from error

    def _with_implied_edges(self) -> Dag:
        """Add an edge to each file's readers from the last task that writes it, as Pegasus does."""
        # Pegasus refuses a file that is changed in place, so the declared edges order those tasks.
        writers = {
            f: task.id for task in self._listed for f in task.outputs if f not in task.inputs
        }
        implied = {
            (writers[file], task.id): file
            for task in self._listed
            for file in task.inputs
            if file in writers and writers[file] not in self._parents.get(task.id, ())
        }
        for (parent, child), file in implied.items():
            self.add_edge(parent, child, f"file {file!r}")
        try:
            dag = self._dag()
        except InvalidInputError as error:
            if error.code != "cycle" or not implied:
                raise
            # Such a workflow can only have run with Pegasus's data dependencies turned off.
            for parent, child in implied:
                del self._parents[child][parent]
            self.note(len(implied), "edge", "implied by files left out, to avoid a cycle")
            return self._dag()
        self.note(len(implied), "edge", "implied by files added to those declared, as Pegasus does")
        return dag

    def _check_edges(self) -> None:
        for child, parents in self._parents.items():
            for parent, place in parents.items():
                if parent not in self.tasks or child not in self.tasks:
                    role, task = ("child", child) if parent in self.tasks else ("parent", parent)
                    raise broken(
                        f"{place}: the dependency of {child!r} on {parent!r} has the unknown "
                        f"{role} {task!r}; add that task or remove the dependency"
                    )

    def _infer_edges(self) -> None:
        writers: defaultdict[str, list[DraftTask]] = defaultdict(list)
        for task in self.tasks.values():
            for file in task.outputs:
                if file not in task.inputs:
                    writers[file].append(task)
        pairs = sum(len(writers.get(f, ())) for task in self.tasks.values() for f in task.inputs)
        if pairs > MAX_EDGES:
            raise too_many(MAX_EDGES, "edges implied by its files")
        # Tasks that change a file in place take turns, in the order listed.
        last_changer: dict[str, DraftTask] = {}
        for task in self.tasks.values():
            for file in task.inputs:
                earlier = [last_changer[file]] if file in last_changer else writers.get(file, [])
                for writer in earlier:
                    self.add_edge(writer.id, task.id, f"file {file!r}")
                if file in task.outputs:
                    last_changer[file] = task
        self.note(self._edge_count, "edge", "inferred from files, since none is declared")

    def _repair_negative_runtimes(self) -> None:
        tasks = self.tasks.values()
        negative = [task for task in tasks if task.runtime is not None and task.runtime < 0]
        for task in negative:
            task.runtime = 0.0
        self.note(len(negative), "negative runtime", "set to zero")

    def _edge_bytes(self) -> dict[tuple[str, str], int]:
        """Return the bytes on each edge. Where a file's two sizes differ, the writer's counts."""
        edge_bytes: dict[tuple[str, str], int] = {}
        negative = set()
        for child, parents in self._parents.items():
            inputs = self.tasks[child].inputs
            for parent in parents:
                outputs = self.tasks[parent].outputs
                for file in outputs.keys() & inputs.keys():
                    sizes = [size for size in (outputs[file], inputs[file]) if size is not None]
                    if sizes:
                        if max(sizes) < 0:
                            negative.add(file)
                        size = round(next((size for size in sizes if size >= 0), 0))
                        edge_bytes[parent, child] = edge_bytes.get((parent, child), 0) + size
        self.note(len(negative), "negative file size", "set to zero")
        return edge_bytes

    def note(self, count: int, thing: str, what_happened: str) -> None:
        """Record a repair, unless `count` is 0."""
        if count:
            self._repairs.append(f"{count} {thing}{'s' * (count > 1)} {what_happened}")


def too_many(limit: int, things: str) -> InvalidInputError:
    return InvalidInputError(
        "file_too_large", f"it has over {limit:,} {things}, which is the limit"
    )
