"""One workflow's tasks laid out in time, past and expected, with its critical path."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

from service.api.schemas.operators import BarOut, TimelineOut
from service.core.finishes import Finish
from service.core.forecast.timeline import running_finish
from service.core.machines import Machine
from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow

_MOST_ON_THE_PATH = _MOST_OTHERS = 200


class _Span(NamedTuple):
    start: float
    finish: float
    machine_id: str | None


class WorkflowTimeline:
    """Made while the pool is yours. `answer` only reads, and may then run in any thread."""

    def __init__(self, pool: Pool, workflow: Workflow, finish: Finish | None, now: float) -> None:
        self._tasks: Sequence[Task] = list(workflow.tasks)
        self._parents_first = list(workflow.paths.parents_first)
        self._machines: Mapping[str, Machine] = dict(pool.fleet.by_id)
        self._speed, self._has_ended = pool.fleet.fastest, workflow.status != "running"
        self._finish, self._now = finish, now
        self._spans: dict[int, _Span] = {}

    def answer(self) -> TimelineOut:
        spans = self._spans
        for task in self._parents_first:
            if span := self._span_of(task):
                spans[task.position] = span
        path: list[int] = []
        before: Sequence[int] = list(spans)
        while before:
            # Of equals, the one that starts last, so that a task of no length ends its path.
            path.append(max(before, key=lambda each: (spans[each].finish, spans[each].start)))
            before = [each for each in self._tasks[path[-1]].parents if each in spans]
        critical, shown_path = {*path}, path[:_MOST_ON_THE_PATH][::-1]
        others = sorted(spans.keys() - {*shown_path}, key=lambda each: (spans[each].start, each))
        sampled = others[:: ceil(len(others) / _MOST_OTHERS) or 1]
        shown = sorted([*shown_path, *sampled], key=lambda each: (spans[each][:2], each))

        def bar(position: int) -> BarOut:
            task, span = self._tasks[position], spans[position]._asdict()
            return BarOut(
                task_id=task.id, status=task.status, critical=position in critical, **span
            )

        return TimelineOut(
            now=self._now,
            total=len(spans),
            tasks=[bar(each) for each in shown],
            critical_path=[bar(each) for each in shown_path],
            critical_path_length=len(path),
        )

    def _span_of(self, task: Task) -> _Span | None:
        if task.outcome == "finished":
            return _Span(task.start, task.finish, task.ran_on)
        machine = self._machines.get(task.machine_id or "")
        if machine and task in machine.running:
            return _Span(task.start, running_finish(task, machine, self._now)[0], machine.id)
        if task.outcome or self._has_ended:
            return None
        if any(each not in self._spans and not self._tasks[each].outcome for each in task.parents):
            return None
        ends = (self._spans[each].finish for each in task.parents if each in self._spans)
        ready = max(self._now, max(ends, default=self._now))
        if self._finish and (run := self._finish.run_of(task.position)):
            start = max(run.start, ready)
            return _Span(start, run.finish + (start - run.start), task.machine_id or run.machine_id)
        if self._finish and task.position < self._finish.terms.task_count:
            return None  # It got no machine in the simulation.
        return _Span(ready, ready + task.workload / self._speed, task.machine_id)
