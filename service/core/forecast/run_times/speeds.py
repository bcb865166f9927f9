"""The machines' speeds: each one's term, and what a new machine takes from its kind."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import exp, log
from statistics import median, median_high

from service.core.forecast.run_times.terms import LEAST_MOVE, Term, clipped
from service.core.specs import MAX_SPEED, MIN_SPEED, MachineSpec

# Variances before any evidence: of a declared speed, of one that is not, and within a kind.
_DECLARED_VARIANCE, UNKNOWN_VARIANCE, _KIND_VARIANCE = 0.3**2, 1.0, 0.3**2
# A machine this far below its best is in doubt.
_SLOWDOWN = log(1.3)
# A kind's speed is the median of this many of its machines, the latest to finish a task.
_EXAMPLES = 7
# Its untried machines follow it once it has moved this far.
_KIND_MOVE = 0.1
# A machine is well known after this many tasks. Each further one takes this share off `net_move`.
_WELL_KNOWN, _TAKEN_BACK = 20, 0.05


@dataclass(eq=False)
class SpeedTerm(Term):
    declared: float | None = None
    # The speed that the term multiplies: the declared one, or else a guess.
    base: float = 1.0
    best_published: float = 0.0
    # Its term when the others were last sent for a check, and whether it is due one itself.
    checked_at: float = 0.0
    needs_check: bool = False
    kind: str | None = None

    @property
    def has_slowed(self) -> bool:
        return self.published < self.best_published - _SLOWDOWN


@dataclass
class Kind:
    """The machines of one kind, by id. Both are ordered sets."""

    # Those that finished a task last, the latest at the end. And those that have finished none.
    examples: dict[str, None] = field(default_factory=dict)
    untried: dict[str, None] = field(default_factory=dict)
    # The examples' median term when the untried machines last followed it.
    followed: float = 0.0


class Speeds:
    def __init__(self) -> None:
        self.terms: dict[str, SpeedTerm] = {}
        self.kinds: dict[str, Kind] = {}
        # Machines that have slowed down, or of which nothing at all is known. A trial would tell.
        self.in_doubt: set[str] = set()
        # Run times cannot tell slow machines from heavy tasks, so the middle machine is taken to
        # be as declared. This is its term.
        self.level = 0.0
        # The sum of the well-known machines' small moves, as far as it has not been taken back.
        self.net_move = 0.0

    def of(self, machine_id: str) -> float:
        term = self.terms[machine_id]
        return min(max(term.base * exp(term.published), MIN_SPEED), MAX_SPEED)

    def observations(self, machine_id: str) -> int:
        return self.terms[machine_id].count

    def has_just_sped_up(self, machine_id: str) -> bool:
        return self.terms[machine_id].streak < 0

    def declare(self, specs: Iterable[MachineSpec]) -> None:
        """Take in declared speeds. A new speed, or another kind, replaces what was learned.

        A machine without a speed starts from its kind, or else counts as the fastest, so that it
        gets work to be measured by.
        """
        fastest = None
        for spec in sorted(specs, key=lambda spec: spec.speed is None):
            term = self.terms.get(spec.id)
            if term and (term.declared, term.kind) == (spec.speed, spec.kind):
                continue
            self._leave_kind(spec.id)
            if not term or term.declared != spec.speed or (term.kind and spec.kind):
                if spec.speed is None and fastest is None:
                    fastest = max(map(self.of, self.terms), default=1.0)
                base = spec.speed or self._declared_in(spec.kind) or fastest or 1.0
                is_known = spec.speed is not None
                variance = _DECLARED_VARIANCE if is_known else UNKNOWN_VARIANCE
                term = SpeedTerm(self.level, variance, is_known, declared=spec.speed, base=base)
            self.terms[spec.id], term.kind = term, spec.kind
            if spec.kind is not None:
                kind = self.kinds.setdefault(spec.kind, Kind())
                if term.count:
                    self._make_example(kind, spec.id)
                else:
                    kind.untried[spec.id] = None
                    self._start_from_kind(term)
            self._publish(spec.id)

    def forget(self, machine_id: str) -> None:
        self._leave_kind(machine_id)
        self.terms.pop(machine_id).streak_partner = None
        self.in_doubt.discard(machine_id)

    def term_to_observe(self, machine_id: str) -> SpeedTerm:
        """Return the machine's term. One that has finished nothing gets its prior first."""
        term = self.terms[machine_id]
        if not term.count:
            term.mean = self.level
            if self._examples_for(term):
                term.mean = self.term_of_kind(term)
                term.variance = min(term.variance, _KIND_VARIANCE)
        return term

    def term_of_kind(self, machine: SpeedTerm) -> float:
        """Return the term that the machine would have, were it like the rest of its kind."""
        examples = self._examples_for(machine)
        values = [each.mean + _difference_of_bases(each, machine) for each in examples]
        return median(values) if values else machine.mean

    def count_like(self, machine: SpeedTerm) -> int:
        """Return about how many machines its kind has."""
        kind = None if machine.kind is None else self.kinds.get(machine.kind)
        return max(1, len(kind.examples) + len(kind.untried)) if kind else 1

    def move_against_the_others(self, machine: SpeedTerm, surprise: float, variance: float) -> None:
        """Move a machine's term, so that the moves of all well-known machines sum to zero.

        Tasks without hints can only compare machines. The least bias would otherwise carry all the
        busy machines ever further from the idle ones, and the types' workloads with them.
        """
        before = machine.mean
        machine.move(surprise, variance)
        if machine.count > _WELL_KNOWN:
            machine.mean -= _TAKEN_BACK * self.net_move
            self.net_move += machine.mean - before

    def note_observed(self, machine_id: str) -> list[str]:
        """Publish a term that has just moved. Return the machines whose speeds changed."""
        machine = self.terms[machine_id]
        machine.needs_check &= machine.streak != 0
        changed = [machine_id] * self._publish(machine_id)
        if machine.published > machine.checked_at + _SLOWDOWN:
            self._doubt_all_but(machine)
        if machine.kind is None:
            return changed
        kind = self.kinds.setdefault(machine.kind, Kind())
        self._make_example(kind, machine_id)
        if kind.untried:
            usual = median(self.terms[each].published for each in kind.examples)
            if abs(usual - kind.followed) > _KIND_MOVE:
                kind.followed = usual
                for each in kind.untried:
                    self._start_from_kind(self.terms[each])
                    self._publish(each)
                changed += kind.untried
        return changed

    def is_undeclared(self, machine_id: str) -> bool:
        term = self.terms.get(machine_id)
        return term is not None and term.declared is None and term.kind is None

    def set_terms(self, means: Mapping[str, float]) -> list[str]:
        """Replace the terms' means. Return the machines whose speeds changed."""
        for machine_id, mean in means.items():
            self.terms[machine_id].mean = mean
        return [machine_id for machine_id in means if self._publish(machine_id, exact=True)]

    def follow_the_median(self) -> list[str] | None:
        """Move `level`. Return the machines whose speeds changed, or None if it stays."""
        declared = [m.mean if m.count else self.level for m in self.terms.values() if m.has_hint]
        if not declared or abs(median_high(declared) - self.level) <= LEAST_MOVE:
            return None
        self.level = median_high(declared)
        return [machine_id for machine_id in self.terms if self._publish(machine_id)]

    def _declared_in(self, name: str | None) -> float | None:
        """Return the speed that the kind's first machine was declared with, if it has one."""
        kind = None if name is None else self.kinds.get(name)
        first = next(iter(kind.examples or kind.untried), None) if kind else None
        return None if first is None else self.terms[first].declared

    def _examples_for(self, machine: SpeedTerm) -> list[SpeedTerm]:
        kind = None if machine.kind is None else self.kinds.get(machine.kind)
        return [self.terms[each] for each in kind.examples] if kind else []

    def _start_from_kind(self, machine: SpeedTerm) -> None:
        if examples := self._examples_for(machine):
            published = median(e.published + _difference_of_bases(e, machine) for e in examples)
            machine.published = machine.best_published = machine.checked_at = clipped(published)

    def _make_example(self, kind: Kind, machine_id: str) -> None:
        kind.untried.pop(machine_id, None)
        kind.examples.pop(machine_id, None)
        kind.examples[machine_id] = None
        if len(kind.examples) > _EXAMPLES:
            del kind.examples[next(iter(kind.examples))]

    def _leave_kind(self, machine_id: str) -> None:
        term = self.terms.get(machine_id)
        if term and term.kind is not None and (kind := self.kinds.get(term.kind)):
            kind.examples.pop(machine_id, None)
            kind.untried.pop(machine_id, None)
            if not (kind.examples or kind.untried):
                del self.kinds[term.kind]

    def _doubt_all_but(self, winner: SpeedTerm) -> None:
        """Have the others tried, since a machine that seems faster would take all the work."""
        winner.checked_at = winner.published
        for machine_id, machine in self.terms.items():
            if machine is not winner:
                machine.needs_check = True
                self.in_doubt.add(machine_id)

    def _publish(self, machine_id: str, exact: bool = False) -> bool:
        machine = self.terms[machine_id]
        changed = machine.count > 0 and machine.publish(self.level, exact)
        machine.best_published = max(machine.best_published, machine.published)
        # What it has from its kind may not hold for it.
        is_untested = not machine.count and (not machine.has_hint or machine.published < 0)
        if machine.has_slowed or machine.needs_check or is_untested:
            self.in_doubt.add(machine_id)
        else:
            self.in_doubt.discard(machine_id)
        return changed


def _difference_of_bases(example: SpeedTerm, machine: SpeedTerm) -> float:
    """Return what turns one machine's term into another's. Declared speeds keep their ratio."""
    return 0.0 if example.has_hint and machine.has_hint else log(example.base / machine.base)
