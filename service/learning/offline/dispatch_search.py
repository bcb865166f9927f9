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
from service.policies.ensemble.dispatch_actors import OUTPUTS, untrained_actor

_PAIRS_OF_A_STREAM = 5
_STARTING_STREAMS = 48
# The first and the last step of each phase, as shares of the teacher's first.
_SEARCHING, _REFINING, _ALONE = (1.0, 0.4), (0.6, 0.2), (0.25, 0.0)
# The choice of machines gains less than the order, so more of what the search leaves in its weights
# is noise. Refining shrinks them by this share in all, while new streams hold up what is real.
_MACHINE_DECAY = 0.4
# The fast simulator validates on this many times as many scenarios as the real one would.
_MORE_VALIDATION = 4


def search_dispatcher(run: TrainingRun, executor: Executor, report: ProgressReport) -> Checkpoint:
    """Return the teacher, with its group `actor` and the moments of its inputs."""
    settings, path = run.profile.training, run.work_dir / "teacher.safetensors"
    searching, refining = settings.teacher_generations, settings.refining_generations
    total = searching + refining
    teacher = Checkpoint.load(path) if path.exists() else executor.submit(_start, run).result()
    for generation in range(teacher.notes["generations"], total):
        report("teacher", generation, total)
        if generation < searching:
            share = _between(_SEARCHING, generation / searching)
            actor = _next(run, teacher, (0, generation), share, executor.map)
        else:
            share = _between(_REFINING, (generation - searching) / refining)
            actor = _next(run, teacher, (0, generation), share, executor.map)
            actor = _shrunk(actor, (1 - _MACHINE_DECAY) ** (1 / refining))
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
        share = _between(_ALONE, generation / total)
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


def _between(steps: tuple[float, float], share_done: float) -> float:
    return steps[0] - (steps[0] - steps[1]) * share_done


def _shrunk(actor: Weights, factor: float) -> Weights:
    """Scale the machine head's outputs, which takes the actor towards the rule."""
    shrunk = {name: array.copy() for name, array in actor.items()}
    for name, array in shrunk.items():
        if name.startswith("machine."):
            array[-OUTPUTS:] *= factor
    return shrunk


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
