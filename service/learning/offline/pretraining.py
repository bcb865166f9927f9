"""`train`: find a teacher, pre-train each member on its own seed and data, and join them."""

from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from statistics import fmean, pstdev

from model_store import StoredModel
from service.learning.offline.checkpoints import Checkpoint
from service.learning.offline.dispatch_search import search_dispatcher
from service.learning.offline.member_training import AnyTeacher, MemberProgress, train_one_round
from service.learning.offline.teacher_search import search_teacher
from service.learning.offline.training_run import ProgressReport, Stage, TrainingRun
from service.models.profiles import with_changes
from service.models.registry import new_model
from service.policies.architecture import ENSEMBLE_NAME
from service.policies.arrays import Floats
from service.policies.base import Policy
from service.policies.baselines.teacher import Teacher, TeacherWeights
from service.policies.ensemble.dispatch_policy import DispatchEnsemble
from service.policies.ensemble.policy import Ensemble
from service.policies.ensemble.tally import CRITIC_SETS
from service.policies.rules import RankedEarliestFinish


def pretrain(
    run: TrainingRun, command: str, executor: Executor, report: ProgressReport
) -> StoredModel:
    """Train an ensemble, resuming from any checkpoints. Workers do not affect the result."""
    run.claim_folder(ENSEMBLE_NAME)
    teacher: AnyTeacher = None
    if run.profile.part == "dispatch":
        teacher = search_dispatcher(run, executor, report)
    elif run.profile.training.teacher_generations:
        teacher = search_teacher(run, executor, report)
    members = _train_members(run, teacher, executor, report)
    return _join_members(run, teacher, members, executor, command)


def _train_members(
    run: TrainingRun, teacher: AnyTeacher, executor: Executor, report: ProgressReport
) -> list[Checkpoint]:
    rounds = run.profile.training.imitation_rounds + run.profile.training.ppo_rounds
    members = range(run.profile.architecture.members)
    paths = [run.work_dir / f"member-{member}.safetensors" for member in members]
    latest = {member: Checkpoint.load(path) for member, path in enumerate(paths) if path.exists()}
    running: dict[Future[Checkpoint], int] = {}
    while True:
        done = [latest[m].notes["rounds_done"] if m in latest else 0 for m in members]
        report("actors and critics", sum(done), rounds * len(members))
        for member in members:
            if done[member] < rounds and member not in running.values():
                future = executor.submit(train_one_round, run, member, teacher, latest.get(member))
                running[future] = member
        if not running:
            return [latest[member] for member in members]
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            member = running.pop(future)
            latest[member] = future.result()
            latest[member].save(paths[member])


def _join_members(
    run: TrainingRun,
    teacher: AnyTeacher,
    members: list[Checkpoint],
    executor: Executor,
    command: str,
) -> StoredModel:
    profile = run.profile
    weights: dict[str, Floats] = teacher.named() if isinstance(teacher, TeacherWeights) else {}
    for member, (groups, _) in enumerate(members):
        parts = {"actors": groups["best_actor"], **dict.fromkeys(CRITIC_SETS, groups["critic"])}
        for part, arrays in parts.items():
            weights |= {f"{part}.{member}.{name}": array for name, array in arrays.items()}

    progress = [MemberProgress(**checkpoint.notes) for checkpoint in members]
    norms = [norm for member in progress for norm in member.gradient_norms]
    if profile.update.max_gradient_norm is None and any(norms):
        cap = fmean(norms) + pstdev(norms)
        profile = with_changes(profile, [f"update.max_gradient_norm={cap}"])

    tested: dict[str, Policy] = {}
    if profile.part == "dispatch":
        tested["test_ensemble"] = DispatchEnsemble(
            profile.architecture, weights, 0, voting=profile.voting
        )
    else:
        tested["test_ensemble"] = Ensemble(profile.architecture, weights, 0, voting=profile.voting)
        tested["test_eft_ranked"] = RankedEarliestFinish()
    if isinstance(teacher, TeacherWeights):
        tested["test_teacher"] = Teacher(teacher)
    tests = {name: executor.submit(run.score, p, Stage.FINAL_SCORE) for name, p in tested.items()}
    scores = {
        "validation_after_imitation": fmean(member.validations[0] for member in progress),
        "validation_after_ppo": fmean(member.validations[-1] for member in progress),
        "validation_kept": fmean(min(member.validations) for member in progress),
        **{name: future.result() for name, future in tests.items()},
    }
    return new_model(ENSEMBLE_NAME, weights, profile, run.seed, command, scores)
