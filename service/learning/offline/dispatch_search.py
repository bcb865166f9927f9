"""The search for a dispatching actor: first one teacher, and then each member on from there."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from functools import partial
from statistics import geometric_mean

from service.learning.fast_simulator.world import World
from service.learning.offline.checkpoints import Checkpoint
from service.learning.offline.training_run import ProgressReport, Stage, TrainingRun
from service.learning.search import Probe, Search, flowtime_under, input_moments, stepped
from service.policies.arrays import Floats, Weights
from service.policies.ensemble.dispatch_actors import untrained_actor

_PAIRS_OF_A_STREAM = 5
_STARTING_STREAMS = 48
# A member's own steps start at this share of the teacher's first, where the teacher's own ended.
_MEMBERS_STEP = 0.4
# The fast simulator validates on this many times as many scenarios as the real one would.
_MORE_VALIDATION = 4


def search_dispatcher(run: TrainingRun, executor: Executor, report: ProgressReport) -> Checkpoint:
    """Return the teacher, with its group `actor` and the moments of its inputs."""
    path, total = run.work_dir / "teacher.safetensors", run.profile.training.teacher_generations
    teacher = Checkpoint.load(path) if path.exists() else executor.submit(_start, run).result()
    for generation in range(teacher.notes["generations"], total):
        report("teacher", generation, total)
        share = 1 - (1 - _MEMBERS_STEP) * generation / total
        actor = _next(run, teacher, (0, generation), share, executor.map)
        teacher = Checkpoint(teacher.groups | {"actor": actor}, {"generations": generation + 1})
        teacher.save(path)
    report("teacher", total, total)
    return teacher


def search_alone(
    run: TrainingRun, teacher: Checkpoint, actor: Weights, member: int, generations: range
) -> Weights:
    """Go on with the search on a member's own streams, so that the members err differently."""
    total = run.profile.training.member_generations
    for generation in generations:
        current = teacher._replace(groups=teacher.groups | {"actor": actor})
        share = _MEMBERS_STEP * (1 - generation / total)
        actor = _next(run, current, (1 + member, generation), share, map)
    return actor


def validation_score(run: TrainingRun, actor: Weights) -> float:
    """Return the geometric mean of the actor's flowtime over the rule's, in the fast simulator."""
    architecture, rng, tiny = run.profile.architecture, run.rng(Stage.VALIDATION), 1e-30
    rule = untrained_actor(architecture, run.rng(Stage.TEACHER_START))
    count = _MORE_VALIDATION * run.profile.training.validation_scenarios
    return geometric_mean(
        (flowtime_under(architecture, actor, world) + tiny)
        / (flowtime_under(architecture, rule, world) + tiny)
        for world in map(World.of, run.scenarios(count, rng))
    )


def _start(run: TrainingRun) -> Checkpoint:
    architecture, rng = run.profile.architecture, run.rng(Stage.TEACHER_START)
    actor, decisions = untrained_actor(architecture, rng), run.profile.training.teacher_decisions
    count = min(_STARTING_STREAMS, 8 * run.profile.training.teacher_streams)
    worlds = [World.of(run.draw_scenario(rng, decisions)) for _ in range(count)]
    inputs = {"moments": input_moments(architecture, actor, worlds)}
    return Checkpoint({"actor": actor, "inputs": inputs}, {"generations": 0})


def _next(
    run: TrainingRun,
    current: Checkpoint,
    counters: tuple[int, int],
    share_of_step: float,
    each: Callable[[Callable[[int], Probe], range], Iterable[Probe]],
) -> Weights:
    """Return the actor after one more generation."""
    settings, actor = run.profile.training, current.groups["actor"]
    probe = partial(_probe, run, actor, current.groups["inputs"]["moments"], counters)
    probes = list(each(probe, range(settings.teacher_streams)))
    return stepped(actor, probes, share_of_step * settings.teacher_step)


def _probe(
    run: TrainingRun, actor: Weights, moments: Floats, counters: tuple[int, int], number: int
) -> Probe:
    rng = run.rng(Stage.TEACHER_PROBE, *counters, number)
    world = World.of(run.draw_scenario(rng, run.profile.training.teacher_decisions))
    return Search(run.profile.architecture, moments).probe(actor, world, _PAIRS_OF_A_STREAM, rng)
