"""Evolution strategies for the teacher, with antithetic perturbations on a shared stream."""

from concurrent.futures import Executor
from dataclasses import replace
from functools import cache
from math import ceil

import numpy as np
from msgspec import structs

from service.core.dag import Dag
from service.learning.fast_simulator.runs import mean_flowtime, queued
from service.learning.fast_simulator.world import World
from service.learning.offline.checkpoints import Checkpoint
from service.learning.offline.training_run import ProgressReport, Stage, TrainingRun
from service.policies.arrays import Floats
from service.policies.baselines.teacher import QUIET_LOAD, Rates, TeacherWeights
from service.policies.features.candidate_features import NAMES
from service.simulation.scenario import Scenario

_PERTURBATION = 0.2
_CHANGES_PER_STREAM = 4
_STARTING_STREAMS = 16
# A relative difference in flowtime beyond about this counts no more, so overload cannot dominate.
_DECISIVE_DIFFERENCE = 0.03
_SLIGHT_DIFFERENCE = 0.001
# The search for quiet pools gets this share of the generations.
_QUIET_SHARE = 0.4


def search_teacher(run: TrainingRun, executor: Executor, report: ProgressReport) -> TeacherWeights:
    busy = _search(run, False, executor, report)
    return TeacherWeights(_search(run, True, executor, report), busy)


def features_under(teacher: TeacherWeights, scenario: Scenario) -> Floats:
    """Return the features of the teacher's own decisions, as [decision, candidate, feature]."""
    world = World.of(with_one_slot_tasks(scenario))
    record = np.zeros(
        (scenario.task_count, world.machines["band"].max() + 1, len(NAMES)), np.float32
    )
    queued(world, teacher, record)
    return record


def with_one_slot_tasks(scenario: Scenario) -> Scenario:
    """Give every task one slot and no resources, which is all that the compiled queues can hold.

    Arrivals come faster to keep the slots as busy. The members still learn on the real needs.
    """
    dags = {arrival.dag for arrival in scenario.arrivals}
    if not any(spec.slots > 1 or spec.resources for dag in dags for spec in dag.specs):
        return scenario

    @cache
    def narrowed(dag: Dag) -> Dag:
        return Dag(structs.replace(spec, slots=1, resources=()) for spec in dag.specs)

    held = {dag: np.dot([spec.slots for spec in dag.specs], dag.workloads) for dag in dags}
    work = sum(arrival.dag.total_work for arrival in scenario.arrivals)
    pace = float(work / sum(held[arrival.dag] for arrival in scenario.arrivals)) if work else 1.0
    arrivals = [
        a.moved_to(a.time * pace)._replace(dag=narrowed(a.dag), truth=a.truth and narrowed(a.truth))
        for a in scenario.arrivals
    ]
    return replace(scenario, arrivals=arrivals)


def _search(run: TrainingRun, quiet: bool, executor: Executor, report: ProgressReport) -> Rates:
    settings, regime = run.profile.training, "quiet" if quiet else "busy"
    path, stage = run.work_dir / f"teacher-{regime}.safetensors", f"teacher for {regime} pools"
    if path.exists():
        groups, notes = Checkpoint.load(path)
        rates, done = Rates.from_weights(groups["rates"]), notes["generations"]
    else:
        rates, done = executor.submit(_first_rates, run).result(), 0
    total = ceil(settings.teacher_generations * (_QUIET_SHARE if quiet else 1))
    for generation in range(done, total):
        report(stage, generation, total)
        futures = [
            executor.submit(_probe, run, rates, quiet, generation, number)
            for number in range(settings.teacher_streams)
        ]
        changes, gains = map(np.concatenate, zip(*(f.result() for f in futures), strict=True))
        step = settings.teacher_step * (1 - generation / total) / (np.linalg.norm(gains) + 1e-9)
        rates = rates.shifted(step * gains @ changes)
        Checkpoint({"rates": rates._asdict()}, {"generations": generation + 1}).save(path)
    report(stage, total, total)
    return rates


def _first_rates(run: TrainingRun) -> Rates:
    """Return untrained rates, standardised by the features that a rough first run sees."""
    rng = run.rng(Stage.TEACHER_START)
    rough = Rates.untrained(np.zeros((1, len(NAMES)), np.float32), rng)
    teacher, decisions = TeacherWeights(rough, rough), run.profile.training.teacher_decisions
    samples = [
        features_under(teacher, run.draw_scenario(rng, decisions)).reshape(-1, len(NAMES))
        for _ in range(_STARTING_STREAMS)
    ]
    return Rates.untrained(np.concatenate(samples), rng)


def _probe(
    run: TrainingRun, rates: Rates, quiet: bool, generation: int, number: int
) -> tuple[Floats, Floats]:
    """Return random perturbations, and how much better each did than its opposite."""
    rng = run.rng(Stage.QUIET_PROBE if quiet else Stage.TEACHER_PROBE, generation, number)
    scenario = with_one_slot_tasks(run.draw_scenario(rng, run.profile.training.teacher_decisions))
    world = World.of(_quietened(scenario, rng) if quiet else scenario)

    def flowtime_after(change: Floats) -> float:
        changed = rates.shifted(change)
        return mean_flowtime(queued(world, TeacherWeights(changed, changed)))

    changes = rng.standard_normal((_CHANGES_PER_STREAM, rates.size), np.float32)
    plus, minus = (
        np.array([flowtime_after(size * change) for change in changes])
        for size in (_PERTURBATION, -_PERTURBATION)
    )
    gains = 2 * (minus - plus) / (minus + plus + 1e-300)
    # In a quiet pool every difference is small, so each stream's are measured against each other.
    scale = np.sqrt(np.mean(gains**2)) + _SLIGHT_DIFFERENCE if quiet else _DECISIVE_DIFFERENCE
    return changes, np.tanh(gains / scale).astype(np.float32)


def _quietened(scenario: Scenario, rng: np.random.Generator) -> Scenario:
    """Spread the arrivals out, to a load at which a pool counts as quiet."""
    work = sum(arrival.dag.total_work for arrival in scenario.arrivals)
    capacity = sum(scenario.true_speed(machine) * machine.slots for machine in scenario.machines)
    stretch = work / capacity / rng.uniform(0.03, QUIET_LOAD) / (scenario.arrivals[-1].time or 1)
    return replace(scenario, arrivals=[a.moved_to(a.time * stretch) for a in scenario.arrivals])
