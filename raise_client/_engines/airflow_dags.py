"""Airflow's DAGs, runs and task instances as plain values, and what follows from a DAG alone."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple
from uuid import UUID


class InstanceKey(NamedTuple):
    """A task instance's name, which is the same in all of its tries."""

    dag_id: str
    task_id: str
    run_id: str
    map_index: int


class Instance(NamedTuple):
    """A row of Airflow's `task_instance` table. A retry or a clear gives it a new `id`."""

    dag_id: str
    task_id: str
    run_id: str
    map_index: int
    id: UUID
    state: str | None
    try_number: int
    max_tries: int
    queued_by_job_id: int | None
    queued_dttm: datetime | None
    end_date: datetime | None
    duration: float | None

    @property
    def key(self) -> InstanceKey:
        return InstanceKey(*self[:4])


class DagRun(NamedTuple):
    """A row of Airflow's `dag_run` table."""

    dag_id: str
    run_id: str
    state: str
    start_date: datetime | None
    created_dag_version_id: UUID | None


@dataclass(frozen=True)
class Operator:
    """A task as its DAG defines it."""

    upstream: tuple[str, ...] = ()
    owner: str = "airflow"
    queue: str = "default"
    executor_config: Mapping[str, Any] = field(default_factory=dict)
    # The tasks whose weights Airflow adds to this one's.
    weight_rule: Literal["downstream", "upstream"] | None = None
    is_empty: bool = False
    is_teardown: bool = False
    is_mapped: bool = False
    mapped_group: str | None = None
    # How many instances every run has. It is 1 where that is known only as the run goes.
    instances: int = 1


class Dag:
    """One version of a DAG."""

    def __init__(self, operators: Mapping[str, Operator]) -> None:
        self._operators = operators
        self._downstream: defaultdict[str, list[str]] = defaultdict(list)
        self._default_weights: dict[str, int] = {}
        for task_id, operator in operators.items():
            for parent in operator.upstream:
                self._downstream[parent].append(task_id)

    def __getitem__(self, task_id: str) -> Operator:
        """Return a task's operator, or a plain one for a task that a later version has added."""
        return self._operators.get(task_id) or Operator()

    @property
    def owner(self) -> str | None:
        """The owner of most of its tasks."""
        counts = Counter(operator.owner for operator in self._operators.values())
        return max(sorted(counts), key=counts.__getitem__, default=None)

    def priority(self, task_id: str, total_weight: int) -> int:
        """Return the part of a task's total `priority_weight` that users have set.

        Under default weights, a total only counts the task's relatives. The service's priorities
        are strict, so that count would decide the whole order.
        """
        if task_id not in self._default_weights:
            self._default_weights[task_id] = 1 + self._count_relatives(task_id)
        return total_weight - self._default_weights[task_id]

    def parents(self, task_id: str, index: int) -> list[tuple[str, int]]:
        """Return an instance's parents, each as a task id and an index.

        The service takes no new edge into a task that it has. So the first instance of a task
        that expands in mid-run stands for them all.
        """
        child, parents = self[task_id], []
        for parent_id in child.upstream:
            parent = self[parent_id]
            if child.mapped_group and child.mapped_group == parent.mapped_group:
                parents.append((parent_id, index))
            else:
                count = 1 if child.is_mapped else parent.instances
                parents += [(parent_id, each) for each in range(count)]
        return parents

    def _count_relatives(self, task_id: str) -> int:
        rule = self[task_id].weight_rule
        found: set[str] = set()
        frontier = [task_id] if rule else []
        while frontier:
            each = frontier.pop()
            new = {*(self[each].upstream if rule == "upstream" else self._downstream[each])} - found
            found |= new
            frontier += new
        return len(found)
