"""A close look at the start of one stream: each policy's latency, and two schedules to draw."""

import time
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from service.core.placement import PlacementContext
from service.models.loading import warm_up
from service.policies.base import Decision, Policy
from service.simulation.in_process import simulate
from simulator_client.bench.flowtime.comparison import scenario_for
from simulator_client.bench.flowtime.entrants import Entrant
from simulator_client.bench.flowtime.scenarios import Suite
from simulator_client.bench.frame import Result

_TIMED_DECISIONS = 3000
_DRAWN_WORKFLOWS = 20
_DRAWN_POLICIES = 2


class _Timed(Policy):
    def __init__(self, policy: Policy) -> None:
        self.name, self.ranked, self._policy = policy.name, policy.ranked, policy
        self.seconds: list[float] = []

    def decide(self, context: PlacementContext) -> Decision:
        started = time.perf_counter()
        decision = self._policy.decide(context)
        self.seconds.append(time.perf_counter() - started)
        return decision


def close_up(suite: Suite, entrants: Iterable[Entrant]) -> Result:
    """Run the start of the suite's middle case in this process, once the workers have gone."""
    case = suite.cases[len(suite.cases) // 2]
    sizes = np.cumsum([len(arrival.dag) for arrival in case.scenario.arrivals])
    arrivals = case.scenario.arrivals[: int(sizes.searchsorted(_TIMED_DECISIONS)) + 1]
    scenario = replace(case.scenario, arrivals=arrivals)
    drawn = {arrival.workflow_id: n for n, arrival in enumerate(arrivals[:_DRAWN_WORKFLOWS])}
    latency: Result = {}
    schedules: Result = {}
    for label, policy, _ in entrants:
        warm_up(policy)
        timed = _Timed(policy)
        outcome = simulate(scenario_for(policy, scenario), timed)
        # Deferring asks a rule of its own, and leaves nothing to time.
        if timed.seconds:
            percentiles = np.percentile(timed.seconds, (50, 99)).tolist()
            latency[label] = dict(zip(("p50", "p99"), percentiles, strict=True))
        if len(schedules) < _DRAWN_POLICIES:
            schedules[label] = [
                (drawn[attempt.workflow_id], attempt.machine_id, attempt.start, attempt.end)
                for attempt in outcome.attempts
                if attempt.workflow_id in drawn
            ]
    return {
        "case": case.name,
        "decision_seconds": latency,
        "machines": [m.id for m in sorted(scenario.machines, key=scenario.true_speed)],
        "schedules": schedules,
    }
