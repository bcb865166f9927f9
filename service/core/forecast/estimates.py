"""Learns real workloads and speeds from completions.

In logarithms, a run time is a task's hint, plus its type's term, minus its machine's declared speed
and its machine's term. A Kalman filter shares each surprise between the two terms by how unsure it
is of each. Without a hint, the type's term is the workload itself.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import copysign, exp, inf, log, sqrt
from statistics import median_high
from typing import NamedTuple

from service.core.events import WorkloadEstimates
from service.core.specs import MAX_SPEED, MAX_WORKLOAD, MIN_SPEED, MachineSpec, TaskSpec

# The types seen longest ago are forgotten first.
MAX_TYPES = 10_000

# Variances before any evidence: of a declared speed, of a hint, and of what was not declared.
_SPEED_VARIANCE, _HINT_VARIANCE, _UNKNOWN_VARIANCE = 0.3**2, 0.5**2, 3.0**2
_UNKNOWN_SPEED_VARIANCE = 1.0
# Added at each observation, so that old evidence fades.
_DRIFT_VARIANCE = 0.01**2
_FIRST_NOISE, _LEAST_NOISE, _NOISE_MEMORY = 0.3**2, 0.02**2, 30
# In standard deviations. One run time counts for no more than the clip, but several surprises in a
# row, all one way, mean that things have changed.
_CLIP, _SURPRISE, _SURPRISES_FOR_CHANGE = 2.5, 2.0, 3
# Smaller moves are not passed on, since each one re-times queues.
_LEAST_MOVE = 0.02
_LARGEST_TERM = 60.0
_LARGEST_SCATTER, _SCATTER_MEMORY = 2.0, 100
# Nine in ten run times are within this many standard deviations above the estimate.
_CAUTION = 1.28
# A machine this far below its best is in doubt.
_SLOWDOWN = log(1.3)


@dataclass(eq=False)
class Term:
    """One type's or one machine's part in the logarithm of a run time."""

    mean: float
    variance: float
    has_hint: bool
    # What scheduling uses: the mean, relative to the pool's level, once it has moved enough.
    published: float = 0.0
    count: int = 0
    # The variance of single run times about the mean. Only types use it.
    noise: float = _FIRST_NOISE
    # Surprises in a row, signed by their direction, and the other term if all were with one.
    streak: int = 0
    streak_partner: "Term | None" = field(default=None, kw_only=True, repr=False)

    def note_surprise(self, direction: int, partner: "Term") -> bool:
        """Count a surprise. Say whether the streak is long, and not all with one partner."""
        if direction * self.streak <= 0:
            self.streak, self.streak_partner = 0, partner
        elif partner is not self.streak_partner:
            self.streak_partner = None
        self.streak += direction
        return abs(self.streak) >= _SURPRISES_FOR_CHANGE and self.streak_partner is None

    def move(self, surprise: float, total_variance: float) -> None:
        gain = self.variance / total_variance
        self.mean += gain * surprise
        self.variance += _DRIFT_VARIANCE - gain * self.variance
        self.count += 1

    def follow(self, value: float) -> None:
        """Average in a value that another term has already accounted for."""
        self.count += 1
        self.mean += (value - self.mean) / min(self.count, _NOISE_MEMORY)

    def publish(self, level: float, exact: bool = False) -> bool:
        """Update `published`, and say whether it changed. A hint stands until clearly wrong."""
        value = min(max(self.mean - level, -_LARGEST_TERM), _LARGEST_TERM)
        spread = sqrt(self.variance)
        if self.has_hint and abs(value) <= max(
            _LEAST_MOVE, spread * (1 if self.published else 2.5)
        ):
            value = 0.0
        elif not exact and abs(value - self.published) <= max(_LEAST_MOVE, spread / 2):
            return False
        changed, self.published = value != self.published, value
        return changed


@dataclass(eq=False)
class SpeedTerm(Term):
    declared: float | None = None
    # The speed that the term multiplies: the declared one, or else a guess.
    base: float = 1.0
    best_published: float = 0.0
    # Its term when the others were last sent for a check, and whether it is due one itself.
    checked_at: float = 0.0
    needs_check: bool = False


class TypeEstimate(NamedTuple):
    type: str | None
    observations: int
    # The real workload over the hint, and the workload of a task without one.
    hint_factor: float | None
    workload: float | None


class Estimates:
    def __init__(self, learning: bool = True) -> None:
        self._learning = learning
        # Goes up whenever `workload` would answer differently.
        self.revision = 0
        # Machines that have slowed down, or of which nothing at all is known. A trial would tell.
        self.in_doubt: set[str] = set()
        self.speed_terms: dict[str, SpeedTerm] = {}
        # By type, and by whether the task has a hint.
        self.type_terms: dict[tuple[str | None, bool], Term] = {}
        # Over all types, for a type that is new.
        self.overall_terms = {hinted: Term(0.0, 0.3**2, hinted) for hinted in (True, False)}
        # Run times cannot tell slow machines from heavy tasks, so the middle machine is taken to
        # be as declared. This is its term.
        self.level = 0.0
        self.observation_count = 0
        self.mean_squared_surprise = 0.0

    @property
    def scatter(self) -> float:
        """How far recent run times were from their estimates, as a deviation of logarithms."""
        return sqrt(self.mean_squared_surprise)

    def workload(self, spec: TaskSpec, guess: float) -> float:
        """Estimate a task's workload. `guess` is its hint, or what to assume without one."""
        hinted = spec.workload is not None
        term = self.type_terms.get((spec.type, hinted)) or self.overall_terms[hinted]
        if not term.count:
            return guess
        return min((guess if hinted else 1.0) * exp(term.published), MAX_WORKLOAD)

    def knows(self, spec: TaskSpec) -> bool:
        """Say whether the task has a hint, or a type of which a task without one has finished."""
        return spec.workload is not None or bool(
            spec.type and (spec.type, False) in self.type_terms
        )

    def cautious_workload(self, spec: TaskSpec, guess: float) -> float:
        """Return a workload that the task seldom exceeds, or infinity if nothing tells it."""
        if not self.knows(spec):
            return inf
        term = self.type_terms.get((spec.type, spec.workload is not None))
        noise = term.noise if term else _FIRST_NOISE
        return self.workload(spec, guess) * exp(_CAUTION * sqrt(noise))

    def freeze_workloads(self) -> WorkloadEstimates:
        return WorkloadEstimates(
            self.revision,
            tuple((*key, term.published) for key, term in self.type_terms.items()),
            tuple((key, term.published) for key, term in self.overall_terms.items() if term.count),
        )

    @classmethod
    def of_workloads(cls, frozen: WorkloadEstimates) -> "Estimates":
        """Return estimates that give those workloads, and know nothing else."""

        def term(hinted: bool, published: float) -> Term:
            return Term(published, 0.0, hinted, published, count=1)

        estimates = cls(learning=False)
        estimates.revision = frozen.revision
        estimates.type_terms = {
            (kind, h): term(h, published) for kind, h, published in frozen.types
        }
        estimates.overall_terms |= {h: term(h, published) for h, published in frozen.overall}
        return estimates

    def speed(self, machine_id: str) -> float:
        term = self.speed_terms[machine_id]
        return min(max(term.base * exp(term.published), MIN_SPEED), MAX_SPEED)

    def observations(self, machine_id: str) -> int:
        return self.speed_terms[machine_id].count

    def has_just_sped_up(self, machine_id: str) -> bool:
        return self.speed_terms[machine_id].streak < 0

    def types(self) -> Iterator[TypeEstimate]:
        """Yield each type's estimate, the most recently seen first."""
        for kind in dict.fromkeys(kind for kind, _ in reversed(self.type_terms)):
            terms = [self.type_terms.get((kind, hinted)) for hinted in (True, False)]
            factor, workload = (exp(term.published) if term else None for term in terms)
            yield TypeEstimate(kind, sum(term.count for term in terms if term), factor, workload)

    def declare(self, specs: Iterable[MachineSpec]) -> None:
        """Take in declared speeds. A new one replaces what was learned.

        A machine without a speed counts as the fastest, so that it gets work to be measured by.
        """
        fastest = None
        for spec in sorted(specs, key=lambda spec: spec.speed is None):
            if spec.id not in self.speed_terms or self.speed_terms[spec.id].declared != spec.speed:
                if spec.speed is None and fastest is None:
                    fastest = max(map(self.speed, self.speed_terms), default=1.0)
                base = spec.speed or fastest or 1.0
                is_known = spec.speed is not None
                variance = _SPEED_VARIANCE if is_known else _UNKNOWN_SPEED_VARIANCE
                self.speed_terms[spec.id] = SpeedTerm(
                    self.level, variance, is_known, declared=spec.speed, base=base
                )
                self._publish_speed(spec.id)

    def forget(self, machine_id: str) -> None:
        self.speed_terms.pop(machine_id).streak_partner = None
        self.in_doubt.discard(machine_id)

    def observe(self, spec: TaskSpec, machine_id: str, seconds: float) -> list[str]:
        """Learn from a task that ran to its end. Return the machines whose speeds changed."""
        if not (self._learning and seconds > 0 and spec.workload != 0):
            return []
        machine, hinted = self.speed_terms[machine_id], spec.workload is not None
        if not machine.count:
            machine.mean = self.level
        hint = log(spec.workload) if spec.workload else 0.0
        work = log(seconds) + log(machine.base)
        kind = self._type_term(spec.type, hinted, first_value=work + machine.mean)
        surprise = work + machine.mean - hint - kind.mean
        _update(kind, machine, surprise)
        squared = min(abs(surprise), _LARGEST_SCATTER) ** 2
        self.mean_squared_surprise += (squared - self.mean_squared_surprise) / _SCATTER_MEMORY

        changed = kind.publish(self.level, exact=kind.count == 1)
        for overall, value in ((hinted, kind.mean), (False, kind.mean + hint))[: 1 + hinted]:
            term = self.overall_terms[overall]
            term.follow(value)
            # A pool whose tasks all have hints must not be re-measured for the sake of none.
            changed |= term.publish(self.level, exact=term.count == 1) and overall == hinted
        self.revision += changed or (kind.count == 1 and not hinted)
        self.observation_count += 1
        machine.needs_check &= machine.streak != 0
        speeds_changed = self._keep_level() + [machine_id] * self._publish_speed(machine_id)
        if machine.published > machine.checked_at + _SLOWDOWN:
            self._doubt_all_but(machine)
        return speeds_changed

    def _doubt_all_but(self, winner: SpeedTerm) -> None:
        """Have the others tried, since a machine that seems faster would take all the work."""
        winner.checked_at = winner.published
        for machine_id, machine in self.speed_terms.items():
            if machine is not winner:
                machine.needs_check = True
                self.in_doubt.add(machine_id)

    def _type_term(self, kind: str | None, hinted: bool, first_value: float) -> Term:
        term = self.type_terms.pop((kind, hinted), None)
        if term is None and hinted:
            overall = self.overall_terms[True]
            term = Term(overall.mean if overall.count else self.level, _HINT_VARIANCE, True)
        elif term is None:
            term = Term(first_value, _UNKNOWN_VARIANCE, False)
        self.type_terms[kind, hinted] = term
        if len(self.type_terms) > MAX_TYPES:
            del self.type_terms[next(iter(self.type_terms))]
        return term

    def _publish_speed(self, machine_id: str) -> bool:
        machine = self.speed_terms[machine_id]
        changed = machine.count > 0 and machine.publish(self.level)
        machine.best_published = max(machine.best_published, machine.published)
        has_slowed = machine.published < machine.best_published - _SLOWDOWN
        if has_slowed or machine.needs_check or not (machine.has_hint or machine.count):
            self.in_doubt.add(machine_id)
        else:
            self.in_doubt.discard(machine_id)
        return changed

    def _keep_level(self) -> list[str]:
        """Now and then, follow the median machine. Return the machines whose speeds changed."""
        if self.observation_count % len(self.speed_terms):
            return []
        declared = [
            m.mean if m.count else self.level for m in self.speed_terms.values() if m.has_hint
        ]
        if not declared or abs(median_high(declared) - self.level) <= _LEAST_MOVE:
            return []
        self.level = median_high(declared)
        for term in (*self.type_terms.values(), *self.overall_terms.values()):
            self.revision += term.count > 0 and term.publish(self.level)
        return [machine_id for machine_id in self.speed_terms if self._publish_speed(machine_id)]


def _update(kind: Term, machine: SpeedTerm, surprise: float) -> None:
    """Take one Kalman step. `surprise` is above zero if the task took longer than expected."""
    spread = sqrt(kind.variance + machine.variance + kind.noise)
    direction = int(copysign(1, surprise)) if abs(surprise) > _SURPRISE * spread else 0
    # A machine that surprises with every type has changed, as has a type that does so everywhere.
    changed: Term | None
    if machine.note_surprise(direction, kind):
        changed = machine
    elif kind.note_surprise(direction, machine):
        changed = kind
    elif abs(machine.streak) >= _SURPRISES_FOR_CHANGE:
        # It could be either. Blame the one for which a mistake sends work elsewhere, and shows.
        changed = machine if direction > 0 or machine.published < machine.best_published else kind
    else:
        changed = None
    if changed:
        changed.variance += surprise**2
        kind.streak = machine.streak = 0
    else:
        surprise = min(max(surprise, -_CLIP * spread), _CLIP * spread)

    total = kind.variance + machine.variance + kind.noise
    # The part of the surprise left to noise, and the doubt about that part.
    noise_share = kind.noise / total
    seen_noise = (noise_share * surprise) ** 2 + kind.noise * (1 - noise_share)
    kind.noise += (seen_noise - kind.noise) / min(kind.count + 2, _NOISE_MEMORY)
    kind.noise = max(kind.noise, _LEAST_NOISE)
    kind.move(surprise, total)
    machine.move(-surprise, total)
