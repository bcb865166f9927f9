"""An engine's requests, recorded once so that they can be played again at little cost."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from service.core.reports import Report
from service.core.specs import MachineSpec
from service.policies.base import Policy
from service.scheduling.requests.asks import Ask
from service.simulation import engine
from service.simulation.in_process import InProcessScheduler
from service.simulation.scenario import Arrival, Scenario
from service.simulation.scheduler import Placement
from simulator_client.bench.harness.connection import Request

ASSIGN = "/assign"


class Step(NamedTuple):
    time: float
    what: list[MachineSpec] | Arrival | Ask | Report

    def play(self, scheduler: InProcessScheduler) -> None:
        time, what = self
        if isinstance(what, Ask):
            list(scheduler.assign_each([what], time))
        elif isinstance(what, Report):
            scheduler.report(what)
        elif isinstance(what, Arrival):
            scheduler.submit(what)
        else:
            scheduler.declare(what, time)

    def request(self) -> Request:
        time, what = self
        if isinstance(what, Ask):
            return Request.of(ASSIGN, workflow_id=what.workflow_id, task_id=what.task_id, time=time)
        if isinstance(what, Report):
            return Request.of("/events", events=[what])
        if isinstance(what, Arrival):
            return Request.of("/workflows", id=what.workflow_id, tasks=what.dag.specs, time=time)
        return Request.of("/machines", machines=what, clock="virtual", time=time)


# Says whether the measured part of a script starts at this step.
Starts = Callable[[Step], bool]


class Script(NamedTuple):
    # The steps that bring a pool to the state to measure, and the steps that are measured.
    setup: list[Step]
    steps: list[Step]
    # Means over the measured decisions.
    unfinished_tasks: float
    queued_tasks: float


class _EnoughError(Exception):
    """Stops the simulation once enough decisions are recorded."""


class _Recorder(InProcessScheduler):
    def __init__(self, policy: Policy, starts: Starts, decisions: int) -> None:
        super().__init__(policy)
        self._starts = starts
        self._decisions = decisions
        self.setup: list[Step] = []
        self.steps: list[Step] = []
        self.sizes: list[tuple[int, int]] = []
        self._unfinished = self._queued = 0

    def declare(self, machines: Sequence[MachineSpec], now: float) -> None:
        self._note(Step(now, list(machines)))
        super().declare(machines, now)

    def submit(self, arrival: Arrival) -> None:
        self._note(Step(arrival.time, arrival))
        self._unfinished += len(arrival.dag)
        super().submit(arrival)

    def assign_each(self, asks: Sequence[Ask], now: float) -> Iterator[Placement]:
        for ask in asks:
            if len(self.sizes) == self._decisions:
                raise _EnoughError
            self._note(Step(now, ask))
            if self.steps:
                self.sizes.append((self._unfinished, self._queued))
            self._queued += 1
            yield from super().assign_each([ask], now)

    def report(self, report: Report) -> list[tuple[str, str]]:
        self._note(Step(report.time or 0.0, report))
        self._unfinished, self._queued = self._unfinished - 1, self._queued - 1
        return super().report(report)

    def _note(self, step: Step) -> None:
        (self.steps if self.steps or self._starts(step) else self.setup).append(step)


def record(scenario: Scenario, policy: Policy, decisions: int, starts: Starts) -> Script:
    """Record up to that many decisions, from the first step for which `starts` is true."""
    recorder = _Recorder(policy, starts, decisions)
    with suppress(_EnoughError):
        engine.run(scenario, recorder)
    return Script(recorder.setup, recorder.steps, *map(fmean, zip(*recorder.sizes, strict=True)))
