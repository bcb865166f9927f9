"""`train`: find a teacher, pre-train each member on its own seed and data, and join them."""

import json
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, wait
from statistics import fmean

import numpy as np

from model_store import Manifest, StoredModel, write_atomically
from service.core.errors import ConflictError
from service.learning.checkpoints import Checkpoint
from service.learning.gradient_control import mean_plus_deviation
from service.learning.member_training import MemberProgress, train_one_round
from service.learning.rollouts import flowtime_over_eft
from service.learning.teacher import Teacher, probe
from service.learning.training_run import Stage, TrainingRun
from service.policies.arrays import Floats
from service.policies.ensemble import CRITIC_SETS, ENSEMBLE_NAME, Ensemble
from service.policies.feature_sets import FEATURE_VERSION
from service.policies.rules import RankedEarliestFinish

# Told the name of a stage, the steps done and the steps in all.
ProgressReport = Callable[[str, int, int], None]


def pretrain(run: TrainingRun, command: str, workers: int, report: ProgressReport) -> StoredModel:
    """Go on from whatever the run's folder holds. The result does not depend on `workers`."""
    _claim_folder(run)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, initializer=_end_with_parent) as executor:
        teacher = _search_teacher(run, executor, report)
        _train_members(run, teacher, executor, workers, report)
    return _join_members(run, teacher, command)


def _end_with_parent() -> None:
    """A worker of a killed run would wait for work for ever."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _claim_folder(run: TrainingRun) -> None:
    sample = run.validation_scenarios()[0]
    identity = {
        "seed": run.seed,
        "settings": run.profile.model_dump(),
        "data": [len(sample.machines), sample.task_count, f"{sample.arrivals[-1].time:.9g}"],
    }
    path = run.work_dir / "run.json"
    if not path.exists():
        run.work_dir.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(identity).encode())
    elif path.read_text() != json.dumps(identity):
        raise ConflictError(
            "other_run",
            f"{run.work_dir} holds a run with another seed, other settings or other workflows; "
            "repeat that run's command to resume it, or choose another --work-dir",
        )


def _search_teacher(run: TrainingRun, executor: Executor, report: ProgressReport) -> Teacher | None:
    settings = run.profile.training
    total = settings.teacher_generations
    if total == 0:
        return None
    if run.teacher_path.exists():
        checkpoint = Checkpoint.load(run.teacher_path)
        teacher, done = Teacher(**checkpoint.groups["teacher"]), checkpoint.notes["generations"]
    else:
        teacher, done = Teacher.untrained(run.validation_scenarios(Stage.TEACHER_START)), 0
    for generation in range(done, total):
        report("teacher", generation, total)
        probes = [
            executor.submit(
                probe,
                teacher,
                run.draw_scenario,
                settings.scenario_decisions,
                run.rng(Stage.TEACHER_PROBE, generation, number),
            )
            for number in range(settings.teacher_probes)
        ]
        step = settings.teacher_step * (1 - generation / total)
        teacher = teacher.shifted(step * np.mean([future.result() for future in probes], axis=0))
        Checkpoint({"teacher": vars(teacher)}, {"generations": generation + 1}).save(
            run.teacher_path
        )
    report("teacher", total, total)
    return teacher


def _train_members(
    run: TrainingRun,
    teacher: Teacher | None,
    executor: Executor,
    workers: int,
    report: ProgressReport,
) -> None:
    rounds = run.profile.training.imitation_rounds + run.profile.training.ppo_rounds
    done = [
        Checkpoint.load(path).notes["rounds_done"] if path.exists() else 0
        for path in map(run.member_path, range(run.profile.architecture.members))
    ]
    running: dict[int, Future[None]] = {}
    while True:
        report("actors and critics", sum(done), rounds * len(done))
        # The member furthest behind goes next, so that no worker idles at the end.
        for member in sorted(range(len(done)), key=done.__getitem__):
            if done[member] < rounds and member not in running and len(running) < workers:
                running[member] = executor.submit(train_one_round, run, member, teacher)
        if not running:
            return
        wait(running.values(), return_when=FIRST_COMPLETED)
        for member in [member for member, future in running.items() if future.done()]:
            running.pop(member).result()
            done[member] += 1


def _join_members(run: TrainingRun, teacher: Teacher | None, command: str) -> StoredModel:
    profile = run.profile
    weights: dict[str, Floats] = {}
    progress = []
    for member in range(profile.architecture.members):
        groups, notes = Checkpoint.load(run.member_path(member))
        progress.append(MemberProgress(**notes))
        parts = {"actors": groups["best_actor"], **dict.fromkeys(CRITIC_SETS, groups["critic"])}
        for part, arrays in parts.items():
            weights |= {f"{part}.{member}.{name}": array for name, array in arrays.items()}

    norms = [norm for member in progress for norm in member.gradient_norms]
    if profile.update.max_gradient_norm is None and any(norms):
        update = profile.update.model_copy(update={"max_gradient_norm": mean_plus_deviation(norms)})
        profile = profile.model_copy(update={"update": update})

    unseen = run.validation_scenarios(Stage.FINAL_SCORE)
    scores = {
        "validation_after_imitation": fmean(member.validations[0] for member in progress),
        "validation_after_ppo": fmean(member.validations[-1] for member in progress),
        "validation_kept": fmean(min(member.validations) for member in progress),
        "test_ensemble": flowtime_over_eft(Ensemble(profile.architecture, weights, 0), unseen),
        "test_eft_ranked": flowtime_over_eft(RankedEarliestFinish(), unseen),
    }
    if teacher:
        scores["test_teacher"] = flowtime_over_eft(teacher, unseen)
    manifest = Manifest(
        kind=ENSEMBLE_NAME,
        feature_version=FEATURE_VERSION,
        settings=profile.model_dump(),
        seed=run.seed,
        command=command,
        scores=scores,
    )
    return StoredModel(manifest, weights)
