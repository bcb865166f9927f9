"""The structure suite: what each part of the dispatching ensemble adds, where structure matters.

Switching off a trained model's graph layers only shows that it leans on them. So each case also
trains one actor with them and one without, from the rule and on the same other streams.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean, stdev

import numpy as np
from scipy.special import stdtrit

from service.learning.fast_simulator.world import World
from service.learning.search import Search, input_moments, stepped
from service.models.loading import Model
from service.policies.ensemble.dispatch_actors import untrained_actor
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
    with_graph, without = map(means, _specialists(name, options))
    ratios["trained for it, over the rule"] = with_graph, means(RULE)
    ratios["trained for it without graph layers, over with them"] = without, with_graph
    for title, (ours, theirs) in ratios.items():
        ratio, note = _paired(ours, theirs)
        yield Figure(f"{name}: {title}", ratio, "times", note=note)


def _paired(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, str]:
    """Return the mean ratio over the seeds, and its 95% interval in words."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    if len(ratios) < 2:
        return ratios[0], "one seed"
    margin = stdtrit(len(ratios) - 1, 0.975) * stdev(ratios) / len(ratios) ** 0.5
    return fmean(ratios), f"\N{PLUS-MINUS SIGN}{margin:.3f} over {len(ratios)} seeds"


def _specialists(name: str, options: Options) -> Iterator[Entrant]:
    # A short run of the suite trains as much less.
    generations = max(
        1, _GENERATIONS * min(options.workflows or _WORKFLOWS, _WORKFLOWS) // _WORKFLOWS
    )
    jobs = {
        (name, has_graph, generations): partial(_trained, name, has_graph, generations)
        for has_graph in (True, False)
    }
    for key, actor in options.run_all(f"{name}, training", jobs).items():
        part = Model.load(changes=_changes(key[1])).parts["dispatch"]
        own = {f"actors.0.{n}": np.array(array, np.float32) for n, array in actor.items()}
        yield Entrant(str(key), DispatchEnsemble(part.profile.architecture, part.weights | own, 0))


def _changes(has_graph: bool) -> list[str]:
    return ["architecture.members=1", f"architecture.graph_layers={has_graph}"]


def _trained(name: str, has_graph: bool, generations: int) -> Result:
    architecture = Model.load(changes=_changes(has_graph)).parts["dispatch"].profile.architecture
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
