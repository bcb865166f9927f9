"""Joins answers of Airflow's REST API into a history: task instances, tries, runs and tasks.

The type is `dag.task`. Needs come from `executor_config["raise"]`, and otherwise a pool slot is a
core. Queues are labels, and hostnames are machines. Empty and skipped tasks are left out, and edges
pass through them. Of a deferred or rescheduled task, only the last stretch counts.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from sys import intern
from typing import Any, TypeVar

from raise_client._engines.airflow_settings import queue_label
from service.core.errors import InvalidInputError
from simulator_client.files.errors import broken
from simulator_client.files.histories.airflow_answers import DagRun, Instance, Operator, seconds
from simulator_client.files.histories.airflow_edges import Definition, Definitions
from simulator_client.files.histories.history import History, Run, TaskRecord, require_few_enough
from simulator_client.files.histories.shapes import convert
from simulator_client.files.histories.tallies import add_notes

_FAILED = ("failed", "up_for_retry")
_NOT_RUN = ("skipped", "upstream_failed", "removed")
# With this many tries, each on a host of its own, the hosts are pods.
_LEAST_PODS = 20

# A task id and a map index.
_Key = tuple[str, int]
_Item = TypeVar("_Item")


def is_airflow(document: object) -> bool:
    return _listed(document) is not None


def _listed(document: object) -> tuple[str, Any] | None:
    """Return the kind of an answer and its items. A bare list or one item will do too."""
    if isinstance(document, dict):
        for kind in ("task_instances", "task_instances_history", "dag_runs"):
            if kind in document:
                return kind, document[kind]
        if "tasks" in document:
            tasks = document["tasks"]
            is_empty = tasks == [] and "total_entries" in document
            return ("tasks", tasks) if is_empty or _kind_of(tasks) == "tasks" else None
        document = [document]
    own_kind = _kind_of(document)
    return (own_kind, document) if own_kind else None


def _kind_of(items: object) -> str | None:
    if not (isinstance(items, list) and items and isinstance(first := items[0], dict)):
        return None
    if "downstream_task_ids" in first:
        return "tasks"
    if "dag_id" in first and "task_id" in first:
        return "task_instances"
    if "dag_id" in first and ("dag_run_id" in first or "run_id" in first):
        return "dag_runs"
    return "pages" if first.keys() & {"task_instances", "dag_runs"} else None


@dataclass(slots=True)
class _DagRun:
    start: float | None = None
    # The tries that ran, in any order. An instance that never ran has none.
    instances: dict[_Key, tuple[TaskRecord, ...]] = field(default_factory=dict)


class AirflowRecords:
    """Takes answers in any order, and keeps each try once."""

    def __init__(self) -> None:
        # The task instances that came, and the most that a page says there are.
        self._rows = self._most_listed = 0
        self._runs: defaultdict[tuple[str, str], _DagRun] = defaultdict(_DagRun)
        self._definitions = Definitions()
        self._attempt_count = 0
        self._executors: set[str | None] = set()
        # Sets, since a page may come twice.
        self._unfinished: set[tuple[int, _Key]] = set()
        self._retried: set[tuple[int, _Key]] = set()
        self._counts: Counter[str] = Counter()

    def add(self, document: object) -> None:
        """Take one answer. A `tasks` answer may be given a `dag_id`, which Airflow leaves out."""
        if (listed := _listed(document)) is None:
            raise broken("it has none of Airflow's task_instances, dag_runs or tasks")
        kind, items = listed
        place = kind if isinstance(document, dict) and kind in document else ""
        if kind == "pages":
            for page in items:
                self.add(page)
        elif kind == "tasks":
            dag_id = document.get("dag_id") if isinstance(document, dict) else None
            operators = convert(items, list[Operator], place)
            self._definitions.add(operators, str(dag_id) if dag_id else None)
        elif kind == "dag_runs":
            _for_each(convert(items, list[DagRun], place), place, self._add_run)
        else:
            _for_each(convert(items, list[Instance], place), place, self._add_instance)
            require_few_enough(self._attempt_count)
            self._rows += len(items)
            if isinstance(document, dict) and type(total := document.get("total_entries")) is int:
                self._most_listed = max(self._most_listed, total)

    def finish(self) -> History:
        """Return the history of all that was added."""
        shapes: dict[tuple[str, frozenset[str]], None] = {}
        for (dag_id, _), run in self._runs.items():
            if run.instances:
                shapes[dag_id, frozenset(name for name, _ in run.instances)] = None
        if not shapes:
            raise broken(
                "Airflow's answers hold no task instances; "
                "add the answer of dags/~/dagRuns/~/taskInstances"
            )
        definitions, history = self._definitions.match(shapes), History("Airflow", [])
        self._count_gaps()
        # Each run is freed once it is converted.
        for dag_id, run_id in sorted(self._runs):
            run = self._runs.pop((dag_id, run_id))
            if run.instances:
                definition = definitions[dag_id, frozenset(name for name, _ in run.instances)]
                history.runs += self._runs_of(f"{dag_id}/{run_id}", run, definition)
        if not history.runs:
            raise broken("Airflow's answers hold no task instance that ran to an end")
        history.runs.sort(key=lambda run: run.arrival or run.tasks[0].submit or 0.0)
        self._settle_machines(history)
        missing = max(0, self._most_listed - self._rows)
        history.note(missing, "task instance", "missing, since not all of Airflow's pages are here")
        history.is_partial = bool(missing)
        add_notes(history, self._counts)
        return history

    def _add_run(self, row: DagRun) -> None:
        run = self._runs[intern(row.dag_id), row.run_name()]
        if start := seconds(row.start_date, "start_date"):
            run.start = max(start, run.start or start)

    def _add_instance(self, row: Instance) -> None:
        run, key = self._runs[intern(row.dag_id), row.run_name()], _key(row.task_id, row.index)
        known = run.instances.setdefault(key, ())
        if row.state != "success" and row.state not in _FAILED:
            if row.state not in _NOT_RUN:
                self._unfinished.add((id(run), key))
            return
        start, end = seconds(row.start_date, "start_date"), seconds(row.end_date, "end_date")
        # A task that is marked by hand, or that the scheduler ends itself, takes no time anywhere.
        if (
            start is None
            or end is None
            or row.is_empty
            or (end - start < 0.01 and not row.hostname)
        ):
            return
        if end < start:
            self._unfinished.add((id(run), key))
            return
        if (row.try_number or 0) > 1:
            self._retried.add((id(run), key))
        submit = seconds(row.queued_when, "queued_when")
        # A task that was deferred or rescheduled was queued again after its first start.
        has_waited = submit is not None and start + 1 < submit <= end
        if submit is not None:
            start = submit if has_waited else start
            submit = min(submit, start)
        if any(each.start == start for each in known):
            return
        attempt = _attempt(row, submit, start, end)
        run.instances[key] = (*known, attempt)
        self._attempt_count += 1
        self._executors.add(row.executor)
        if has_waited:
            self._counts["task counted only from the end of a deferral or a reschedule"] += 1
        if attempt.cores == row.pool_slots != 1:
            self._counts["task given a core for each pool slot"] += 1

    def _count_gaps(self) -> None:
        """Count the instances that are left out, and those that lack tries."""
        counts = self._counts
        for run in self._runs.values():
            for key, attempts in run.instances.items():
                if not attempts and (id(run), key) in self._unfinished:
                    counts["task that had not ended left out"] += 1
                elif not attempts:
                    counts["task that never ran (empty, skipped or upstream failed) left out"] += 1
                elif len(attempts) == 1 and (id(run), key) in self._retried:
                    counts["task with earlier tries that are not in the record"] += 1

    def _runs_of(self, name: str, run: _DagRun, definition: Definition | None) -> Iterator[Run]:
        """Yield a DAG run. If it was cleared, what ran before its new start is a run of its own."""
        earlier: defaultdict[str, dict[int, list[TaskRecord]]] = defaultdict(dict)
        latest: defaultdict[str, dict[int, list[TaskRecord]]] = defaultdict(dict)
        indices: dict[str, set[int]] = {}
        for (task_id, index), attempts in run.instances.items():
            if index >= 0:
                indices.setdefault(task_id, set()).add(index)
            for attempt in sorted(attempts, key=_order):
                part = earlier if run.start and (attempt.end or 0.0) < run.start else latest
                kept = part[task_id].setdefault(index, [])
                if not kept or kept[-1].failed:
                    kept.append(attempt)
                else:
                    self._counts["repeat of a task that had succeeded left out"] += 1
        for part, suffix in (earlier, " (before it was cleared)"), (latest, ""):
            if not part:
                continue
            if definition:
                definition.link(part, indices)
            elif self._definitions:
                self._counts["run that no one answer of `tasks` fits, and so without edges"] += 1
            tasks = [each for task in part.values() for tries in task.values() for each in tries]
            tasks.sort(key=_order)
            arrival = None if suffix else run.start
            yield Run(name + suffix, tasks, arrival, definition.owner if definition else None)

    def _settle_machines(self, history: History) -> None:
        """Drop a queue that all tasks share, and the names of pods, which are not machines."""
        tasks = [task for run in history.runs for task in run.tasks]
        hosts = Counter(task.machine for task in tasks if task.machine)
        is_kubernetes = all("Kubernetes" in (name or "") for name in self._executors or [None])
        if is_kubernetes or len(hosts) == hosts.total() >= _LEAST_PODS:
            history.placer = "kubernetes"
            history.notes.append("each task ran in a pod of its own, on an unknown node")
        has_one_queue = len({task.labels for task in tasks}) == 1
        for task in tasks:
            if has_one_queue:
                task.labels = ()
            if history.placer == "kubernetes":
                task.machine = None


def _for_each(rows: Sequence[_Item], place: str, add: Callable[[_Item], None]) -> None:
    for index, row in enumerate(rows):
        try:
            add(row)
        except InvalidInputError as error:
            raise broken(f"{place}[{index}]: {error.detail}") from error


def _attempt(row: Instance, submit: float | None, start: float, end: float) -> TaskRecord:
    attempt = TaskRecord(
        intern(row.task_id if row.index < 0 else f"{row.task_id}[{row.index}]"),
        intern(f"{row.dag_id}.{row.task_id}"),
        submit,
        start,
        end,
        failed=row.state != "success",
        machine=intern(row.hostname) if row.hostname else None,
        cores=row.pool_slots or None,
        labels=_labels(row.queue),
    )
    if needs := row.needs():
        if "slots" in needs.model_fields_set:
            attempt.cores = needs.slots
        attempt.memory, attempt.gpus = float(needs.resources.memory) or None, needs.resources.gpu
        attempt.size = needs.size
    return attempt


def _order(attempt: TaskRecord) -> tuple[float, str]:
    return attempt.start or 0.0, attempt.id


@lru_cache(2**16)
def _key(task_id: str, index: int) -> _Key:
    return intern(task_id), index


@lru_cache(1024)
def _labels(queue: str | None) -> tuple[str, ...]:
    return (queue_label(queue),) if queue else ()
