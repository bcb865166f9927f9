"""Replays where tasks can wait: evolution strategies on the pool's recent work."""

from collections.abc import Callable

import numpy as np

from service.learning.fast_simulator.world import World
from service.learning.search import Search, input_moments, stepped
from service.models.profiles import Profile
from service.policies.ensemble.networks import EnsembleNetworks, load_weights, weights_of
from service.simulation.scenario import Scenario

_STREAMS, _PAIRS_OF_A_STREAM = 4, 6


class SearchUpdater:
    """Each stream tries its changes on one actor, and all of the actors take the same step."""

    def __init__(self, networks: EnsembleNetworks, profile: Profile) -> None:
        self._actors = list(networks.actors)
        self._architecture = networks.architecture
        self.replays = profile.replay.generations
        self._first_step = profile.replay.search_step
        self._decisions = profile.gate.stream_decisions
        self._search: Search | None = None

    def update(
        self, draw_stream: Callable[[int], Scenario], replays_left: int, rng: np.random.Generator
    ) -> tuple[int, dict[str, float]]:
        """Run one generation. Return the tasks that it simulated, and its statistics."""
        actors = [weights_of(actor) for actor in self._actors]
        worlds = [World.of(draw_stream(self._decisions)) for _ in range(_STREAMS)]
        if self._search is None or replays_left == self.replays:
            moments = input_moments(self._architecture, actors[0], worlds)
            self._search = Search(self._architecture, moments)
        probes = [
            self._search.probe(actors[rng.integers(len(actors))], world, _PAIRS_OF_A_STREAM, rng)
            for world in worlds
        ]
        # A round ends with short steps, so that its candidate has little of the search's noise.
        step = self._first_step * replays_left / self.replays
        for module, weights in zip(self._actors, actors, strict=True):
            load_weights(module, stepped(weights, probes, step))
        tasks = 2 * _PAIRS_OF_A_STREAM * sum(len(world.tasks) for world in worlds)
        return tasks, {"search_step": step}
