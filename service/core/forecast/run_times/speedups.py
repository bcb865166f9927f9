"""How much faster one type runs on one kind of machine than that machine's speed says.

There is no such effect until it stands out from the noise, from the same type on other kinds, and
from another type on the same kind.
"""

from math import exp, inf, log, sqrt
from statistics import median

from msgspec import Struct

from service.core.forecast.run_times.terms import SURPRISE, clipped
from service.core.specs import MachineSpec
from service.core.task import Task

# The pairs seen longest ago are forgotten first.
MAX_PAIRS = 20_000
_WINDOW, _COMPARED = 9, 5
_LEAST_EFFECT, _LARGEST_EFFECT = log(1.2), log(1000)
# In standard errors: for an effect to be published, and to stay so.
_TO_PUBLISH, _TO_KEEP = 3.5, 1.5
# The type's own scatter counts as this many observations of a pair's.
_PRIOR_WEIGHT = 2
# A pair is tried again after this many of the type's tasks have finished elsewhere.
_STALE = 200
_TRIALS_TO_CONFIRM = 4


class Pair(Struct, gc=False):
    """A type on a kind."""

    # The terms that the kind would need for the latest tasks to be as expected, oldest first.
    seen: tuple[float, ...] = ()
    # Their median, less the term that the kind had.
    excess: float = 0.0
    # That, less the same type's on other kinds. None while it has run on no other.
    contrast: float | None = None
    # How many of the type's tasks had finished when this kind last got one.
    tried_at: int = 0
    # Whether the latest task was surprisingly fast, and no other has been placed here since.
    is_promising: bool = False
    # How many tasks the last of `seen` is the mean of, and when the first of them finished.
    side_by_side: int = 0
    finished_at: float = -inf

    def add(self, seen: float, task: Task) -> None:
        """Note a task. Those that ran side by side may share a cause, and count as one."""
        if self.seen and task.start < self.finished_at:
            self.side_by_side += 1
            last = self.seen[-1]
            self.seen = (*self.seen[:-1], last + (seen - last) / self.side_by_side)
        else:
            self.seen = (*self.seen[1 - _WINDOW :], seen)
            self.side_by_side, self.finished_at = 1, task.finish


class Speedups:
    def __init__(self) -> None:
        self.pairs: dict[tuple[str, str], Pair] = {}
        # The published effects, as factors, by type and kind.
        self.factors: dict[str, dict[str, float]] = {}
        # The kinds that each type finished on last, and the reverse. The latest comes first.
        self.latest_kinds: dict[str, tuple[str, ...]] = {}
        self.latest_types: dict[str, tuple[str, ...]] = {}

    def factor(self, task_type: str | None, machine: MachineSpec) -> float:
        factors = self.factors.get(task_type or "")
        return factors.get(machine.kind_key, 1.0) if factors else 1.0

    def is_due_a_trial(self, task_type: str, kind: str, finished: int) -> bool:
        pair = self.pairs.get((task_type, kind))
        return pair is None or pair.is_promising or finished - pair.tried_at >= _STALE

    def note_placed(self, task_type: str, kind: str, finished: int) -> None:
        pair = self._pair(task_type, kind)
        pair.tried_at, pair.is_promising = finished, False

    def observe(self, task: Task, kind: str, seen: float, usual: float, spread: float) -> float:
        """Take in a task, and return the effect that now stands, as a logarithm.

        `usual` is the kind's term, and `seen` the term that this task asks for, give or take
        `spread`.
        """
        pair = self._pair(task_type := task.spec.type or "", kind)
        pair.add(seen, task)
        middle = _middle(pair.seen, usual)
        pair.excess = middle - usual
        is_repeat = _put_first(self.latest_kinds, task_type, kind)
        _put_first(self.latest_types, kind, task_type)
        factors = self.factors.get(task_type, {})
        old = log(factors.get(kind, 1.0))
        is_new = not old and len(pair.seen) < _TRIALS_TO_CONFIRM
        pair.is_promising = is_new and seen - usual > max(spread, _LEAST_EFFECT)
        # An effect is measured against other kinds, so it moves only when they have had a task.
        # And the machine may have changed since the earlier tasks ran.
        is_unclear = (old and is_repeat) or abs(seen - usual - old) < abs(seen - middle) - spread
        if is_unclear:
            return old
        if not old and abs(pair.excess) <= _LEAST_EFFECT / 2 and spread <= _LEAST_EFFECT:
            pair.contrast = 0.0
            return old
        others = [
            other
            for each in self.latest_kinds[task_type][1:]
            if each not in factors and (other := self.pairs.get((task_type, each))) and other.seen
        ]
        if not others:
            return old
        pair.contrast = effect = pair.excess - median(other.excess for other in others)
        variance = _variance(pair.seen, middle, spread)
        error = sqrt(variance * (1 / len(pair.seen) + 1 / sum(len(each.seen) for each in others)))
        least = max(_LEAST_EFFECT, error * (_TO_KEEP if old else _TO_PUBLISH))
        stands_out = len(pair.seen) > 1 and abs(effect) >= least
        if not (stands_out and (old or self._is_particular(kind, middle, effect, least))):
            effect = 0.0
        self._publish(task_type, kind, effect := clipped(effect, _LARGEST_EFFECT))
        return effect

    def _is_particular(self, kind: str, middle: float, effect: float, least: float) -> bool:
        """Say whether other types on the kind lack an effect, which is else the machine's own."""
        pairs = (self.pairs.get((each, kind)) for each in self.latest_types[kind][1:])
        others = [other for other in pairs if other and other.seen]
        differences = [effect - each.contrast for each in others if each.contrast is not None]
        differences = differences or [middle - _middle(each.seen, middle) for each in others]
        return bool(others) and median(differences) / effect >= max(0.5, 0.8 * least / abs(effect))

    def _pair(self, task_type: str, kind: str) -> Pair:
        pair = self.pairs[task_type, kind] = self.pairs.pop((task_type, kind), Pair())
        if len(self.pairs) > MAX_PAIRS:
            old_type, old_kind = next(iter(self.pairs))
            del self.pairs[old_type, old_kind]
            self._publish(old_type, old_kind, 0.0)
            _remove(self.latest_kinds, old_type, old_kind)
            _remove(self.latest_types, old_kind, old_type)
        return pair

    def _publish(self, task_type: str, kind: str, effect: float) -> None:
        if effect:
            self.factors.setdefault(task_type, {})[kind] = exp(effect)
        elif (factors := self.factors.get(task_type)) and factors.pop(kind, None) and not factors:
            del self.factors[task_type]


def _middle(values: tuple[float, ...], usual: float) -> float:
    """Return the median. Of two, it is the one nearer to `usual`, so no outlier decides it."""
    ordered = sorted(values)
    low, high = ordered[(len(ordered) - 1) // 2], ordered[len(ordered) // 2]
    return min(max(usual, low), high)


def _variance(values: tuple[float, ...], middle: float, spread: float) -> float:
    squares = sum(min(abs(value - middle), SURPRISE * spread) ** 2 for value in values)
    return (_PRIOR_WEIGHT * spread**2 + squares) / (_PRIOR_WEIGHT + len(values) - 1)


def _put_first(latest: dict[str, tuple[str, ...]], key: str, name: str) -> bool:
    """Put a name at the front of a short list. Say whether it was there already."""
    names = latest.get(key, ())
    if names and names[0] == name:
        return True
    latest[key] = (name, *[each for each in names if each != name])[:_COMPARED]
    return False


def _remove(latest: dict[str, tuple[str, ...]], key: str, name: str) -> None:
    if names := tuple([each for each in latest.pop(key, ()) if each != name]):
        latest[key] = names
