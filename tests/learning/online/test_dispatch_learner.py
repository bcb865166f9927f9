"""Online learning on pools whose tasks can wait."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from service.core.dag import Dag
from service.core.specs import TaskSpec
from service.learning.online.learner import Learner
from service.models.loading import Model
from service.models.pool_models import PoolModels
from service.models.records import Progress
from service.models.served import ServedModels
from service.simulation.in_process import simulate
from service.simulation.scenario import Arrival, Scenario
from service.storage.opening import open_store
from support.builders import dag, decisions_of, machines, stream, with_rates
from support.pools import QUICK_LEARNING, FedPool

RELEASED_MODELS = Path(__file__).parents[2] / "storage/fixtures/format-1/sqlite/models"


@pytest.fixture
def store(tmp_path):
    with closing(open_store(tmp_path, None)) as store:
        yield store


def learn(store, models):
    learner = Learner(store, models)
    while learner.step():
        pass
    return models.read("p", Progress)


def starting_from(tmp_path, changes=(), **rates):
    model = Model.load(changes=[*QUICK_LEARNING, *changes])
    return PoolModels(tmp_path, model.with_weights("dispatch", with_rates(model, **rates)))


@pytest.mark.parametrize("asking", ["dispatch", "defer"])
def test_replays_find_what_the_rule_misses_and_the_gate_promotes_it(tmp_path, store, asking):
    """The rule gives a long task the fast machine, just before work that can run only there."""
    only_there = Dag([TaskSpec("a", 4, candidates=("fast",))])
    arrivals = [
        Arrival(100.0 * n + delay, f"{n}-{delay}", only_there if delay else dag(a=40))
        for n in range(45)
        for delay in (0, 1, 2)
    ]
    problem = Scenario(machines(slow=3.8, fast=4), arrivals, asking=asking)
    models = starting_from(tmp_path, ["replay.generations=12", "replay.search_step=0.2"])
    FedPool(store, policy=models.base.ensemble(record=True)).feed(problem)

    progress = learn(store, models)
    first = progress.verdicts[0]
    assert (first.part, first.outcome, progress.failures) == ("dispatch", "promoted", 0)
    assert first.candidate_over_rule < 0.8
    assert progress.last_window["critic_loss"] > 0
    learned = PoolModels(tmp_path, models.base).incumbent("p")
    before, after = (simulate(problem, m.ensemble()).mean_flowtime for m in (models.base, learned))
    assert after < 0.8 * before
    assert (learned.manifest.feature_version, learned.parts["assign"].is_own) == (2, False)


def test_the_rule_answers_while_the_dispatcher_loses_to_it_and_assign_is_untouched(tmp_path, store):
    models = starting_from(tmp_path, speed=4, further_delay=-4, likely_delay=-4)
    served = ServedModels(models, is_learning=True)
    FedPool(store, policy=served["p"].ensemble).feed(replace(stream(10), asking="dispatch"))
    assert learn(store, models).verdicts[0].incumbent_loses_to_rule
    served.refresh("p")
    for asking, policy in {"dispatch": "rule", "defer": "defer", "single": "raise"}.items():
        decisions = decisions_of(served["p"].ensemble, replace(stream(1), asking=asking))
        assert {decision.policy for decision in decisions} == {policy}


def test_a_pool_that_learned_under_the_first_release_keeps_that_model_for_assign(tmp_path):
    [released] = RELEASED_MODELS.glob("raise/*/v000002")
    models = PoolModels(tmp_path, Model.load())
    shutil.copytree(released, models.store("p").folder / released.name)
    old, stored = models.incumbent("p"), models.store("p").load(2)
    assert (old.version, old.manifest.feature_version) == (2, 1)
    dispatched = replace(stream(3), asking="dispatch")
    assert simulate(dispatched, old.ensemble()) == simulate(dispatched, models.base.ensemble())

    models.publish("p", old, with_rates(old, wait=1), {}, "dispatch")
    new = PoolModels(tmp_path, Model.load()).incumbent("p")
    assert (new.version, new.manifest.feature_version) == (3, 2)
    np.testing.assert_equal(new.weights, stored.weights)
    np.testing.assert_equal(new.parts["dispatch"].weights, with_rates(old, wait=1))
    assert simulate(stream(3), new.ensemble()) == simulate(stream(3), old.ensemble())


def test_a_version_that_has_learned_only_assign_is_stored_as_the_first_release_reads_it(tmp_path):
    models = PoolModels(tmp_path, Model.load())
    models.publish("p", models.base, models.base.weights, {})
    manifest = json.loads((models.store("p").path(2) / "manifest.json").read_text())
    assert (manifest["feature_version"], manifest["settings"]) == (1, models.base.manifest.settings)


def test_a_part_that_is_seldom_asked_is_judged_too(tmp_path, store):
    models = starting_from(tmp_path, speed=4, further_delay=-4, likely_delay=-4)
    pool = FedPool(store, policy=models.base.ensemble(record=True))
    for asking in ["single", "single", "dispatch"] * 6:
        pool.feed(replace(stream(2, shapes=["cybershake:16"]), asking=asking))
    assert {verdict.part for verdict in learn(store, models).verdicts} == {"assign", "dispatch"}


def test_a_fallback_follows_the_parts_own_weights(tmp_path):
    models = starting_from(tmp_path, wait=1)
    lost = {name: part.checksum for name, part in models.base.parts.items()}
    models.write(
        "p", Progress(overruled_weights=lost["assign"], overruled_dispatch_weights=lost["dispatch"])
    )
    assert ServedModels(starting_from(tmp_path, wait=2), True)["p"].overruled == {"assign"}
    models.publish("p", models.base, with_rates(models.base), {}, "dispatch")
    served = ServedModels(models, is_learning=True)
    assert served["p"].overruled == {"assign"}
    served.roll_back("p", 2)
    assert served["p"].overruled == {"assign", "dispatch"}


def test_each_part_falls_back_by_its_own_gate(tmp_path):
    model, ungated = Model.load(), Model.load(changes=["gate.enabled=false"])
    model = replace(model, parts={**model.parts, "assign": ungated.parts["assign"]})
    models, lost = PoolModels(tmp_path, model), {n: p.checksum for n, p in model.parts.items()}
    models.write(
        "p", Progress(overruled_weights=lost["assign"], overruled_dispatch_weights=lost["dispatch"])
    )
    assert ServedModels(models, is_learning=True)["p"].overruled == {"dispatch"}


def test_the_widths_that_suit_assign_do_not_spoil_a_learned_dispatcher(tmp_path):
    changes = ["architecture.actor_hidden=64", "architecture.features=default"]
    models = PoolModels(tmp_path, Model.load(changes=changes))
    models.publish("p", models.base, with_rates(models.base), {}, "dispatch")
    assert PoolModels(tmp_path, models.base).incumbent("p").version == 2
