"""Learns a new type from tasks that ran before the pool knew it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import log

from service.core.events import PastTask
from service.core.forecast.run_times.runs import Run
from service.core.forecast.run_times.task_types import TypeTerm


def learn_past(term: TypeTerm, tasks: Sequence[PastTask], log_speed: float) -> None:
    """Take in one type's tasks, which ran on a machine of that speed."""
    siblings = Counter(workflow_id for *_, workflow_id in tasks)
    runs: defaultdict[str, Run] = defaultdict(Run)
    for _, seconds, size, workflow_id in tasks:
        run = Run() if workflow_id is None else runs[workflow_id]
        value, log_size = log(seconds) + log_speed, log(size) if size else None
        expected, doubt = term.expect(log_size, run)
        term.learn(value, log_size, run, 1 if workflow_id is None else siblings[workflow_id], 0.0)
        term.learn_scatter(value - expected, doubt + term.noise)
