"""The stored form of what a pool has learned about run times.

The fields without a default are those of snapshot version 1.
"""

from msgspec import structs

from service.core.events import CurveFields
from service.core.forecast.estimates import Estimates
from service.core.forecast.run_times.accuracy import Accuracy
from service.core.forecast.run_times.cold_start import ColdStart, Timing
from service.core.forecast.run_times.sizes import Bin, Curve, SizeBins
from service.core.forecast.run_times.speeds import Kind, SpeedTerm
from service.core.forecast.run_times.speedups import Pair, Speedups
from service.core.forecast.run_times.task_types import FIRST_NOISE, TypeTerm, first_between
from service.core.forecast.run_times.terms import Term
from service.storage.formats.workflows import SnapshotRecord

_FORGOTTEN = -1
# The fields of `Accuracy`.
_AccuracyRow = tuple[int, int, float, float, float]
_NO_PREDICTIONS = (0, 0, 0.0, 0.0, 0.0)


class TermRecord(SnapshotRecord):
    mean: float
    variance: float
    has_hint: bool
    shown: float
    count: int
    # Only a type uses it.
    noise: float
    streak: int


class TypeTermRecord(TermRecord):
    least_surprise: float = 0.0
    skew: float = 0.0
    between: float | None = None
    between_weight: float = 1.0
    # Each bin's number, weight, mean size, mean value and tasks.
    sizes: list[tuple[int, float, float, float, int]] | None = None
    sizes_are_inherited: bool = False
    first_size: float = 0.0
    curve: CurveFields | None = None
    shown_curve: CurveFields | None = None
    lift: float = 0.0
    run_lift: float = 0.0
    trials: int = 0
    accuracy: _AccuracyRow = _NO_PREDICTIONS


class SpeedTermRecord(TermRecord):
    declared: float | None
    base: float
    best_shown: float
    checked_at: float
    needs_check: bool
    kind: str | None = None
    least_surprise: float = 0.0


class PairRecord(SnapshotRecord):
    """The fields of `Pair`, in its order."""

    times: tuple[float, ...]
    averaged: int
    workflow_id: str
    finished_at: float
    kind_term: float
    workload: float
    variance: float
    machines: int
    has_slowed: bool
    contrast: float | None
    tried_at: int
    is_promising: bool
    is_set_apart: bool


class SpeedupsRecord(SnapshotRecord):
    # By type and kind.
    pairs: list[tuple[str, str, PairRecord]]
    factors: dict[str, dict[str, float]]
    latest_kinds: dict[str, tuple[str, ...]]
    latest_types: dict[str, tuple[str, ...]]


class EstimatesRecord(SnapshotRecord):
    revision: int
    level: float
    observations: int
    mean_squared_surprise: float
    in_doubt: list[str]
    speeds: dict[str, SpeedTermRecord]
    # By type and by whether the task has a hint, and over all types.
    types: list[tuple[str | None, bool, TypeTermRecord]]
    overall: list[tuple[bool, TermRecord]]
    # For each of the terms above, in their order: its partner's place among them.
    streak_partners: list[int | None]
    # The name, and the fields of `Kind`.
    kinds: tuple[tuple[str, list[str], list[str], float], ...] = ()
    speedups: SpeedupsRecord | None = None
    accuracy: _AccuracyRow = _NO_PREDICTIONS
    net_move: float = 0.0
    # The fields of `Timing`.
    first_timings: tuple[tuple[str | None, str, float, float | None], ...] = ()


def estimates_record(estimates: Estimates) -> EstimatesRecord:
    speeds, speedups = estimates.speeds, estimates.speedups
    places = {term: place for place, term in enumerate(_terms(estimates))}
    return EstimatesRecord(
        revision=estimates.revision,
        level=speeds.level,
        net_move=speeds.net_move,
        observations=estimates.observation_count,
        mean_squared_surprise=estimates.mean_squared_surprise,
        in_doubt=sorted(speeds.in_doubt),
        speeds={name: _speed_record(term) for name, term in speeds.terms.items()},
        types=[(*key, _type_record(term)) for key, term in estimates.type_terms.items()],
        overall=[(key, TermRecord(*_values(t))) for key, t in estimates.overall_terms.items()],
        streak_partners=[
            places.get(term.streak_partner, _FORGOTTEN) if term.streak_partner else None
            for term in places
        ],
        kinds=tuple((n, [*k.examples], [*k.untried], k.followed) for n, k in speeds.kinds.items()),
        speedups=SpeedupsRecord(
            [(*key, PairRecord(*structs.astuple(pair))) for key, pair in speedups.pairs.items()],
            speedups.factors,
            speedups.latest_kinds,
            speedups.latest_types,
        ),
        accuracy=structs.astuple(estimates.accuracy),
        first_timings=tuple(estimates.cold_start.timings),
    )


def restore_estimates(estimates: Estimates, record: EstimatesRecord) -> None:
    speeds = estimates.speeds
    estimates.revision, speeds.level = record.revision, record.level
    speeds.net_move = record.net_move
    estimates.observation_count = record.observations
    estimates.mean_squared_surprise = record.mean_squared_surprise
    estimates.accuracy = Accuracy(*record.accuracy)
    estimates.cold_start = ColdStart(map(Timing._make, record.first_timings))
    speeds.in_doubt = {*record.in_doubt}
    speeds.terms = {name: _speed_term(row) for name, row in record.speeds.items()}
    for name, examples, untried, followed in record.kinds:
        speeds.kinds[name] = Kind(dict.fromkeys(examples), dict.fromkeys(untried), followed)
    for task_type, hinted, row in record.types:
        estimates.type_terms[task_type, hinted] = _type_term(task_type, row)
    for hinted, overall in record.overall:
        estimates.overall_terms[hinted] = Term(*_term_fields(overall))
    terms = _terms(estimates)
    partners = [*terms, Term(0.0, 0.0, False)]  # The last stands for any that is forgotten.
    for term, place in zip(terms, record.streak_partners, strict=True):
        term.streak_partner = None if place is None else partners[place]
    if record.speedups:
        _restore_speedups(estimates.speedups, record.speedups)


def _terms(estimates: Estimates) -> list[Term]:
    terms = estimates.speeds.terms.values(), estimates.type_terms.values()
    return [*terms[0], *terms[1], *estimates.overall_terms.values()]


def _values(
    t: Term, noise: float = FIRST_NOISE
) -> tuple[float, float, bool, float, int, float, int]:
    return t.mean, t.variance, t.has_hint, t.published, t.count, noise, t.streak


def _term_fields(row: TermRecord) -> tuple[float, float, bool, float, int, int]:
    return row.mean, row.variance, row.has_hint, row.shown, row.count, row.streak


def _speed_record(term: SpeedTerm) -> SpeedTermRecord:
    own = term.declared, term.base, term.best_published, term.checked_at, term.needs_check
    return SpeedTermRecord(*_values(term), *own, term.kind, term.least_surprise)


def _speed_term(row: SpeedTermRecord) -> SpeedTerm:
    own = row.declared, row.base, row.best_shown, row.checked_at, row.needs_check, row.kind
    return SpeedTerm(*_term_fields(row), *own, least_surprise=row.least_surprise)


def _type_record(term: TypeTerm) -> TypeTermRecord:
    return TypeTermRecord(
        *_values(term, term.noise),
        least_surprise=term.least_surprise,
        skew=term.skew,
        between=term.between,
        between_weight=term.between_weight,
        sizes=[(n, *each) for n, each in term.sizes.bins.items()] if term.sizes else None,
        sizes_are_inherited=term.sizes_are_inherited,
        first_size=term.first_size,
        curve=term.curve,
        shown_curve=term.published_curve,
        lift=term.lift,
        run_lift=term.run_lift,
        trials=term.trials,
        accuracy=structs.astuple(term.accuracy),
    )


def _type_term(task_type: str | None, row: TypeTermRecord) -> TypeTerm:
    return TypeTerm(
        *_term_fields(row),
        least_surprise=row.least_surprise,
        noise=row.noise,
        skew=row.skew,
        between=first_between((task_type, row.has_hint)) if row.between is None else row.between,
        between_weight=row.between_weight,
        sizes=None if row.sizes is None else SizeBins({b[0]: Bin(*b[1:]) for b in row.sizes}),
        sizes_are_inherited=row.sizes_are_inherited,
        first_size=row.first_size,
        curve=Curve.of(row.curve) if row.curve else None,
        published_curve=Curve.of(row.shown_curve) if row.shown_curve else None,
        lift=row.lift,
        run_lift=row.run_lift,
        trials=row.trials,
        accuracy=Accuracy(*row.accuracy),
    )


def _restore_speedups(speedups: Speedups, record: SpeedupsRecord) -> None:
    speedups.pairs = {(name, kind): Pair(*structs.astuple(row)) for name, kind, row in record.pairs}
    speedups.factors = record.factors
    speedups.latest_kinds, speedups.latest_types = record.latest_kinds, record.latest_types
