"""What the run-time model has learned, and how well it predicts, as answers."""

from heapq import nlargest
from itertools import islice

from service.api.schemas import answers
from service.core.forecast.estimates import Estimates
from service.core.pool import Pool
from service.core.specs import TaskSpec
from service.core.task import Task

# A type's error is listed once this many of its tasks were predicted.
_FEWEST_PREDICTIONS = 3
_WORST_TYPES, _PLACES_SHOWN = 10, 20


def accuracy(estimates: Estimates) -> answers.PredictionOut:
    terms = estimates.type_terms.items()
    scored = [(key, t.accuracy) for key, t in terms if t.accuracy.count >= _FEWEST_PREDICTIONS]
    overall = estimates.accuracy
    return answers.PredictionOut(
        tasks=overall.count,
        error_factor=overall.error_factor if overall.count else None,
        outran_share=overall.recent_outran if overall.count else None,
        worst_types=[
            answers.TypeErrorOut(
                type=task_type,
                hinted=hinted,
                tasks=each.count,
                error_factor=each.error_factor,
                outran_share=each.recent_outran,
            )
            for (task_type, hinted), each in nlargest(
                _WORST_TYPES, scored, key=lambda row: row[1].error
            )
        ],
    )


def types(pool: Pool, most: int) -> list[answers.TypeEstimateOut]:
    """Describe the types that finished a task most recently, and then those that only fail."""
    names = dict.fromkeys(name for name, _ in reversed(pool.estimates.type_terms))
    failures = pool.type_failures
    names |= dict.fromkeys(name for name in failures.by_type if any(failures.avoided(name)))
    return [_of_type(pool, name) for name in islice(names, most)]


def _of_type(pool: Pool, name: str | None) -> answers.TypeEstimateOut:
    estimates = pool.estimates
    hinted, plain = (estimates.type_terms.get((name, each)) for each in (True, False))
    with_hint, without = _example(name, 1.0), _example(name, None)
    curve = plain.published_curve if plain and not plain.sizes_are_inherited else None
    speedups = estimates.speedups.factors.get(name or "", {})
    avoided = islice(pool.type_failures.avoided(name), _PLACES_SHOWN)
    return answers.TypeEstimateOut(
        type=name,
        observations=sum(term.count for term in (hinted, plain) if term),
        hint_factor=estimates.workload(with_hint) if hinted else None,
        workload=estimates.workload(without) if plain else None,
        workload_p50=estimates.quantile(without, None, 0.5) if plain else None,
        workload_p90=estimates.quantile(without, None, 0.9) if plain else None,
        size_exponent=curve.high.value if curve else None,
        speedups=dict(islice(speedups.items(), _PLACES_SHOWN)),
        avoids=[f"{'kind' if is_kind else 'machine'} {place}" for is_kind, place in avoided],
    )


def _example(task_type: str | None, hint: float | None) -> Task:
    spec = TaskSpec("", hint, task_type)
    return Task("", 0, "", spec, spec, 1.0, 0.0)
