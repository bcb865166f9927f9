"""The paper's way to run the actors: PyG modules, on a copy of the whole graph for each machine."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from service.core.placement import PlacementContext
from service.core.pool import Pool
from service.core.task import Task
from service.models.loading import Model
from service.policies.arrays import Floats
from service.policies.base import Decision, Policy
from service.policies.ensemble.networks import EnsembleNetworks, load_weights
from service.policies.features.feature_sets import FEATURE_SETS
from service.policies.features.graphs import MAX_NEIGHBOURS, task_field
from service.policies.features.situation import Situation


class PlainNetworks(Policy):
    """A baseline for the cost of a decision, made as cheap as the paper's design allows.

    It uses the service's own features, made once for each speed band, runs the copies as one
    batch, and never asks a critic.
    """

    name = "plain"

    def __init__(self, model: Model) -> None:
        torch.set_num_threads(1)
        self._features = FEATURE_SETS[model.profile.architecture.features]
        self._networks = networks = EnsembleNetworks(model.profile.architecture)
        load_weights(networks, {name: model.weights[name] for name in networks.state_dict()})

    def decide(self, context: PlacementContext) -> Decision:
        situation = Situation(context)
        places = [context.pool.fleet.machines.index(each.machine) for each in situation.candidates]
        votes = self.scores(situation)[:, places].argmax(axis=1)
        return Decision(situation.candidates[np.bincount(votes).argmax()], self.name)

    @torch.inference_mode()
    def scores(self, situation: Situation) -> Floats:
        """Return each actor's score for each machine."""
        pool, field = situation.pool, task_field(situation, self._features)
        machines = pool.fleet.machines
        tasks = [t for workflow in pool.running.values() for t in workflow.tasks if not t.done]
        numbers = {task: number for number, task in enumerate(tasks)}
        band_of = dict(zip(machines, situation.context.table.bands.tolist(), strict=True))
        row_of_band = {band_of[each.machine]: row for row, each in enumerate(situation.candidates)}
        # A trial leaves one candidate.
        rows = [row_of_band.get(band_of[machine], 0) for machine in machines]

        own = numbers[situation.task]
        copies = np.tile(self._features.nodes(situation, tasks, situation.unit), (len(rows), 1, 1))
        copies[:, own] = field.focus_rows[rows]
        nodes = torch.from_numpy(copies).flatten(0, 1)
        edges = _edges_of_copies(pool, numbers, own)
        focus = torch.arange(len(rows)) * len(tasks) + own
        candidates, prior = torch.tensor(field.candidates[rows]), torch.tensor(field.prior[rows])
        scores = []
        for actor in self._networks.actors:
            gat1, gat2, head = map(actor.get_submodule, ("gat1", "gat2", "head"))
            embedded = gat2(gat1(nodes, edges).relu(), edges).relu()[focus]
            scores.append(head(torch.cat([embedded, candidates], dim=1)))
        return (torch.stack(scores) + self._networks.architecture.prior_weight * prior).numpy()


def _edges_of_copies(pool: Pool, numbers: dict[Task, int], own: int) -> Tensor:
    machines = pool.fleet.machines
    shared = {(number, number) for number in numbers.values()}
    for task, number in numbers.items():
        positions = (*task.parents[:MAX_NEIGHBOURS], *task.children[:MAX_NEIGHBOURS])
        relatives = [pool.running[task.workflow_id].tasks[position] for position in positions]
        shared |= {(numbers[other], number) for other in relatives if other in numbers}
    queues = [[numbers[task] for task in machine.queue] for machine in machines]
    for queue in queues:
        shared |= {*pairwise(queue), *pairwise(reversed(queue))}
    offsets = len(numbers) * np.arange(len(machines))
    copied = (np.array(list(shared)) + offsets[:, None, None]).reshape(-1, 2)
    joined = [
        (source + offset, target + offset)
        for queue, offset in zip(queues, offsets, strict=True)
        for source, target in ([(queue[-1], own), (own, queue[-1])] if queue else ())
        if (source, target) not in shared
    ]
    return torch.from_numpy(np.concatenate([copied, np.array(joined, int).reshape(-1, 2)]).T.copy())
