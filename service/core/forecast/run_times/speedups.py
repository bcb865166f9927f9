"""How much faster one type runs on one kind of machine than that machine's speed says.

There is no such effect until it stands out from the noise, from the same type on other kinds, and
from other types on the same kind.

A machine without a `kind` is a kind of its own.
"""

from math import exp, inf, log, sqrt
from statistics import median
from typing import NamedTuple

from msgspec import Struct

from service.core.forecast.run_times.terms import SURPRISE, clipped
from service.core.specs import MachineSpec
from service.core.task import Task

# The pairs seen longest ago are forgotten first.
MAX_PAIRS = 20_000
# How many samples a pair keeps, and how many tasks of one workflow in a row make one sample.
_WINDOW, _TASKS_A_SAMPLE = 9, 8
# A type is compared on this many kinds, and a kind by this many types: the latest to finish.
_COMPARED = 5
_LEAST_EFFECT, _LARGEST_EFFECT = log(1.2), log(1000)
# A type's long and short tasks tend to go to the same machines in every workflow, which looks like
# an effect. So between machines that declare no difference, an effect must be this large.
_LEAST_UNDECLARED_EFFECT = log(2)
# In standard errors: for an effect to be published, and to stay so.
_TO_PUBLISH, _TO_KEEP = 3.5, 1.5
# The type's own scatter counts as this many samples of a pair's.
_PRIOR_WEIGHT = 2
# A pair is tried again after this many of the type's tasks have finished elsewhere.
_STALE = 200
_TRIALS_TO_CONFIRM = 4
_CHANGE_OF_SPEED = 0.5


class Sample(NamedTuple):
    """One finished task. The numbers are logarithms."""

    task: Task
    # Its run time, less its hint and the effect of its size. That plus `kind_term` is a workload.
    time: float
    kind_term: float
    # The workload that the type's own estimate stands for, and the scatter about it.
    expected: float
    spread: float
    # About how many machines the kind has.
    machines: int
    # Whether the type's runs differ so much that only tasks of one workflow can be compared.
    runs_differ: bool
    # Whether its machine is well below its declared speed.
    has_slowed: bool
    # Whether its machine declares a kind, a label or a resource.
    is_set_apart: bool


class Pair(Struct, gc=False):
    """A type on a kind."""

    # The latest times, oldest first. Tasks that may share a cause are averaged into one.
    times: tuple[float, ...] = ()
    # Of the last of them: how many tasks it has, their workflow, and when the first finished.
    averaged: int = 0
    workflow_id: str = ""
    finished_at: float = -inf
    # The kind's latest term, the workload that their median then stands for, and their variance.
    kind_term: float = 0.0
    workload: float = 0.0
    variance: float = 0.0
    machines: int = 1
    has_slowed: bool = False
    # How much faster that is than the type's usual kind. None until there is another kind.
    contrast: float | None = None
    # How many of the type's tasks had finished when this kind last got one.
    tried_at: int = 0
    # Whether the kind seems fast, and no other task has been placed here since it did.
    is_promising: bool = False
    is_set_apart: bool = False

    def add(self, sample: Sample) -> None:
        # Times from before a change of the kind's speed do not go with its new term.
        has_changed = abs(sample.kind_term - self.kind_term) > _CHANGE_OF_SPEED
        task, times = sample.task, () if has_changed else self.times
        is_alike = task.workflow_id == self.workflow_id and self.averaged < _TASKS_A_SAMPLE
        if times and (is_alike or task.start < self.finished_at):
            self.averaged += 1
            times = (*times[:-1], times[-1] + (sample.time - times[-1]) / self.averaged)
        else:
            times = (*times[1 - _WINDOW :], sample.time)
            self.averaged, self.workflow_id, self.finished_at = 1, task.workflow_id, task.finish
        # Of two in the middle, the one nearer to what was expected counts, and so no outlier does.
        ordered, limit = sorted(times), SURPRISE * sample.spread
        low, high = ordered[(len(times) - 1) // 2], ordered[len(times) // 2]
        middle = min(max(sample.expected - sample.kind_term, low), high)
        squares = 0.0 if ordered[0] == ordered[-1] else _clipped_squares(times, middle, limit)
        self.times, self.machines, self.has_slowed = times, sample.machines, sample.has_slowed
        self.is_set_apart = sample.is_set_apart
        self.kind_term, self.workload = sample.kind_term, middle + sample.kind_term
        prior = _PRIOR_WEIGHT * sample.spread**2
        self.variance = (prior + squares) / (_PRIOR_WEIGHT + len(times) - 1)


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

    def slow_kinds(self, task_type: str | None) -> list[str]:
        factors = self.factors.get(task_type or "")
        return [kind for kind, factor in factors.items() if factor < 1] if factors else []

    def is_due_a_trial(self, task_type: str, kind: str, finished: int) -> bool:
        pair = self.pairs.get((task_type, kind))
        return pair is None or pair.is_promising or finished - pair.tried_at >= _STALE

    def has_been_judged(self, task_type: str, kind: str) -> bool:
        """Say whether the type has been tried on the kind, and nothing is left to confirm."""
        pair = self.pairs.get((task_type, kind))
        return pair is not None and not pair.is_promising

    def note_placed(self, task_type: str, kind: str, finished: int) -> None:
        pair = self._pair(task_type, kind)
        pair.tried_at, pair.is_promising = finished, False

    def observe(self, task_type: str, kind: str, sample: Sample) -> Pair | None:
        """Take in a task. If that reveals a new effect, return the type's pair that has none."""
        own = self._pair(task_type, kind)
        own.add(sample)
        _put_first(self.latest_kinds, task_type, kind)
        _put_first(self.latest_types, kind, task_type)
        pairs = {each: self.pairs[task_type, each] for each in self.latest_kinds[task_type]}
        if len(pairs) == 1:
            return None
        usual, found = _usual([*pairs.values()]), False
        for each, pair in pairs.items():
            pair.contrast = usual.workload - pair.workload
            if abs(pair.contrast) >= _LEAST_EFFECT or task_type in self.factors:
                found |= self._judge(task_type, each, pair, usual, sample.runs_differ)
        is_open = (
            kind not in self.factors.get(task_type, ()) and len(own.times) < _TRIALS_TO_CONFIRM
        )
        others = min(pair.workload for pair in pairs.values() if pair is not own)
        own.is_promising = is_open and others - own.workload > max(sample.spread, _LEAST_EFFECT)
        return usual if found else None

    def _judge(self, task_type: str, kind: str, pair: Pair, usual: Pair, runs_differ: bool) -> bool:
        """Publish or withdraw a pair's effect. Say whether it is new."""
        effect, had_one = usual.workload - pair.workload, kind in self.factors.get(task_type, ())
        error = sqrt(pair.variance / len(pair.times) + usual.variance / len(usual.times))
        is_declared = pair.is_set_apart or usual.is_set_apart
        least = _LEAST_EFFECT if is_declared else _LEAST_UNDECLARED_EFFECT
        least = max(least, error * (_TO_KEEP if had_one else _TO_PUBLISH))
        has_one = abs(effect) >= least
        if has_one and pair.workflow_id == usual.workflow_id:
            within_the_run = usual.times[-1] + usual.kind_term - pair.times[-1] - pair.kind_term
            has_one = within_the_run / effect > 0.5
        elif runs_differ:
            return False
        if has_one and not had_one:
            # On a machine that had slowed, fast tasks more likely mean that it has recovered.
            is_recovery = effect > 0 and pair.has_slowed and len(pair.times) < _WINDOW
            is_confirmed = min(len(pair.times), len(usual.times)) > 1 and not is_recovery
            has_one = is_confirmed and self._is_particular(task_type, kind, effect, least)
        self._publish(task_type, kind, clipped(effect, _LARGEST_EFFECT) if has_one else 0.0)
        return has_one and not had_one

    def _is_particular(self, task_type: str, kind: str, effect: float, least: float) -> bool:
        """Say whether other types on the kind lack an effect, which is else the machine's own."""
        shares, kind_term = [], self.pairs[task_type, kind].kind_term
        for each in self.latest_types.get(kind, ()):
            other = self.pairs[each, kind]
            is_current = abs(other.kind_term - kind_term) <= _CHANGE_OF_SPEED
            if each != task_type and is_current and other.contrast is not None:
                is_explained = kind in self.factors.get(each, ())
                # By one and the same term, or a move of the kind's speed would pass for an effect.
                contrast = other.contrast + other.kind_term - kind_term
                shares.append(1.0 if is_explained else 1 - contrast / effect)
        return bool(shares) and median(shares) >= max(0.5, 0.8 * least / abs(effect))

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


def _usual(pairs: list[Pair]) -> Pair:
    """Return the pair of the median machine, and the slower of two."""
    pairs.sort(key=lambda pair: -pair.workload)
    left = sum([pair.machines for pair in pairs]) / 2
    for pair in pairs:
        if (left := left - pair.machines) <= 0:
            break
    return pair


def _clipped_squares(values: tuple[float, ...], middle: float, limit: float) -> float:
    return sum([min(abs(value - middle), limit) ** 2 for value in values])


def _put_first(latest: dict[str, tuple[str, ...]], key: str, name: str) -> None:
    names = latest.get(key, ())
    if not names or names[0] != name:
        latest[key] = (name, *[each for each in names if each != name])[:_COMPARED]


def _remove(latest: dict[str, tuple[str, ...]], key: str, name: str) -> None:
    if names := tuple([each for each in latest.pop(key, ()) if each != name]):
        latest[key] = names
