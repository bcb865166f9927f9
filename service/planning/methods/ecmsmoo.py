"""A multi-swarm particle search after ECMSMOO (Yao, Ding, Jin and Hao).

It follows the outline of "Endocrine-based coevolutionary multi-swarm for multi-objective workflow
scheduling in a cloud system", and was written without its text. The hormone's formula, the
coefficients and the genome are our own, and restarts from mutated members of the archive stand in
for the competition between swarms.
"""

import numpy as np

from service.planning.front import non_dominated
from service.planning.methods.genomes import Genomes
from service.planning.search import Search
from service.policies.arrays import Doubles

_SWARM_SIZE = 25
_ARCHIVE_SIZE = 50
_INERTIA = 0.5
# The pulls towards a particle's own best, its swarm's best and a member of the shared archive.
_PULLS = (1.0, 0.7, 1.0)
_HORMONE = 0.5
_MAX_VELOCITY = 0.3
# The particles of each swarm that restart from the archive in each round.
_RESTARTS = 5


def ecmsmoo(search: Search) -> None:
    """Run one swarm that minimises makespan and one that minimises cost, with a shared archive."""
    rng, genomes = search.rng, Genomes(search.problem)
    bounds, swarms = genomes.upper_bounds, np.arange(2)
    shape = (2, _SWARM_SIZE, len(bounds))
    positions = genomes.random(2 * _SWARM_SIZE, rng).reshape(shape)
    velocities, own_best = np.zeros(shape), positions.copy()
    own_best_fitness = np.full(shape[:2], np.inf)
    archive, archive_points = np.empty((0, len(bounds))), np.empty((0, 2))
    while not search.is_over:
        flat = positions.reshape(-1, len(bounds))
        points = genomes.submit(flat, search)
        merged = np.vstack([archive_points, points])
        kept = non_dominated(merged, _ARCHIVE_SIZE)
        archive, archive_points = np.vstack([archive, flat])[kept], merged[kept]

        fitness = points.reshape(2, _SWARM_SIZE, 2)[swarms, :, swarms]
        improved = fitness <= own_best_fitness
        own_best[improved], own_best_fitness[improved] = positions[improved], fitness[improved]
        swarm_best = own_best[swarms, own_best_fitness.argmin(1)][:, None]
        guides = archive[rng.integers(len(archive), size=shape[:2])]

        velocities *= _INERTIA
        for pull, target in zip(_PULLS, (own_best, swarm_best, guides), strict=True):
            velocities += pull * rng.random(shape) * (target - positions)
        velocities += _hormone(fitness)[..., None] * rng.random(shape) * (swarm_best - positions)
        velocities = velocities.clip(-_MAX_VELOCITY * bounds, _MAX_VELOCITY * bounds)
        positions = (positions + velocities).clip(0, bounds)

        # Copies of archive members with about two genes redrawn keep the swarms from stalling.
        restarts = guides[:, :_RESTARTS]
        redrawn = rng.random(restarts.shape) < 2 / len(bounds)
        positions[:, :_RESTARTS] = np.where(redrawn, rng.random(restarts.shape) * bounds, restarts)


def _hormone(fitness: Doubles) -> Doubles:
    """Return each particle's extra pull towards its swarm's best, which grows with its lag."""
    behind = fitness - fitness.min(1, keepdims=True)
    usual = behind.mean(1, keepdims=True)
    level: Doubles = _HORMONE * np.arctan(behind / np.where(usual > 0, usual, 1))
    return level
