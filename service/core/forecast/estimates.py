"""The run-time model: learns real workloads and speeds from completions.

In logarithms, a run time is the task's hint, plus its type's value at its size, plus its run's
offset, minus its machine's speed and its type's speed-up there. Each completion's surprise is
shared among these by how unsure the model is of each.

Hints and declared speeds stand until they are clearly wrong, so true ones are never disturbed. An
entry task that reads nothing, such as a download, takes the sum of its children's declared sizes.
"""

from collections.abc import Sequence
from functools import cache
from math import exp, inf, log, sqrt
from statistics import NormalDist, median_high

from service.core.events import PastTask, WorkloadEstimates
from service.core.forecast.run_times.accuracy import Accuracy
from service.core.forecast.run_times.cold_start import ColdStart
from service.core.forecast.run_times.completions import Completion, learn_from
from service.core.forecast.run_times.past_tasks import learn_past
from service.core.forecast.run_times.runs import (
    Run,
    TypeKey,
    WorkflowRuns,
    key_of,
    with_bounds,
)
from service.core.forecast.run_times.sizes import Curve
from service.core.forecast.run_times.speeds import Speeds
from service.core.forecast.run_times.speedups import Speedups
from service.core.forecast.run_times.task_types import (
    FIRST_NOISE,
    TypeTerm,
    first_between,
    published_value,
)
from service.core.forecast.run_times.terms import (
    Term,
    clipped,
)
from service.core.specs import MAX_WORKLOAD, MachineSpec, TaskSpec
from service.core.task import Prediction, Task

# The types seen longest ago are forgotten first.
MAX_TYPES = 10_000

# Variances before any evidence: of a hint, and of a workload that was not declared.
_HINT_VARIANCE, _UNKNOWN_VARIANCE = 0.5**2, 3.0**2
# The variance of a new type about the others, while none of its tasks has finished.
_NEW_TYPE_VARIANCE = 1.5**2
_LARGEST_SCATTER, _SCATTER_MEMORY = 2.0, 100
CAUTIOUS_SHARE = 0.9
# So that one absurdly short first report does not make all new types seem short for long.
_LEAST_OVERALL = -20.0
# A move of the level touches every type, so it waits for one completion for this many.
_TYPES_A_COMPLETION = 16
_LARGEST_SPREAD, _LARGEST_RESIDUAL = 2.0, 3.0
# How fast the pool, and each type, correct the width of their quantiles.
_POOL_STEP, _TYPE_STEP = 0.02, 0.05


class Estimates:
    def __init__(self, learning: bool = True) -> None:
        self.learning = learning
        # Goes up whenever `workload` would answer differently.
        self.revision = 0
        self.speeds = Speeds()
        self.speedups = Speedups()
        self.type_terms: dict[TypeKey, TypeTerm] = {}
        # Over all types, for a type that is new. By whether the task has a hint.
        self.overall_terms = {hinted: Term(0.0, 0.3**2, hinted) for hinted in (True, False)}
        self.accuracy = Accuracy()
        self.observation_count = 0
        self.mean_squared_surprise = 0.0
        self.cold_start = ColdStart()

    @property
    def scatter(self) -> float:
        """How far recent run times were from their estimates, as a deviation of logarithms."""
        return sqrt(self.mean_squared_surprise)

    def workload(self, task: Task, runs: WorkflowRuns | None = None) -> float:
        """Estimate a task's mean workload. With `runs`, its workflow's own tasks count too."""
        spec, guess = task.spec, task.guess
        hinted = spec.workload is not None
        run = runs.by_type.get((spec.type, hinted)) if runs else None
        value = run.published if run else 0.0
        if term := self.type_terms.get((spec.type, hinted)):
            value += term.published_value(term.size_of(task))
        elif self.overall_terms[hinted].count:
            value += self.overall_terms[hinted].published
        else:
            return _scaled(guess, value)
        return _scaled(guess if hinted else 1.0, value)

    def knows(self, spec: TaskSpec) -> bool:
        """Say whether the task has a hint, or a type of which a task without one has finished."""
        return spec.workload is not None or bool(spec.type and self.knows_type(spec.type))

    def knows_type(self, name: str) -> bool:
        return (name, False) in self.type_terms

    def cautious_workload(self, task: Task, runs: WorkflowRuns | None = None) -> float:
        """Return the 90th percentile of a task's workload, or infinity if nothing tells it."""
        return self.quantile(task, runs, CAUTIOUS_SHARE) if self.knows(task.spec) else inf

    def quantile(self, task: Task, runs: WorkflowRuns | None, share: float) -> float:
        """Return the workload that this share of such tasks stay within."""
        deviations = deviations_for(share)
        mean, term = self.workload(task, runs), self.type_terms.get(key := key_of(task.spec))
        if term is None:
            return mean * exp(deviations * sqrt(FIRST_NOISE))
        run = runs.by_type.get(key) if runs else None
        variance = term.noise + (term.between if not run or run.variance is None else run.variance)
        if not term.has_hint and not (run and run.count):
            variance += term.prior(term.size_of(task))[1]
        correction = self.accuracy.correction + term.accuracy.correction
        deviations *= max(0.2, 1 + correction / deviations_for(CAUTIOUS_SHARE))
        lift = term.lift - (term.run_lift if run and run.count else 0.0)
        return _scaled(mean, deviations * min(sqrt(variance), _LARGEST_SPREAD) - lift)

    def freeze_workloads(self) -> WorkloadEstimates:
        types, curves = [], []
        for key, term in self.type_terms.items():
            # No task of a new workflow has an inherited size.
            if term.published_curve and not term.sizes_are_inherited:
                types.append((*key, term.published + term.lift))
                curves.append((*key, term.lift, term.published_curve))
            else:
                types.append((*key, term.published_value(None)))
        overall = tuple((key, t.published) for key, t in self.overall_terms.items() if t.count)
        return WorkloadEstimates(self.revision, tuple(types), overall, tuple(curves))

    def residual(self, spec: TaskSpec, workload: float) -> float | None:
        """Return the logarithm of a measured workload over the median of a type without hints."""
        is_learned = spec.workload is None and spec.type is not None and workload > 0
        term = self.type_terms.get((spec.type, False)) if is_learned else None
        if term is None:
            return None
        return clipped(log(workload) - term.mean + self.speeds.level, _LARGEST_RESIDUAL)

    def term_to_try(self, spec: TaskSpec) -> TypeTerm | None:
        """Return the task's type if it may be tried on a kind now. A hint that holds is not."""
        term = self.type_terms.get((spec.type, spec.workload is not None)) if spec.type else None
        if term is None:
            return None
        if term.has_hint and not (term.published or spec.type in self.speedups.factors):
            return None
        # So trials become an ever smaller share of the type's tasks.
        return term if term.count >= 2 + term.trials**2 / 4 else None

    def only_kind_tried(self, spec: TaskSpec) -> str | None:
        """Return the kind on which a type without hints has run, if it has been on no other."""
        kinds = self.speedups.latest_kinds.get(spec.type or "", ())
        is_one = len(kinds) == 1 and spec.workload is None
        term = self.type_terms.get(key_of(spec)) if is_one else None
        return kinds[0] if term and not term.trials else None

    def note_placed(self, spec: TaskSpec, machine: MachineSpec) -> None:
        if not (self.learning and spec.type):
            return
        is_second = self.only_kind_tried(spec) not in (None, machine.kind_key)
        is_second = is_second and self.speeds.is_undeclared(machine.id)
        if machine.is_set_apart or is_second or self.speedups.factor(spec.type, machine) < 1:
            term = self.type_terms.get(key_of(spec))
            kind, finished = machine.kind_key, term.count if term else 0
            if term and self.speedups.is_due_a_trial(spec.type, kind, finished):
                term.trials += 1
            self.speedups.note_placed(spec.type, kind, finished)

    def predict(self, task: Task, runs: WorkflowRuns, speed: float) -> Prediction | None:
        """Return what to compare the task's run time with, if it runs at that speed."""
        if not (self.learning and self.knows(task.spec)):
            return None
        seconds = task.workload / speed, self.cautious_workload(task, runs) / speed
        term = self.type_terms.get(key := key_of(task.spec))
        if term and term.between:
            run = runs.by_type.get(key) or Run()
            return Prediction(*seconds, *term.expect(term.size_of(task), run))
        return Prediction(*seconds)

    def observe(
        self, task: Task, machine: MachineSpec, seconds: float, runs: WorkflowRuns | None = None
    ) -> list[str]:
        """Learn from a task that ran to its end. Return the machines whose speeds changed."""
        spec = task.spec
        if not (self.learning and seconds > 0 and spec.workload != 0):
            return []
        speed, key = self.speeds.term_to_observe(machine.id), key_of(spec)
        hint = log(spec.workload) if spec.workload else 0.0
        value = log(seconds) + log(speed.base) + speed.mean - hint
        term = self._type_term(key, first_value=value)
        term.choose_sizes(task)
        if task.predicted and task.predicted.mean > 0:
            self.accuracy.add(seconds, task.predicted, _POOL_STEP)
            term.accuracy.add(seconds, task.predicted, _TYPE_STEP)
        run, siblings = Run(), runs.task_counts[key] if runs else 1
        if runs and spec.type is not None and siblings > 1:
            run = runs.by_type.setdefault(key, run)
        completion = Completion(task, machine, value, term, speed, run, siblings)
        surprise, found_a_change = learn_from(completion, self.speeds, self.speedups)
        if found_a_change or self.speedups.factors:
            self.cold_start.end()  # Its fit would average these away.
        squared = min(abs(surprise), _LARGEST_SCATTER) ** 2
        self.mean_squared_surprise += (squared - self.mean_squared_surprise) / _SCATTER_MEMORY
        changed = self._fit_cold_start(task, machine.id, seconds)
        self.observation_count += 1
        self._publish_type(term, term.size_of(task), hint)
        return changed + self._keep_level() + self.speeds.note_observed(machine.id)

    def teach(self, tasks: Sequence[PastTask]) -> None:
        """Learn new types from tasks that ran elsewhere, on a machine like the median one."""
        speeds = [*map(self.speeds.of, self.speeds.terms)] or [1.0]
        log_speed = log(median_high(speeds)) + self.speeds.level
        by_type: dict[str, list[PastTask]] = {}
        for task in tasks:
            by_type.setdefault(task[0], []).append(task)
        for name, own in by_type.items():
            term = self._type_term((name, False), first_value=log(own[0][1]) + log_speed)
            learn_past(term, own, log_speed)
            term.publish_all(self.speeds.level, None, exact=True)
            self._publish_type(term, None, hint=0.0)
        # Its fit would replace these with the first few live tasks.
        self.cold_start.end()
        self.observation_count += len(tasks)
        self.revision += 1

    def update_run(
        self, runs: WorkflowRuns, key: TypeKey, count: int, running: Sequence[tuple[Task, float]]
    ) -> None:
        """Publish a run's offset, from its finished tasks and from the work that others have done.

        Each running task comes with the workload that it has got through.
        """
        run, term, hinted = runs.by_type.get(key), self.type_terms.get(key), key[1]
        if run:
            run.running = count
        # A hint that has held stands while its tasks run, since their reports may only be late.
        is_doubted = (term and term.between) or (run and run.published)
        if hinted and not (is_doubted or (running and term and term.published)):
            return
        run = run or Run(running=count)
        offset, variance = 0.0, 0.0 if hinted else _NEW_TYPE_VARIANCE
        noise, lift = FIRST_NOISE, 0.0
        if term:
            offset, variance = term.published_offset_of(run, self.speeds.level)
            noise, lift = term.noise, term.lift
        means = [(done, self.workload(task)) for task, done in running]
        bounds = [log(done) - log(mean) + lift for done, mean in means if mean > 0]
        raised, variance = with_bounds(offset, variance, bounds, noise, run.count)
        run.raised_by, offset = raised - offset if term else 0.0, raised
        if term and run.count:
            offset -= term.run_lift
        if run.publish(clipped(offset), variance, hinted):
            runs.by_type[key] = run
            runs.revision += 1

    def _fit_cold_start(self, task: Task, machine_id: str, seconds: float) -> list[str]:
        """Fit all terms anew, during a cold start. Return the machines whose speeds changed."""
        has_all_so_far = len(self.cold_start.timings) == self.observation_count
        if not (has_all_so_far and self.cold_start.add(task, machine_id, seconds, self.speeds)):
            return []
        fit = self.cold_start.fit(self.speeds, self.type_terms)
        for name, shift in fit.type_shifts.items():
            term = self.type_terms[name, False]
            term.shift(shift)
            self.revision += term.publish_all(self.speeds.level, None, exact=True)
        return self.speeds.set_terms(fit.machine_terms)

    def _type_term(self, key: TypeKey, first_value: float) -> TypeTerm:
        term = self.type_terms.pop(key, None)
        if term is None and key[1]:
            overall = self.overall_terms[True]
            mean = overall.mean if overall.count else self.speeds.level
            term = TypeTerm(mean, _HINT_VARIANCE, True)
        elif term is None:
            term = TypeTerm(first_value, _UNKNOWN_VARIANCE, False, between=first_between(key))
        self.type_terms[key] = term
        if len(self.type_terms) > MAX_TYPES:
            del self.type_terms[next(iter(self.type_terms))]
        return term

    def _publish_type(self, term: TypeTerm, size: float | None, hint: float) -> None:
        level, hinted = self.speeds.level, term.has_hint
        changed = term.publish_all(level, size, exact=term.count == 1)
        for key, value in ((hinted, term.mean), (False, term.mean + hint))[: 1 + hinted]:
            overall = self.overall_terms[key]
            overall.follow(max(value, _LEAST_OVERALL))
            # A pool whose tasks all have hints must not be re-measured for the sake of none.
            changed |= overall.publish(level, exact=overall.count == 1) and key == hinted
        self.revision += changed or (term.count == 1 and not hinted)

    def _keep_level(self) -> list[str]:
        """Now and then, follow the median machine. Return the machines whose speeds changed."""
        speeds = self.speeds
        period = max(len(speeds.terms), len(self.type_terms) // _TYPES_A_COMPLETION)
        if self.observation_count % period:
            return []
        if (changed := speeds.follow_the_median()) is None:
            return []
        for term in self.type_terms.values():
            self.revision += term.publish_all(speeds.level, None)
        for overall in self.overall_terms.values():
            self.revision += overall.count > 0 and overall.publish(speeds.level)
        return changed


class WorkflowEstimates:
    """The estimates as one workflow sees them, with the offsets of its own runs."""

    __slots__ = ("_estimates", "_runs", "revision")

    def __init__(self, estimates: Estimates, runs: WorkflowRuns) -> None:
        self._estimates, self._runs = estimates, runs
        self.revision = estimates.revision + runs.revision

    def workload(self, task: Task) -> float:
        return self._estimates.workload(task, self._runs)


class FrozenWorkloads:
    """Answers as `Estimates.workload` did at one moment. Any thread may use it."""

    def __init__(self, frozen: WorkloadEstimates) -> None:
        self.revision = frozen.revision
        self._values = {(name, hinted): value for name, hinted, value in frozen.types}
        self._overall = dict(frozen.overall)
        self._curves = {
            (name, h): (Curve.of(curve), lift) for name, h, lift, curve in frozen.curves
        }

    def workload(self, task: Task) -> float:
        key = _, hinted = key_of(task.spec)
        value = self._values.get(key, self._overall.get(hinted))
        if value is None:
            return task.guess
        if key in self._curves:
            value = published_value(value, *self._curves[key], task.log_size)
        return _scaled(task.guess if hinted else 1.0, value)


@cache
def deviations_for(share: float) -> float:
    """Return the standard normal distribution's quantile, to two places."""
    return round(NormalDist().inv_cdf(share), 2)


def _scaled(workload: float, log_factor: float) -> float:
    if not log_factor:
        return workload
    return min(workload * exp(clipped(log_factor)), MAX_WORKLOAD)
