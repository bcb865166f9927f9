"""What one completion teaches: shares its surprise among its type, its run and its machine."""

from math import log, sqrt
from typing import NamedTuple

from service.core.forecast.run_times.runs import Run
from service.core.forecast.run_times.speeds import Speeds, SpeedTerm
from service.core.forecast.run_times.speedups import Sample, Speedups
from service.core.forecast.run_times.task_types import TypeTerm
from service.core.forecast.run_times.terms import CLIP, SURPRISE, Term, clipped
from service.core.specs import MachineSpec
from service.core.task import Task

# This many surprises in a row, all one way, mean a change. Tasks without hints can all be long or
# short for a reason of their own, so it takes more of them to overrule a declared speed.
_STREAK, _LONG_STREAK = 3, 5
# So it does to change any other speed, if their variance is above this.
_WIDE_SCATTER = 0.2**2
# A change is taken to be at most this many times the streak's least surprise. Tasks without
# hints move a speed away from the declared one by at most this much at once.
_LARGEST_JUMP, _LARGEST_GUESSED_JUMP = 1.25, log(2)
# Up to this many tasks of one run say no more about a declared speed than one of them does.
_MOST_ALIKE = 4
# A type's scatter is only assumed until this many of its tasks have finished.
_PROVEN = 5
# A prediction is out of date once its variance is this many times today's.
_OUTDATED = 4.0
# A type's runs differ widely if their variance is this many times that of tasks within a run.
_RUNS_DIFFER = 2.0


class Completion(NamedTuple):
    task: Task
    machine: MachineSpec
    # The logarithm of its workload, or of that over its hint, going by the machine's term.
    value: float
    term: TypeTerm
    speed: SpeedTerm
    run: Run
    # How many tasks the run has.
    siblings: int


class Update(NamedTuple):
    # It is above zero if the task was slow.
    surprise: float
    # Whether the type or the machine is now taken to have changed.
    found_a_change: bool


def learn_from(completion: Completion, speeds: Speeds, speedups: Speedups) -> Update:
    """Take one Kalman step."""
    task, _, value, term, speed, run, siblings = completion
    size = term.size_of(task)
    effect = _learn_speedup(completion, size, speeds, speedups)
    expected, doubt = term.expect(size, run)
    # A run's short tasks finish first and lower its estimate, which would make the machines of the
    # others seem slow. So a machine is judged by what was expected when the task was placed.
    placed, placed_doubt = expected, doubt
    predicted, most_doubt = task.predicted, _OUTDATED * (doubt + term.noise) - term.noise
    if predicted and predicted.value is not None and predicted.doubt <= most_doubt:
        placed, placed_doubt = predicted.value, predicted.doubt
    whole = surprise = value + effect - expected
    spread = sqrt(doubt + speed.variance + term.noise)
    changed = None
    # Tasks that ran side by side finish in order of length, so their surprises come in streaks.
    if not term.between or run.is_fresh_evidence(task, surprise / spread):
        changed = _what_changed(term, speed, surprise if abs(surprise) > SURPRISE * spread else 0.0)
    if changed:
        surprise = clipped(surprise, _LARGEST_JUMP * changed.least_surprise)
    if changed is speed:
        if speed.has_hint and not term.has_hint:
            back = abs(speed.published) if surprise * speed.published > 0 else 0.0
            surprise = clipped(surprise, back + _LARGEST_GUESSED_JUMP)
        speed.variance += surprise**2
    elif changed is term or run.note_outlier(surprise / spread, siblings):
        run.count = run.sized = 0
        doubt += surprise**2
        if changed is term:
            term.note_change(surprise)
    else:
        surprise = clipped(surprise, CLIP * spread)

    total, machine_variance = doubt + speed.variance + term.noise, speed.variance
    if changed or not term.between:
        speed.move(-surprise, total)
    elif speeds.count_like(speed) == 1 and (effect or _is_confounded(completion, speedups)):
        speed.count += 1
    else:
        _move_machine(completion, speeds, value + effect - placed, placed_doubt)
    term.learn(expected + surprise, size, run, siblings, machine_variance)
    term.learn_scatter(surprise, total)
    return Update(whole, changed is not None)


def _learn_speedup(
    completion: Completion, size: float | None, speeds: Speeds, speedups: Speedups
) -> float:
    """Compare the type on this kind with others. Return its effect here, as a logarithm."""
    task, machine, value, term, speed, run, _ = completion
    if not task.spec.type:
        return 0.0
    if size is not None or term.curve is None:
        usual, at_size = term.at_first_size(), term.prior(size)[0]
        kind_term, spread = speeds.term_of_kind(speed), sqrt(term.noise + term.between)
        time = value - (at_size - usual) - kind_term
        machines, runs_differ = speeds.count_like(speed), term.between > _RUNS_DIFFER * term.noise
        sample = Sample(
            task,
            time,
            kind_term,
            usual,
            spread,
            machines,
            runs_differ,
            speed.has_hint and speed.has_slowed,
            machine.is_set_apart,
        )
        if pair := speedups.observe(task.spec.type, machine.kind_key, sample):
            term.start_again(pair.workload - usual, pair.variance)
            run.count = run.sized = 0
            # The machine has taken part of the effect for its own, and other types must undo that.
            speed.variance += pair.variance
    return log(speedups.factor(task.spec.type, machine))


def _is_confounded(completion: Completion, speedups: Speedups) -> bool:
    """Say whether nothing tells type and machine apart: no hint, no speed, and no other kind."""
    task, _, _, term, speed, *_ = completion
    if term.has_hint or speed.has_hint or not speed.count or term.count < 2:
        return False
    return len(speedups.latest_kinds.get(task.spec.type or "", ())) < 2


def _move_machine(completion: Completion, speeds: Speeds, surprise: float, doubt: float) -> None:
    """Move a machine's term for a task whose siblings share part of its surprise."""
    speed, own = completion.speed, doubt + completion.term.noise
    limit = CLIP * sqrt(own + speed.variance)
    alike = min(completion.machine.slots, completion.siblings, _MOST_ALIKE) if speed.has_hint else 1
    if _is_unproven(completion.term, speed):
        alike = _MOST_ALIKE
    if alike > 1 and abs(surprise) > limit and surprise * speed.published <= 0:
        # More likely the run is unusual. If the machine has changed, a streak will tell.
        surprise = 0.0
    speeds.move_against_the_others(speed, -clipped(surprise, limit), alike * own + speed.variance)


def _what_changed(task_type: TypeTerm, machine: SpeedTerm, surprise: float) -> Term | None:
    """Count a surprise, above zero if the task was slow. Return the term that has changed."""
    if not _is_unproven(task_type, machine):
        machine.note_surprise(surprise, task_type)
    task_type.note_surprise(surprise, machine)
    is_wide = not task_type.has_hint and task_type.noise + task_type.between > _WIDE_SCATTER
    is_against = _is_against_a_declared_speed(task_type, machine, surprise)
    needed = _LONG_STREAK if is_against or (is_wide and not machine.has_hint) else _STREAK
    # Every task since the type's first has surprised, so that one was off.
    is_all_wrong = not task_type.has_hint and abs(task_type.streak) >= task_type.count - 1
    # A machine that surprises with every type has changed, as has a type that does so everywhere.
    changed: Term
    has_streak = abs(machine.streak) >= needed and machine.streak * surprise > 0
    if has_streak and machine.streak_partner is None:
        changed = machine
    elif abs(task_type.streak) >= _STREAK and (task_type.streak_partner is None or is_all_wrong):
        changed = task_type
    elif has_streak:
        # It could be either. Blame the one for which a mistake sends work elsewhere, and shows.
        is_machine = surprise > 0 or machine.published < machine.best_published
        changed = machine if is_machine else task_type
    else:
        return None
    task_type.streak = machine.streak = 0
    return changed


def _is_against_a_declared_speed(term: TypeTerm, speed: SpeedTerm, surprise: float) -> bool:
    """Say whether a task without a hint would move a speed further from the declared one."""
    return speed.has_hint and not term.has_hint and surprise * speed.published <= 0


def _is_unproven(term: TypeTerm, speed: SpeedTerm) -> bool:
    """Say whether a type without hints is too new to say much against a declared speed."""
    return speed.has_hint and not term.has_hint and term.count < _PROVEN
