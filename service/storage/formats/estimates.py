"""The stored form of what a pool has learned about run times."""

from msgspec import structs

from service.core.forecast.estimates import Estimates, SpeedTerm, Term
from service.storage.formats.workflows import SnapshotRecord

_FORGOTTEN = -1


class TermRecord(SnapshotRecord):
    mean: float
    variance: float
    has_hint: bool
    shown: float
    count: int
    noise: float
    streak: int


class SpeedTermRecord(TermRecord):
    declared: float | None
    base: float
    best_shown: float
    checked_at: float
    needs_check: bool


class EstimatesRecord(SnapshotRecord):
    revision: int
    level: float
    observations: int
    mean_squared_surprise: float
    in_doubt: list[str]
    speeds: dict[str, SpeedTermRecord]
    # By type and by whether the task has a hint, and over all types.
    types: list[tuple[str | None, bool, TermRecord]]
    overall: list[tuple[bool, TermRecord]]
    # For each of the terms above, in their order: its partner's place among them.
    streak_partners: list[int | None]


def estimates_record(estimates: Estimates) -> EstimatesRecord:
    places = {term: place for place, term in enumerate(_terms(estimates))}
    return EstimatesRecord(
        revision=estimates.revision,
        level=estimates.level,
        observations=estimates.observation_count,
        mean_squared_surprise=estimates.mean_squared_surprise,
        in_doubt=sorted(estimates.in_doubt),
        speeds={name: _speed_record(term) for name, term in estimates.speed_terms.items()},
        types=[(*key, TermRecord(*_values(term))) for key, term in estimates.type_terms.items()],
        overall=[(key, TermRecord(*_values(t))) for key, t in estimates.overall_terms.items()],
        streak_partners=[
            places.get(term.streak_partner, _FORGOTTEN) if term.streak_partner else None
            for term in places
        ],
    )


def restore_estimates(estimates: Estimates, record: EstimatesRecord) -> None:
    estimates.revision, estimates.level = record.revision, record.level
    estimates.observation_count = record.observations
    estimates.mean_squared_surprise = record.mean_squared_surprise
    estimates.in_doubt = {*record.in_doubt}
    for name, speed in record.speeds.items():
        estimates.speed_terms[name] = SpeedTerm(*structs.astuple(speed))
    for kind, hinted, row in record.types:
        estimates.type_terms[kind, hinted] = Term(*structs.astuple(row))
    for hinted, row in record.overall:
        estimates.overall_terms[hinted] = Term(*structs.astuple(row))
    terms = _terms(estimates)
    partners = [*terms, Term(0.0, 0.0, False)]  # The last stands for any that is forgotten.
    for term, place in zip(terms, record.streak_partners, strict=True):
        term.streak_partner = None if place is None else partners[place]


def _terms(estimates: Estimates) -> list[Term]:
    groups = (estimates.speed_terms, estimates.type_terms, estimates.overall_terms)
    return [term for group in groups for term in group.values()]


def _values(t: Term) -> tuple[float, float, bool, float, int, float, int]:
    return t.mean, t.variance, t.has_hint, t.published, t.count, t.noise, t.streak


def _speed_record(term: SpeedTerm) -> SpeedTermRecord:
    own = term.declared, term.base, term.best_published, term.checked_at, term.needs_check
    return SpeedTermRecord(*_values(term), *own)
