"""Checks a model of a history against the record, and predicts the service's flowtime from it.

The service runs its own cycle in a new pool without the learner, and is told each workflow's graph,
types, sizes and requests. Each trial varies the run times and shuffles the machines. The interval
is Student's prediction interval for the ratio of the service to today's baseline.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from math import exp, log, sqrt
from pathlib import Path
from statistics import fmean, geometric_mean, stdev
from typing import Literal, NamedTuple

from scipy.special import stdtrit

from service.simulation.baselines import BASELINES, run_baseline
from service.simulation.scenario import Outcome, Scenario
from simulator_client.gain import changes, schedules
from simulator_client.gain.cluster import machine_in_words
from simulator_client.gain.model import Model
from simulator_client.gain.oversized import Oversized
from simulator_client.gain.schedules import Schedule
from simulator_client.gain.trials import simulate_all

# The replay may differ from the record by this share.
MOST_ERROR = 0.2
CONFIDENCE = 0.9
# A smaller change is none.
_LEAST_CHANGE = 0.02
# A small period gets more trials, up to about so many simulated tasks.
_FEWEST_TRIALS, _MOST_TRIALS, _TASKS_IN_TRIALS = 5, 20, 4000
_TASKS_FOR_A_CHANGE = 600
_MORE_LOAD = (0.25, 1.0)
# Simulated flowtimes of 0 have no logarithm.
_INSTANT = 1e-9

Verdict = Literal["gain", "unclear", "none", "loss"]
ChangeKind = Literal["load", "machine", "requests"]


class Interval(NamedTuple):
    low: float
    middle: float
    high: float


class WhatIf(NamedTuple):
    """Mean flowtimes after a change, scaled as the prediction is."""

    kind: ChangeKind
    change: str
    today: float
    ours: float


@dataclass
class Prediction:
    # Mean flowtimes: in the record, and simulated under the baseline that stands for today.
    recorded: float | None
    replayed: float
    ours: Interval
    trials: int
    # Each plain rule's, scaled as ours is. They are told the true run times.
    rules: dict[str, float]
    what_ifs: list[WhatIf]
    # By "recorded", if the record has one, "replayed" and "predicted".
    schedules: dict[str, Schedule]

    @property
    def today(self) -> float:
        return self.recorded or self.replayed

    @property
    def error(self) -> float | None:
        """By what share the replay is above the record."""
        return self.replayed / self.recorded - 1 if self.recorded else None

    @property
    def is_reliable(self) -> bool:
        return self.error is not None and abs(self.error) <= MOST_ERROR

    @property
    def verdict(self) -> Verdict:
        low, middle, high = (each / self.today - 1 for each in self.ours)
        if middle <= -_LEAST_CHANGE:
            return "gain" if high < 0 else "unclear"
        return "loss" if middle >= _LEAST_CHANGE and low > 0 else "none"


def replayed_flowtime(model: Model) -> float:
    """Return the mean flowtime under today's baseline, over several orders of the machines."""
    return fmean(flowtime for _, flowtime in _replays(model))


def _replays(model: Model) -> list[tuple[Scenario, float]]:
    count = _trial_count(model.scenario)
    orders = (changes.in_another_order(model.scenario, trial) for trial in range(count))
    return [(each, _under(model, each, model.baseline)) for each in orders]


def _trial_count(scenario: Scenario) -> int:
    return min(max(_TASKS_IN_TRIALS // scenario.task_count, _FEWEST_TRIALS), _MOST_TRIALS)


def predict(
    model: Model,
    oversized: Sequence[Oversized] = (),
    weights: Path | None = None,
    on_done: Callable[[int, int], None] = lambda done, total: None,
) -> Prediction:
    """Simulate today's baseline and the service on the same variations of the period."""
    replays = _replays(model)
    replayed = fmean(flowtime for _, flowtime in replays)
    # The first trial is the one that the report shows, so it is the most typical replay.
    typical, _ = min(replays, key=lambda replay: abs(replay[1] - replayed))
    replay, count = run_baseline(typical, model.baseline), len(replays)
    trials = [typical, *(changes.varied(model.scenario, trial) for trial in range(1, count))]
    changed = {
        change: [changes.varied(scenario, trial) for trial in range(1, count)]
        for change, scenario in _changed_scenarios(model, replay, oversized).items()
    }
    few = max(1, min(count - 1, _TASKS_FOR_A_CHANGE // typical.task_count))
    scenarios = [*trials, *(trial for each in changed.values() for trial in each[:few])]
    outcomes = simulate_all(scenarios, weights, on_done)
    ours = (
        max(model.mean_flowtime(*run), _INSTANT) for run in zip(scenarios, outcomes, strict=True)
    )

    today, our_trials = model.recorded or replayed, [*islice(ours, count)]
    rules = {name: [_under(model, trial, name) for trial in trials] for name in BASELINES}
    todays = rules[model.baseline]
    interval = _interval([a / b for a, b in zip(our_trials, todays, strict=True)], today, replayed)
    # Each change is compared with the same trials of the unchanged period.
    what_ifs = [
        WhatIf(
            *change,
            today * sum(_under(model, trial, model.baseline) for trial in each) / sum(todays[1:]),
            interval.middle * sum(islice(ours, few)) / sum(our_trials[1 : 1 + few]),
        )
        for change, each in changed.items()
    ]
    as_recorded = schedules.recorded_schedule(model)
    shown = {"recorded": as_recorded} if as_recorded else {}
    shown["replayed"] = schedules.simulated_schedule(model, replay)
    shown["predicted"] = schedules.simulated_schedule(model, outcomes[0])
    scaled = {
        name: today * geometric_mean(each) / geometric_mean(todays) for name, each in rules.items()
    }
    return Prediction(model.recorded, replayed, interval, count, scaled, what_ifs, shown)


def _under(model: Model, scenario: Scenario, baseline: str) -> float:
    return max(model.mean_flowtime(scenario, run_baseline(scenario, baseline)), _INSTANT)


def _interval(ratios: list[float], today: float, replayed: float) -> Interval:
    """Return where another trial would fall, in the record's own seconds.

    What the replay misses of the record may shrink with the rest, or stay. The interval spans both.
    """
    logs, count = [*map(log, ratios)], len(ratios)
    margin = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * stdev(logs) * sqrt(1 + 1 / count)
    low, middle, high = (exp(fmean(logs) + side * margin) for side in (-1, 0, 1))
    return Interval(
        max(0.0, min(today * low, today + replayed * (low - 1))),
        today * middle,
        max(today * high, today + replayed * (high - 1)),
    )


def _changed_scenarios(
    model: Model, replay: Outcome, oversized: Sequence[Oversized]
) -> dict[tuple[ChangeKind, str], Scenario]:
    scenario, workflows = model.scenario, len(model.period.measured)
    changed: dict[tuple[ChangeKind, str], Scenario] = {}
    for share in _MORE_LOAD:
        if copies := int(share * workflows):
            busier = changes.with_more_load(model, replay, copies)
            changed["load", f"{copies / workflows:.0%} more load"] = busier
    machine = changes.busiest_machine(scenario, replay)
    another = f"one more machine ({machine_in_words(machine)})"
    changed["machine", another] = changes.with_another(scenario, machine)
    if oversized:
        smaller = changes.with_smaller_requests(scenario, oversized)
        changed["requests", "asking only for enough"] = smaller
    return changed
