"""Planning with a network: roll-outs with different preferences trace the front."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from model_store import SHIPPED_MODELS, checking, read_model
from service.planning.list_scheduling import jittered_orders
from service.planning.partial_schedules import FINISH, Partials, place_all
from service.planning.problem import Problem
from service.planning.request import NetworkName
from service.planning.search import Search
from service.planning.tfp_rl.features import FEATURE_VERSION, by_sub_agent, log_scaled, raw_features
from service.planning.tfp_rl.numpy_agent import NumpyAgent, Shortlist
from service.planning.tfp_rl.pairs import find_pairs
from service.planning.tfp_rl.preferences import PreferenceRange, Preferences
from service.planning.tfp_rl.settings import PlannerProfile
from service.policies.arrays import Bools, Doubles, Floats, Ints

_FIRST_BATCH, _MAX_BATCH = 16, 96


class Step(NamedTuple):
    """The placing of one task in every schedule of a batch."""

    # Every step of a roll-out has the same batch, which later steps go on filling.
    batch: Partials
    features: Floats
    counts: Ints
    shortlist: Shortlist
    # A place in the shortlist.
    action: Ints
    # The projected makespan and the cost after it, in the first axis.
    objectives: Doubles


def pareto_selection(shortlist: Shortlist) -> Bools:
    """Return a mask of the pairs that no other dominates under the two sub-agents: definition 3.

    The softmax keeps the order of scores, so they stand in for the probabilities.
    """
    scores = np.where(shortlist.is_real, shortlist.scores, -np.inf)
    own, rival = scores[..., :, None], scores[..., None, :]
    is_dominated = ((rival >= own).all(0) & (rival > own).any(0)).any(-1)
    kept: Bools = shortlist.is_real & ~is_dominated
    return kept


class NetworkMethod:
    """The planning method of one set of weights."""

    def __init__(self, profile: PlannerProfile, weights: Mapping[str, Floats]) -> None:
        self.agent = NumpyAgent(profile.architecture, weights)
        self._screening = profile.screening

    @classmethod
    def load(cls, name: NetworkName, folder: Path | None = None) -> "NetworkMethod":
        """Load a version's or a store's folder, or by default the shipped model."""
        stored = read_model(folder or SHIPPED_MODELS / name)
        with checking(stored, name, FEATURE_VERSION):
            return cls(PlannerProfile.model_validate(stored.manifest.settings), stored.weights)

    def __call__(self, search: Search) -> None:
        """Run batches of roll-outs, each as large as is likely to finish in time."""
        problem, rng = search.problem, search.rng
        preference_range, count = PreferenceRange(problem), _FIRST_BATCH
        while not search.is_over and count >= 1:
            count = min(count, search.evaluations_left)
            started, seconds = time.monotonic(), search.seconds_left
            preferences = preference_range.at((np.arange(count) + rng.random()) / count)
            steps = self.roll_out(problem, preferences, jittered_orders(problem, count, rng), rng)
            for done, step in enumerate(steps, 1):
                # A batch that is far behind gives up early, and leaves its time to the next method.
                share = min(1, 0.3 + 1.5 * done / problem.task_count)
                if time.monotonic() > started + seconds * share:
                    return
                batch = step.batch
            search.submit(batch.order, batch.machines)
            batches_left = search.seconds_left / max(time.monotonic() - started, 1e-6)
            count = int(min(_MAX_BATCH, 0.8 * count * batches_left))

    def roll_out(
        self,
        problem: Problem,
        preferences: Preferences,
        queues: Ints,
        rng: np.random.Generator,
        explore: bool = False,
    ) -> Iterator[Step]:
        """Build a schedule for each preference, a task a step. `explore` allows dominated pairs.

        `queues` has each schedule's tasks, from the most urgent down.
        """
        batch, rows = Partials.empty(problem, len(queues)), np.arange(len(queues))
        weights, state = preferences.weights, self.agent.initial_state(len(rows))
        max_tasks, screen = self._screening.ready_tasks, self._screening.drop_dominated
        width = min(self._screening.pairs, problem.task_count * problem.machine_count)
        least_time_after = problem.work_after / problem.speed.max()
        projected, work_left = np.zeros(len(rows)), np.full(len(rows), problem.work.sum())
        for step in range(problem.task_count):
            pairs = find_pairs(problem, batch, queues, max_tasks, width, screen)
            raw = raw_features(problem, batch, pairs, preferences, projected, work_left)
            features = log_scaled(raw)
            shortlist = self.agent.shortlist(by_sub_agent(features), pairs.counts, weights, state)
            allowed = shortlist.is_real if explore else pareto_selection(shortlist)
            # The largest sum of a score and Gumbel noise is a sample from the scores' softmax.
            noisy = (shortlist.scores * weights[..., None]).sum(0) + rng.gumbel(size=allowed.shape)
            action = np.where(allowed, noisy, -np.inf).argmax(1)

            slots = shortlist.slots[rows, action]
            tasks, offers = pairs.tasks[rows, slots], pairs.offers[rows, slots]
            place_all(problem, batch, step, tasks, pairs.machines[rows, slots], offers)
            projected = np.maximum(projected, offers[:, FINISH] + least_time_after[tasks])
            work_left -= problem.work[tasks]
            objectives = np.stack([projected, batch.cost])
            yield Step(batch, features, pairs.counts, shortlist, action, objectives)
