"""The structure suite: what each part of the dispatching ensemble adds, where structure matters.

Switching off a trained model's graph layers only shows that it leans on them. So each case also
trains one actor with them and one without, from the rule and on the same other streams. It also
counts the graph layers' active units, since a layer that always gives zero cannot matter.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from hashlib import sha256
from statistics import fmean, stdev

import numpy as np
from scipy.special import stdtrit

from service.learning.fast_simulator.runs import dispatched
from service.learning.fast_simulator.world import World
from service.learning.search import Search, input_moments, stepped
from service.models.loading import Model, Part
from service.policies.arrays import Weights
from service.policies.ensemble.dispatch_actors import (
    GRAPH_WIDTH,
    MACHINE_INPUTS,
    DispatchActors,
    untrained_actor,
)
from service.policies.ensemble.dispatch_policy import DispatchEnsemble
from simulator_client.bench.figures import Figure, Table
from simulator_client.bench.flowtime.dispatching import RULE, summaries
from simulator_client.bench.flowtime.entrants import Entrant
from simulator_client.bench.frame import Cases, Options, Result
from simulator_client.workloads.structures import STRUCTURES

_SEEDS, _FIRST_TRAINING_SEED = range(1, 7), 1000
_WORKFLOWS, _TASKS_OF_A_WORKFLOW = 150, 20
_GENERATIONS, _STREAMS, _PAIRS, _STREAM_TASKS, _STEP = 80, 4, 6, 800, 0.07
_ABLATIONS = {
    "graph layers off": "architecture.graph_layers=false",
    "one actor": "architecture.members=1",
    "no critics": "voting.aggregation=prior",
}


def cases(options: Options) -> Cases:
    return {f"structure: {name}": _figures(name, options) for name in STRUCTURES}


def _figures(name: str, options: Options) -> Iterator[Figure | Table]:
    tasks = (options.workflows or _WORKFLOWS) * _TASKS_OF_A_WORKFLOW
    streams = {f"seed {seed}": STRUCTURES[name](seed, tasks) for seed in options.seeds(_SEEDS)}

    def means(entrant: Entrant) -> list[float]:
        return [run["mean_flowtime"] for run in summaries(name, streams, entrant, options).values()]

    whole = means(Entrant.named("raise", {}))
    ratios = {"the ensemble, over the rule": (whole, means(RULE))}
    for title, change in _ABLATIONS.items():
        ratios[f"{title}, over the ensemble"] = means(Entrant.named(f"raise:{change}", {})), whole
    specialists = _specialists(name, options)
    with_graph, without = (means(_entrant(has, specialists[has])) for has in (True, False))
    ratios["trained for it, over the rule"] = with_graph, means(RULE)
    ratios["trained for it without graph layers, over with them"] = without, with_graph
    for title, (ours, theirs) in ratios.items():
        ratio, note = _paired(ours, theirs)
        yield Figure(f"{name}: {title}", ratio, "times", note=note)
    world = World.of(next(iter(streams.values())))
    shipped = fmean(active_graph_units(actor, world) for actor in _shipped())
    yield Figure(f"{name}: the ensemble, active graph units", shipped, "units")
    # With none, the two trained actors would not differ in what they can read.
    trained = active_graph_units(specialists[True], world)
    yield Figure(f"{name}: trained for it, active graph units", trained, "units", None, 1, "less")


def active_graph_units(actor: Weights, world: World) -> int:
    """Count the outputs of the actor's graph layers that differ between the world's tasks."""
    architecture = _part(has_graph=True).profile.architecture
    inputs = np.zeros((len(world.tasks), MACHINE_INPUTS), np.float32)
    dispatched(world, DispatchActors.of_one(architecture, actor), inputs)
    outputs = inputs[inputs.any(axis=1), :GRAPH_WIDTH]
    return int(np.count_nonzero(np.ptp(outputs, axis=0)))


def _paired(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, str]:
    """Return the mean ratio over the seeds, and its 95% interval in words."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    if len(ratios) < 2:
        return ratios[0], "one seed"
    margin = stdtrit(len(ratios) - 1, 0.975) * stdev(ratios) / len(ratios) ** 0.5
    return fmean(ratios), f"\N{PLUS-MINUS SIGN}{margin:.3f} over {len(ratios)} seeds"


def _shipped() -> list[Weights]:
    """Return the weights of each shipped actor."""
    actors = defaultdict[str, Weights](dict)
    for full_name, array in Model.load().parts["dispatch"].weights.items():
        kind, member, name = full_name.split(".", 2)
        if kind == "actors":
            actors[member][name] = array
    return list(actors.values())


def _specialists(name: str, options: Options) -> dict[bool, Weights]:
    """Return two actors trained for the case, by whether they have graph layers."""
    # A short run of the suite trains as much less.
    generations = max(
        1, _GENERATIONS * min(options.workflows or _WORKFLOWS, _WORKFLOWS) // _WORKFLOWS
    )
    jobs = {
        (name, has_graph, generations): partial(_trained, name, has_graph, generations)
        for has_graph in (True, False)
    }
    return {
        has_graph: {layer: np.array(array, np.float32) for layer, array in actor.items()}
        for (_, has_graph, _), actor in options.run_all(f"{name}, training", jobs).items()
    }


def _entrant(has_graph: bool, actor: Weights) -> Entrant:
    part = _part(has_graph)
    weights = part.weights | {f"actors.0.{name}": array for name, array in actor.items()}
    label = f"trained for it {'with' if has_graph else 'without'} graph layers"
    checksum = sha256(b"".join(array.tobytes() for array in actor.values())).hexdigest()
    return Entrant(label, DispatchEnsemble(part.profile.architecture, weights, 0), checksum)


def _part(has_graph: bool) -> Part:
    """Return the shipped model's dispatch part, cut down to one actor."""
    changes = ["architecture.members=1", f"architecture.graph_layers={has_graph}"]
    return Model.load(changes=changes).parts["dispatch"]


def _trained(name: str, has_graph: bool, generations: int) -> Result:
    architecture = _part(has_graph).profile.architecture
    rng = np.random.default_rng(0)

    def worlds(generation: int) -> list[World]:
        first = _FIRST_TRAINING_SEED + generation * _STREAMS
        return [World.of(STRUCTURES[name](first + n, _STREAM_TASKS)) for n in range(_STREAMS)]

    actor = untrained_actor(architecture, rng)
    search = Search(architecture, input_moments(architecture, actor, worlds(0)))
    for generation in range(generations):
        probes = [search.probe(actor, world, _PAIRS, rng) for world in worlds(generation)]
        actor = stepped(actor, probes, _STEP * (1 - generation / generations))
    return {name: array.tolist() for name, array in actor.items()}
