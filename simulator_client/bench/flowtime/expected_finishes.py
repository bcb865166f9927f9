"""The forecast suite: each workflow's expected finish, asked at submission, beside its real one."""

from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from functools import partial

import numpy as np

from service.core.finishes import Finishes
from service.policies.base import Policy
from service.scheduling.requests.calls import Call
from service.simulation import engine
from service.simulation.baselines import times_alone
from service.simulation.finish_forecast import forecast_finishes, recent_submissions
from service.simulation.in_process import InProcessScheduler
from service.simulation.scenario import Scenario
from service.simulation.scheduler import Orders
from service.storage.formats.snapshots import decode_snapshot, encode_snapshot
from simulator_client.bench.figures import Figure
from simulator_client.bench.flowtime.entrants import chosen_entrant
from simulator_client.bench.frame import Cases, Options, Result, fingerprint
from simulator_client.workloads.distortions import without_workloads
from simulator_client.workloads.shared_nodes import RUNS, shared_nodes

_SEEDS, _LOAD = (1, 2, 3, 4, 5), 0.8
# For true run times: the largest error in percent, at each of these percentiles.
_TARGETS = {50: 8.0, 90: 35.0}


class _Forecasting(InProcessScheduler):
    """Forecasts after each call that submits a workflow, as the forecast process does."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._own_policy = deepcopy(policy)
        self.at_submission: Finishes = {}

    def dispatch(self, call: Call) -> Orders:
        orders, pool = super().dispatch(call), self.pool
        if call.workflows:
            new_copy = partial(decode_snapshot, encode_snapshot(pool, with_ended=False))
            steps = forecast_finishes(
                new_copy, self._own_policy, pool.now, recent_submissions(pool)
            )
            [result] = deque(filter(None, steps), maxlen=1)
            self.at_submission |= {each.id: result.finishes[each.id] for each in call.workflows}
        return orders


def cases(options: Options) -> Cases:
    return {
        name: _figures(name, is_learned, options)
        for name, is_learned in (("true run times", False), ("learned run times", True))
    }


def _figures(name: str, is_learned: bool, options: Options) -> Iterator[Figure]:
    _, policy, checksum = chosen_entrant(options)
    jobs = {}
    for seed in options.seeds(_SEEDS):
        scenario = shared_nodes(seed, _LOAD, runs=options.workflows or RUNS, with_sizes=is_learned)
        scenario = without_workloads(scenario) if is_learned else scenario
        key = "forecast", fingerprint(scenario), policy.name, checksum
        jobs[key] = partial(_flowtimes, scenario, policy)
    runs = list(options.run_all(name, jobs).values())
    pooled = {column: np.concatenate([run[column] for run in runs]) for column in runs[0]}
    for percentile, target in _TARGETS.items():
        by_seed = " ".join(f"{_error(run, 'expected', percentile):.1f}" for run in runs)
        alone = _error(pooled, "alone", percentile)
        yield Figure(
            f"{name}: error of the predicted flowtime, percentile {percentile}",
            _error(pooled, "expected", percentile),
            "%",
            target=None if is_learned else target,
            note=f"by seed {by_seed}; the true time on an idle cluster has {alone:.1f}",
        )
    real, earliest, latest = pooled["real"], pooled["earliest"], pooled["latest"]
    is_early, is_late = real < earliest * (1 - 1e-9), real > latest * (1 + 1e-9)
    note = (
        f"{is_early.mean():.0%} before it and {is_late.mean():.0%} after; "
        f"its end is {np.median(latest / earliest):.2f} times its start, in the median"
    )
    within = 100 * float((~(is_early | is_late)).mean())
    yield Figure(f"{name}: finished within the range", within, "%", note=note)


def _error(flowtimes: Result, prediction: str, percentile: int) -> float:
    errors = np.abs(np.divide(flowtimes[prediction], flowtimes["real"]) - 1)
    return 100 * float(np.percentile(errors, percentile))


def _flowtimes(scenario: Scenario, policy: Policy) -> Result:
    """Return each workflow's real flowtime, its time alone, and the three that were predicted."""
    scheduler, arrivals = _Forecasting(policy), scenario.arrivals
    real = engine.run(scenario, scheduler).flowtimes
    predicted = {
        name: [getattr(scheduler.at_submission[a.workflow_id], name) - a.time for a in arrivals]
        for name in ("earliest", "expected", "latest")
    }
    return {"real": real, "alone": times_alone(scenario, range(len(arrivals))), **predicted}
