"""Turns the definitions of Airflow's DAGs into edges between the task instances that ran."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import chain

from simulator_client.files.errors import broken
from simulator_client.files.histories.airflow_answers import Operator
from simulator_client.files.histories.history import TaskRecord

# The attempts that ran, by task id and then by map index.
Attempts = Mapping[str, Mapping[int, Sequence[TaskRecord]]]
_Ids = tuple[str, ...]

# The seconds by which two workers' clocks may differ.
_SKEW = 1.0


class Definition:
    """A DAG's tasks, from one `tasks` answer."""

    def __init__(self, operators: Sequence[Operator]) -> None:
        upstream: dict[str, list[str]] = {each.task_id: [] for each in operators}
        for operator in sorted(operators, key=lambda each: each.task_id):
            for child in upstream.keys() & (operator.downstream_task_ids or ()):
                upstream[child].append(operator.task_id)
        try:
            order = TopologicalSorter(upstream).static_order()
            self._upstream = {name: tuple(upstream[name]) for name in order}
        except CycleError as error:
            raise broken(f"tasks form a cycle: {' -> '.join(error.args[1])}") from None
        self._mapped = frozenset(each.task_id for each in operators if each.is_mapped)
        self.task_ids = frozenset(upstream)
        self.edges = frozenset(self._upstream.items())
        owners = Counter(each.owner for each in operators if each.owner)
        self.owner = max(sorted(owners), key=owners.__getitem__, default=None)

    def link(self, ran: Attempts, indices: Mapping[str, Collection[int]]) -> None:
        """Set the parents of a run's attempts. `indices` has the instances of what expanded.

        An instance that did not run passes its parents on to its children.
        """
        ends = {each[-1].id: each[-1].end or 0.0 for task in ran.values() for each in task.values()}
        # The ids that stand for each instance, and for each whole task.
        parts: dict[str, dict[int, _Ids]] = {}
        wholes: dict[str, _Ids] = {}
        for name, upstream in self._upstream.items():
            paired = [each for each in upstream if self._share_a_group(each, name, indices)]
            common = _union(wholes[each] for each in upstream if each not in paired)
            last_end = max(map(ends.__getitem__, common), default=0.0)
            parts[name], instances = {}, ran.get(name, {})
            for index in sorted({*indices.get(name, ()), *instances}) or [-1]:
                parents = _union([common, *(parts[each].get(index, ()) for each in paired)])
                if attempts := instances.get(index):
                    # Under a rule such as `one_success`, a task waits for only some parents.
                    by = (attempts[0].start or 0.0) + _SKEW
                    if paired or last_end > by:
                        parents = tuple(each for each in parents if ends[each] <= by)
                    for attempt in attempts:
                        attempt.parents = parents
                parts[name][index] = (attempts[0].id,) if attempts else parents
            wholes[name] = _union(parts[name].values())

    def _share_a_group(
        self, parent: str, child: str, indices: Mapping[str, Collection[int]]
    ) -> bool:
        """Say whether both are in one mapped task group, which the API does not tell."""
        if child not in indices or indices[child] != indices.get(parent):
            return False
        outer, inner = sorted(name[: name.rfind(".") + 1] for name in (parent, child))
        return inner.startswith(outer) and self._mapped.isdisjoint((parent, child))


def _union(groups: Iterable[_Ids]) -> _Ids:
    """Join groups of ids. A single one is shared, since a thousand instances may all have it."""
    distinct = [*{id(group): group for group in groups if group}.values()]
    return distinct[0] if len(distinct) == 1 else tuple(dict.fromkeys(chain(*distinct)))


class Definitions:
    """Finds each run's definition. A `tasks` answer does not name its DAG, so task ids must."""

    def __init__(self) -> None:
        self._named: defaultdict[str, list[Definition]] = defaultdict(list)
        self._unnamed: defaultdict[frozenset[str], list[Definition]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._named or self._unnamed)

    def add(self, operators: Sequence[Operator], dag_id: str | None) -> None:
        new = Definition(operators)
        known = self._named[dag_id] if dag_id else self._unnamed[new.task_ids]
        if all((each.edges, each.owner) != (new.edges, new.owner) for each in known):
            known.append(new)

    def match(
        self, shapes: Collection[tuple[str, frozenset[str]]]
    ) -> dict[tuple[str, frozenset[str]], Definition | None]:
        """Return the definition for each DAG id with the task ids of a run, if only one fits."""
        own: defaultdict[str, list[Definition]] = defaultdict(list)
        for dag_id, task_ids in shapes:
            own[dag_id] += self._unnamed.get(task_ids, ())
        # An answer that is exactly one DAG's is not lent to another that has some of its tasks.
        spare: defaultdict[str, list[Definition]] = defaultdict(list)
        for task_ids in self._unnamed.keys() - {task_ids for _, task_ids in shapes}:
            for name in task_ids:
                spare[name] += self._unnamed[task_ids]
        matches = {}
        for dag_id, task_ids in shapes:
            others = min((spare[name] for name in task_ids), key=len, default=[])
            candidates = self._named.get(dag_id) or [*own[dag_id], *others]
            fitting = [each for each in candidates if task_ids <= each.task_ids]
            fewest = min((len(each.task_ids) for each in fitting), default=0)
            closest = [each for each in fitting if len(each.task_ids) == fewest]
            is_clear = len({each.edges for each in closest}) == 1
            best = min(closest, key=lambda each: each.owner or "") if is_clear else None
            matches[dag_id, task_ids] = best
        return matches
