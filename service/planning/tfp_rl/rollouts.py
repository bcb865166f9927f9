"""The agents build schedules, many side by side, each with its own preference."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from service.planning.drafts import FINISH, Drafts, place_all
from service.planning.problem import Problem
from service.planning.tfp_rl.agents import Agents, Shortlist
from service.planning.tfp_rl.features import by_sub_agent, describe
from service.planning.tfp_rl.pairs import PairFinder
from service.planning.tfp_rl.preferences import Preferences
from service.planning.tfp_rl.settings import Screening
from service.policies.arrays import Bools, Doubles, Floats, Ints


class Step(NamedTuple):
    features: Floats
    counts: Ints
    shortlist: Shortlist
    # A place in the shortlist.
    action: Ints
    # The projected makespan and the cost after it, in the first axis.
    objectives: Doubles


def pareto_selection(shortlist: Shortlist) -> Bools:
    """Definition 3: no other pair is at least as likely under both sub-agents, and more under one.

    The softmax keeps the order of scores, so they stand in for the probabilities.
    """
    scores = np.where(shortlist.is_real, shortlist.scores, -np.inf)
    own, rival = scores[..., :, None], scores[..., None, :]
    is_dominated = ((rival >= own).all(0) & (rival > own).any(0)).any(-1)
    kept: Bools = shortlist.is_real & ~is_dominated
    return kept


class Rollouts:
    def __init__(
        self, problem: Problem, preferences: Preferences, screening: Screening, queues: Ints
    ) -> None:
        self.problem, self.preferences = problem, preferences
        self.drafts = Drafts.blank(problem, len(queues))
        self._finder = PairFinder(problem, self.drafts, screening, queues)

    def play(self, agents: Agents, rng: np.random.Generator, explore: bool) -> Iterator[Step]:
        """Places one task in each draft at each step. Exploring also tries dominated pairs."""
        problem, drafts, weights = self.problem, self.drafts, self.preferences.weights
        rows = np.arange(len(drafts.cost))
        memory = agents.blank_memory(len(rows))
        least_time_after = problem.work_after / problem.speed.max()
        projected = np.zeros(len(rows))
        work_left = np.full(len(rows), problem.workload.sum())
        tasks = np.empty(0, np.int64)
        for step in range(problem.task_count):
            pairs = self._finder.find(tasks)
            features = describe(problem, drafts, pairs, self.preferences, projected, work_left)
            shortlist = agents.shortlist(by_sub_agent(features), pairs.counts, weights, memory)
            allowed = shortlist.is_real if explore else pareto_selection(shortlist)
            # The largest sum of a score and Gumbel noise is a sample from the scores' softmax.
            noisy = (shortlist.scores * weights[..., None]).sum(0) + rng.gumbel(size=allowed.shape)
            action = np.where(allowed, noisy, -np.inf).argmax(1)

            slots = shortlist.slots[rows, action]
            tasks, offers = pairs.tasks[rows, slots], pairs.offers[rows, slots]
            place_all(problem, drafts, step, tasks, pairs.machines[rows, slots], offers)
            projected = np.maximum(projected, offers[:, FINISH] + least_time_after[tasks])
            work_left -= problem.workload[tasks]
            objectives = np.stack([projected, drafts.cost])
            yield Step(features, pairs.counts.copy(), shortlist, action, objectives)
