"""What is kept between tasks and between cycles must be what would be worked out afresh."""

import numpy as np
import pytest

from service.policies.dispatch.descendants import Descendants
from service.policies.dispatch.facts import CycleFacts
from service.policies.ensemble import embeddings
from service.policies.ensemble.dispatch_actors import embed
from service.policies.ensemble.embeddings import Embeddings
from service.scheduling.requests.asks import Ask
from service.simulation.in_process import simulate
from simulator_client.workloads import distortions
from simulator_client.workloads.shared_nodes import shared_nodes
from support.builders import dispatcher
from support.dispatching import Site, machine, task

NODES = distortions.with_noise(shared_nodes(1000, 3.0, runs=10), 0.5, 1)
UNKNOWN = distortions.with_transfers(distortions.without_workloads(NODES), 0.3, 1)


def fresh(actors, pool, workflow, waiting):
    builder = Descendants(workflow.tasks, pool.forecast.table(pool.now), pool.fleet.fastest)
    return embed(actors.graph_layers, *builder.graph(waiting))


def kept(actors, pool, workflow, waiting):
    view = Embeddings(actors, pool.forecast.table(pool.now), pool.fleet.fastest)
    return view.of(workflow, waiting).embeddings


@pytest.mark.parametrize("scenario", [NODES, UNKNOWN])
def test_every_decision_reads_fresh_facts_and_embeddings(scenario, monkeypatch):
    ensemble, checked = dispatcher(spread=0.3), []
    of_machines, of_task = CycleFacts.of_machines, CycleFacts.of_task

    def compared(self, context):
        pool, about = context.pool, (context.workflow, context.task)
        machines, anew = of_machines(self, context), CycleFacts(pool, context.now)
        np.testing.assert_array_equal(machines, of_machines(anew, context))
        assert of_task(self, *about) == of_task(anew, *about)
        actors = ensemble.actors
        checked.append((kept(actors, pool, *about) == fresh(actors, pool, *about)).all())
        return machines

    monkeypatch.setattr(CycleFacts, "of_machines", compared)
    outcome = simulate(scenario, ensemble)
    # A failed assertion would only hand the decision to the rule.
    assert len(checked) > scenario.task_count
    assert all(checked)
    monkeypatch.undo()
    monkeypatch.setattr(embeddings, "_GRAPHS_KEPT", 0)
    assert simulate(scenario, ensemble) == outcome


def test_new_weights_machines_and_candidates_each_give_a_new_embedding():
    site = Site(machine("a"), machine("b"))
    site.submit("w", [task(name, 10) for name in "xyz"])
    pool = site.pool
    [(waiting, workflow)] = pool.line.tasks.items()
    first, second = (dispatcher(spread=spread).actors for spread in (0.3, 0.6))
    seen = [kept(first, pool, workflow, waiting)]
    for change in (
        {},
        {"ready": [Ask("w", waiting.id, candidates=("a",))]},
        {"machines": [machine("c", 3)]},
    ):
        site.call(**change)
        seen.append(kept(second, pool, workflow, waiting))
        np.testing.assert_array_equal(seen[-1], fresh(second, pool, workflow, waiting))
    assert len({each.tobytes() for each in seen}) == len(seen)
