import threading
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from service.learning.online import learner as learner_module
from service.learning.online.buffer import BUFFERED_WINDOWS, droppable_through
from service.learning.online.learner import Learner
from service.models.loading import Model
from service.models.pool_models import PoolModels
from service.models.records import Progress
from service.models.served import ServedModels
from service.policies.architecture import Architecture
from service.simulation.in_process import simulate
from service.simulation.scenario import Arrival, Scenario
from service.storage.base import Transitions
from service.storage.opening import open_store
from support.builders import (
    dag,
    decisions_of,
    machines,
    publish,
    ruined,
    stream,
    untrained_networks,
)
from support.pools import QUICK_LEARNING, FedPool

UNGATED = ("update.window=10", "gate.enabled=false", "replay.windows=0")


@pytest.fixture(scope="module")
def transitions():
    return [d.transition for d in decisions_of(Model.load().ensemble(record=True), stream(3))]


@pytest.fixture
def store(tmp_path, redis_url):
    with closing(open_store(tmp_path, redis_url)) as store:
        yield store


@pytest.fixture
def sqlite(tmp_path):
    with closing(open_store(tmp_path, None)) as store:
        yield store


@pytest.fixture
def models(tmp_path):
    return PoolModels(tmp_path, Model.load(changes=UNGATED))


@pytest.fixture
def gated(tmp_path):
    return PoolModels(tmp_path, Model.load(changes=QUICK_LEARNING))


def buffer(store, transitions, first=1, pool="p"):
    for number, step in enumerate(transitions, first):
        data = step if isinstance(step, bytes) else step.encode()
        store.append(pool, number, b"[]", Transitions([(number, data)], 0))


def learn(store, models, learner=None):
    learner = learner or Learner(store, models)
    while learner.step():
        pass
    return models.read("p", Progress)


def test_a_window_waits_for_the_transition_after_it(store, models, transitions):
    learner = Learner(store, models)
    buffer(store, transitions[:10])
    assert learner.step() == 0
    buffer(store, transitions[10:11], first=11)
    progress = learn(store, models, learner)
    assert (models.incumbent("p").version, progress.windows) == (2, 1)
    assert (progress.cursor_in(store.id), progress.cursor_in("a store that was wiped")) == (10, 0)


def test_a_restarted_learner_goes_on_where_it_was_and_pools_stay_apart(store, models, transitions):
    buffer(store, transitions[:15])
    buffer(store, transitions[:5], pool="quiet")
    assert learn(store, models).windows == 1
    buffer(store, transitions[15:35], first=16)
    progress = learn(store, models)
    assert (progress.windows, progress.cursor, progress.live_decisions) == (3, 30, 30)
    assert progress.last_window["actors_updated"] == 5
    assert models.incumbent("quiet") is models.base


@pytest.mark.parametrize(
    "spoil", [lambda step: step._replace(feature_set="paper/1"), lambda step: b"damaged"]
)
def test_transitions_that_cannot_be_used_are_passed_over(store, models, transitions, spoil):
    buffer(store, [*map(spoil, transitions[:10]), *transitions[10:21]])
    progress = learn(store, models)
    assert (progress.windows, progress.cursor) == (1, 20)


def test_a_window_of_nan_never_spoils_the_weights(store, models, transitions):
    buffer(store, [step._replace(delay=float("nan")) for step in transitions[:41]])
    assert learn(store, models).cursor == 40
    for name, array in models.incumbent("p").weights.items():
        np.testing.assert_array_equal(array, models.base.weights[name])


def test_only_learned_or_overflowing_transitions_may_be_dropped():
    assert droppable_through(newest=50, cursor=20, window=10) == 20
    assert droppable_through(newest=5, cursor=20, window=10) == 0  # The store was wiped.
    assert droppable_through(newest=500, cursor=20, window=10) == 500 - 10 * BUFFERED_WINDOWS


def test_replays_find_what_eft_misses_and_the_gate_promotes_it(tmp_path, store):
    """The short task belongs on the slow machine, which gives 4 s. `eft` takes 5 s."""
    arrivals = [Arrival(100.0 * i, str(i), dag(short=4, long=16)) for i in range(110)]
    problem = Scenario(machines(slow=1, fast=4), arrivals)
    small = Architecture(members=3, actor_hidden=16, critic_hidden=8, prior_weight=1)
    publish(tmp_path / "start", untrained_networks(small))
    changes = ["replay.windows=12", "replay.actor_learning_rate=0.01", "update.minibatch=32"]
    models = PoolModels(
        tmp_path, Model.load(tmp_path / "start", changes=[*QUICK_LEARNING, *changes])
    )
    FedPool(store, policy=models.base.ensemble(record=True)).feed(problem)

    progress = learn(store, models)
    assert [verdict.outcome for verdict in progress.verdicts] == ["promoted", "refused"]
    assert progress.verdicts[0].candidate_over_eft == pytest.approx(0.8)
    assert progress.replayed_decisions > 20 * progress.live_decisions / 2
    promoted = models.incumbent("p")
    assert (promoted.version, promoted.manifest.learned_from) == (2, 1)
    assert simulate(problem, promoted.ensemble()).mean_flowtime == 4


def test_a_verdict_waits_for_work_that_the_candidate_has_not_seen(sqlite, gated):
    pool, learner = FedPool(sqlite), Learner(sqlite, gated)
    pool.feed(stream(4, rate=1e6))
    progress = learn(sqlite, gated, learner)
    assert (progress.windows, progress.verdicts) == (1, [])
    pool.feed(stream(3))
    assert learn(sqlite, gated, learner).verdicts == []
    pool.feed(stream(1))
    assert len(learn(sqlite, gated, learner).verdicts) == 1


def test_a_ruined_candidate_is_refused_and_learning_starts_again(sqlite, gated):
    pool = FedPool(sqlite)
    pool.feed(stream(4, rate=1e6))
    learn(sqlite, gated)
    path = gated.store("p").folder / "candidate.safetensors"
    save_file(ruined(load_file(path)), path)

    pool.feed(stream(10))
    first = learn(sqlite, gated).verdicts[0]
    assert first.outcome == "discarded"
    assert first.candidate_over_incumbent > 1.1
    name = "actors.0.head.3.weight"
    for weights in (gated.incumbent("p").weights, load_file(path)):
        assert np.vdot(weights[name], gated.base.weights[name]) > 0


def test_eft_answers_while_the_incumbent_loses_to_it(sqlite, gated):
    gated.publish("p", gated.base, ruined(gated.base.weights), {})
    served = ServedModels(gated, is_learning=True)
    assert not served["p"].overruled
    FedPool(sqlite, policy=served["p"].ensemble).feed(stream(10, rate=9))
    assert learn(sqlite, gated).verdicts[0].incumbent_loses_to_eft
    served.refresh("p")
    assert {decision.policy for decision in decisions_of(served["p"].ensemble, stream(1))} == {
        "eft"
    }

    served.pin("p", 2)
    assert not served["p"].overruled
    served.pin("p", None)
    assert served["p"].overruled
    served.roll_back("p", 2)
    assert (served["p"].model.version, served["p"].overruled) == (1, set())


def test_the_fallback_ends_when_the_incumbent_wins_again(sqlite, gated):
    gated.write("p", Progress(overruled_weights=gated.base.manifest.weights_sha256))
    served = ServedModels(gated, is_learning=True)
    pool = FedPool(sqlite, policy=served["p"].ensemble)
    pool.feed(stream(10, rate=9, shapes=["inspiral:30"]))
    assert set(pool.answers_by_policy) == {"eft"}
    learn(sqlite, gated)
    served.refresh("p")
    assert not served["p"].overruled


def test_learning_pauses_under_a_pin_and_follows_a_rollback(sqlite, models, transitions):
    served, learner = ServedModels(models, is_learning=True), Learner(sqlite, models)
    buffer(sqlite, transitions[:21])
    learn(sqlite, models, learner)
    served.pin("p", 2)
    buffer(sqlite, transitions[21:31], first=22)
    assert learner.step() == 0
    served.pin("p", None)
    served.roll_back("p", 3)
    learn(sqlite, models, learner)
    newest = models.incumbent("p")
    assert (newest.version, newest.manifest.learned_from) == (4, 2)


def test_the_learner_rests_in_proportion_to_its_work(sqlite, models, transitions, monkeypatch):
    class Stop(threading.Event):
        rested = 0

        def wait(self, timeout):
            self.rested += timeout
            if timeout < 1:
                self.set()

    buffer(sqlite, transitions[:11])
    monkeypatch.setattr(learner_module.time, "thread_time", iter([10.0, 13.5]).__next__)
    Learner(sqlite, models).run(stop := Stop(), cpu_share=0.25)
    assert stop.rested == 10.5
