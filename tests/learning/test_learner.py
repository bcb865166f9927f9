from contextlib import closing

import numpy as np
import pytest

from service.learning.buffer import BUFFERED_WINDOWS, droppable_through
from service.learning.learner import Learner
from service.learning.models import Model, PoolModels
from service.storage.base import Transitions
from service.storage.opening import open_store
from support.builders import decisions_of, stream


@pytest.fixture(scope="module")
def transitions():
    return [d.transition for d in decisions_of(Model.load().ensemble(record=True), stream(3))]


@pytest.fixture
def store(tmp_path, redis_url):
    with closing(open_store(tmp_path, redis_url)) as store:
        yield store


@pytest.fixture
def models(tmp_path):
    return PoolModels(tmp_path, Model.load())


def buffer(store, transitions, first=1, pool="p"):
    for number, step in enumerate(transitions, first):
        data = step if isinstance(step, bytes) else step.encode()
        store.append(pool, number, b"[]", Transitions([(number, data)], 0))


def test_a_window_waits_for_the_transition_after_it(store, models, transitions):
    learner = Learner(store, models, window=10)
    buffer(store, transitions[:10])
    assert learner.learn_pending() == 0
    buffer(store, transitions[10:11], first=11)
    assert [learner.learn_pending(), learner.learn_pending()] == [1, 0]
    model = models.newest("p")
    assert (model.manifest.version, model.windows, model.cursor_in(store.id)) == (2, 1, 10)
    assert model.cursor_in("a store that was wiped") == 0


def test_a_restarted_learner_goes_on_where_it_was_and_pools_stay_apart(store, models, transitions):
    buffer(store, transitions[:35])
    buffer(store, transitions[:5], pool="quiet")
    while Learner(store, models, window=10).learn_pending():
        pass
    model = models.newest("p")
    assert (model.windows, model.cursor_in(store.id)) == (3, 30)
    assert model.last_window["actors_updated"] == 5
    assert models.newest("quiet") is models.base


@pytest.mark.parametrize(
    "spoil", [lambda step: step._replace(feature_set="paper/1"), lambda step: b"damaged"]
)
def test_transitions_that_cannot_be_used_are_passed_over(store, models, transitions, spoil):
    buffer(store, [*map(spoil, transitions[:10]), *transitions[10:21]])
    learner = Learner(store, models, window=10)
    while learner.learn_pending():
        pass
    assert (models.newest("p").windows, models.newest("p").cursor_in(store.id)) == (1, 20)


def test_a_window_of_nan_never_spoils_the_weights(store, models, transitions):
    buffer(store, [step._replace(delay=float("nan")) for step in transitions[:41]])
    learner = Learner(store, models, window=10)
    while learner.learn_pending():
        pass
    for name, array in models.newest("p").weights.items():
        np.testing.assert_array_equal(array, models.base.weights[name])


def test_only_learned_or_overflowing_transitions_may_be_dropped():
    assert droppable_through(newest=50, cursor=20, window=10) == 20
    assert droppable_through(newest=5, cursor=20, window=10) == 0  # The store was wiped.
    assert droppable_through(newest=500, cursor=20, window=10) == 500 - 10 * BUFFERED_WINDOWS
