"""Gives a scenario's workflows owners, priorities and deadlines."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from service.simulation.baselines import times_alone
from service.simulation.scenario import Scenario

URGENT_PRIORITY = 1.0
# A deadline is usually this many times the workflow's time alone on the idle cluster.
DEADLINE_FACTOR = 2.0


def with_owners(scenario: Scenario, weights: Mapping[str, float], seed: int) -> Scenario:
    """Set the owners' weights, and give each workflow that has no owner one of them at random."""
    names = list(weights)
    picks = np.random.default_rng([seed, 4]).integers(len(names), size=len(scenario.arrivals))
    arrivals = [
        arrival._replace(owner=arrival.owner or names[pick])
        for arrival, pick in zip(scenario.arrivals, picks, strict=True)
    ]
    return replace(scenario, arrivals=arrivals, shares=dict(weights))


def with_priority(scenario: Scenario, numbers: Sequence[int]) -> Scenario:
    arrivals = list(scenario.arrivals)
    for number in numbers:
        arrivals[number] = arrivals[number]._replace(priority=URGENT_PRIORITY)
    return replace(scenario, arrivals=arrivals)


def with_deadlines(
    scenario: Scenario, numbers: Sequence[int], factor: float = DEADLINE_FACTOR
) -> Scenario:
    """Give these workflows `factor` times their time alone on the idle cluster."""
    arrivals = list(scenario.arrivals)
    for number, alone in zip(numbers, times_alone(scenario, numbers), strict=True):
        deadline = arrivals[number].time + factor * alone
        arrivals[number] = arrivals[number]._replace(deadline=deadline)
    return replace(scenario, arrivals=arrivals)


def drawn_apart(count: int, first: float, second: float, seed: int) -> tuple[list[int], list[int]]:
    """Draw two shares of the numbers below `count`. They overlap only if they add up to over 1."""
    order = np.random.default_rng([seed, 5]).permutation(count).tolist()
    return order[: round(first * count)], order[::-1][: round(second * count)]
