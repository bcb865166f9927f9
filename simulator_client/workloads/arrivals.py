"""Poisson streams of workflows, drawn as the RAISE paper's benchmark draws them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.simulation.scenario import Arrival

_BENCHMARK_PICK_SEED = 2024
_BENCHMARK_GAP_SEED = 42
_BENCHMARK_PICKS = 300_000


class NamedDag(NamedTuple):
    name: str
    dag: Dag

    def arrival(self, number: int, time: float) -> Arrival:
        return Arrival(time, f"{self.name}-{number}", self.dag)


def pick_workflows(dags: Sequence[NamedDag], count: int, seed: int | None) -> list[NamedDag]:
    """Pick `count` workflows at random. Without a seed, the picks are the paper's benchmark's."""
    if seed is None:
        draws = max(count, _BENCHMARK_PICKS)
        picks = np.random.RandomState(_BENCHMARK_PICK_SEED).randint(0, len(dags), draws)[::-1]
    else:
        picks = np.random.default_rng([seed, 0]).integers(len(dags), size=count)
    return [dags[pick] for pick in picks[:count]]


def poisson_arrivals(
    dags: Sequence[NamedDag], count: int, rates_per_hour: Sequence[float], seed: int | None = None
) -> list[Arrival]:
    """Draw `count` arrivals. The rates take equal shares in turn, and the last takes the rest."""
    if not rates_per_hour or not all(1e-6 <= rate <= 1e12 for rate in rates_per_hour):
        raise InvalidInputError(
            "invalid_rate", f"the rates {list(rates_per_hour)} must be workflows an hour, above 0"
        )
    if seed is None:
        uniform = np.random.RandomState(_BENCHMARK_GAP_SEED).random_sample(count)
    else:
        uniform = np.random.default_rng([seed, 1]).random(count)
    share = count // len(rates_per_hour)
    rates = np.full(count, float(rates_per_hour[-1]))
    rates[: share * len(rates_per_hour)] = np.repeat(rates_per_hour, share)
    gaps = -np.log(1 - uniform) / (rates / 3600)
    times = [0.0, *np.cumsum(gaps[:-1]).tolist()]
    picked = pick_workflows(dags, count, seed)
    return [picked[number].arrival(number, time) for number, time in enumerate(times)]
