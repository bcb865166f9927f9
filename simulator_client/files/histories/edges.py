"""Infers a run's dependencies from when its tasks were submitted and when they ended.

An edge always joins a task to one that was submitted after it had ended. Where the record cannot
tell a dependency from a coincidence, the edge is kept: that can only hide a gain.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import median

from simulator_client.files.histories.history import Run, TaskRecord

# How many of the latest ends before a submission are looked at.
_LATEST = 16
# A parent ended within this many usual delays before its child's submission.
_USUAL_DELAYS = 3.0
# An engine has a limit on tasks in its queue if it stood at its peak for this share of submissions.
_AT_THE_LIMIT, _LEAST_LIMIT = 0.2, 20
_NEARLY = 0.9


@dataclass(slots=True, eq=False)
class _Task:
    record: TaskRecord
    # Of its first attempt, and of its last.
    submit: float
    end: float
    # Its place in the order of submission.
    number: int = 0
    parents: list["_Task"] = field(default_factory=list)

    @property
    def delay(self) -> float:
        """The time from its last parent's end to its submission."""
        return self.submit - max(parent.end for parent in self.parents)

    def add_parent(self, parent: "_Task") -> None:
        if parent.number < self.number:
            self.parents.append(parent)


class _ByEnd:
    def __init__(self, tasks: Iterable[_Task]) -> None:
        self.tasks = sorted(tasks, key=lambda task: task.end)
        self.ends = [task.end for task in self.tasks]

    def latest_before(self, task: _Task, count: int = _LATEST) -> list[_Task]:
        stop = bisect_right(self.ends, task.submit)
        return [t for t in self.tasks[max(0, stop - count) : stop] if t.number < task.number]


def infer_parents(run: Run) -> int:
    """Give parents to the tasks of a run that records none. Return the number of edges."""
    if any(record.parents is not None for record in run.tasks):
        return 0
    by_id: dict[str, _Task] = {}
    for record in run.tasks:
        submit = record.start if record.submit is None else record.submit
        if submit is not None and record.end is not None:
            by_id.setdefault(record.id, _Task(record, submit, record.end)).end = record.end
    tasks = sorted(by_id.values(), key=lambda task: task.submit)
    for number, task in enumerate(tasks):
        task.number = number
    if tasks:
        _link_by_tag(tasks)
        _link_by_time(tasks)
    parents = {
        name: tuple(dict.fromkeys(p.record.id for p in t.parents)) for name, t in by_id.items()
    }
    for record in run.tasks:
        record.parents = parents.get(record.id, ())
    return sum(map(len, parents.values()))


def _link(earlier: list[_Task], later: list[_Task]) -> None:
    """Join two steps, each in order of submission, as a scatter, a gather or one to one."""
    by_end, submits = _ByEnd(earlier), [task.submit for task in later]
    for task in later:
        for parent in by_end.latest_before(task, 1):
            task.add_parent(parent)
    for parent in earlier:
        if (first := bisect_left(submits, parent.end)) < len(later):
            later[first].add_parent(parent)


def _link_by_tag(tasks: list[_Task]) -> None:
    """Join two types wherever one came before the other for every tag that has both."""
    by_tag: defaultdict[str, list[_Task]] = defaultdict(list)
    steps: defaultdict[str, dict[str, list[_Task]]] = defaultdict(dict)
    for task in tasks:
        if tag := task.record.tag:
            by_tag[tag].append(task)
            steps[task.record.type].setdefault(tag, []).append(task)
    pairs: dict[tuple[str, str], None] = {}
    for tagged in by_tag.values():
        by_end = _ByEnd(tagged)
        for task in tagged:
            for earlier in by_end.latest_before(task):
                pairs[earlier.record.type, task.record.type] = None
    holding: defaultdict[str, list[str]] = defaultdict(list)
    for first, second in pairs:
        shared = _shared_tags(steps[first], steps[second])
        if first != second and all(min(t.end for t in a) <= b[0].submit for a, b in shared):
            holding[second].append(first)
    for second, firsts in holding.items():
        for first in firsts:
            # An edge that two others imply is left out.
            if not any(_implies(steps, holding, first, between, second) for between in firsts):
                for earlier_tasks, later_tasks in _shared_tags(steps[first], steps[second]):
                    _link(earlier_tasks, later_tasks)


def _shared_tags(
    first: dict[str, list[_Task]], second: dict[str, list[_Task]]
) -> Iterator[tuple[list[_Task], list[_Task]]]:
    tags = min(first, second, key=len)
    return ((first[tag], second[tag]) for tag in tags if tag in first and tag in second)


def _implies(
    steps: dict[str, dict[str, list[_Task]]],
    holding: dict[str, list[str]],
    first: str,
    between: str,
    second: str,
) -> bool:
    return first in holding.get(between, ()) and steps[second].keys() <= steps[between].keys()


def _link_by_time(tasks: list[_Task]) -> None:
    """Explain each submission that tags do not, by what had ended just before it."""
    by_end = _ByEnd(tasks)
    by_type: defaultdict[str, list[_Task]] = defaultdict(list)
    for task in tasks:
        by_type[task.record.type].append(task)
    last_of = {task.record.type: task for task in by_end.tasks}
    in_queue = [task.number - bisect_right(by_end.ends, task.submit) for task in tasks]
    limit = _queue_limit(in_queue)
    window = _USUAL_DELAYS * _usual_delay(tasks, by_end)
    nearly_full = _NEARLY * max(in_queue)
    followers: defaultdict[str, set[str]] = defaultdict(set)
    for task, queued in zip(tasks, in_queue, strict=True):
        if task.parents and (task.delay <= window or queued >= limit):
            continue
        if not (latest := by_end.latest_before(task)):
            continue
        own, since = task.record.type, min(task.submit - window, latest[-1].end)
        recent = dict.fromkeys(each.record.type for each in latest if each.end >= since)
        # A whole step that ended before this one began: a reference that all use, or a gather.
        whole = [
            name for name in recent if name != own and last_of[name].end <= by_type[own][0].submit
        ]
        for name in (name for name in whole if own not in followers[name]):
            followers[name].add(own)
            # Gathering one step for each of very many types would take quadratic time.
            is_gathered = len(followers[name]) <= _LATEST
            _link(by_type[name] if is_gathered else [last_of[name]], by_type[own])
        # A local executor submits the next task of a step when one frees its cores.
        is_next_in_turn = latest[-1].record.type == own and queued >= nearly_full > 0
        if not (whole or is_next_in_turn) and (queued < limit or task is by_type[own][0]):
            task.add_parent(latest[-1])
    _join_loose_ends(tasks, in_queue)


def _queue_limit(in_queue: list[int]) -> float:
    """Return how full the queue was when tasks were held back, as Nextflow's `queueSize` does."""
    nearly = _NEARLY * max(in_queue)
    at_limit = sum(count >= nearly for count in in_queue)
    is_limited = nearly >= _LEAST_LIMIT and at_limit >= _AT_THE_LIMIT * len(in_queue)
    return nearly if is_limited else float("inf")


def _usual_delay(tasks: list[_Task], by_end: _ByEnd) -> float:
    delays = [task.delay for task in tasks if task.parents]
    if not delays:
        latest = ((task, by_end.latest_before(task, 1)) for task in tasks)
        delays = [task.submit - ended[0].end for task, ended in latest if ended]
    return median(delays) if delays else 0.0


def _join_loose_ends(tasks: list[_Task], in_queue: list[int]) -> None:
    """Make a task that was submitted to an empty queue wait for all that nothing else follows."""
    has_children = {parent for task in tasks for parent in task.parents}
    loose: list[_Task] = []
    for task, queued in zip(tasks, in_queue, strict=True):
        if queued <= 0:
            task.parents += loose
            loose = []
        if task not in has_children:
            loose.append(task)
