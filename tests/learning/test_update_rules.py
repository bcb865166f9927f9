"""Algorithm 1's parts, against values worked out by hand."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from service.learning import ppo
from service.learning.online.replay_update import _correction
from service.learning.online.window_update import WindowUpdater, aligned_steps
from service.models.profiles import UpdateSettings
from service.policies.architecture import Architecture
from service.policies.ensemble.networks import weights_of
from service.policies.ensemble.policy import Ensemble
from service.policies.features.transition import Timing, Transition
from support.builders import decisions_of, scrambled_networks, stream

SMALL = Architecture(members=3, actor_hidden=8, critic_hidden=8)


def test_dense_and_sparse_rewards():
    run = [
        SimpleNamespace(delay=delay, total_flowtime=total, typical_span=10, timing=None)
        for delay, total in [(5, 100), (0, 100), (7, 130)]
    ]
    assert ppo.rewards(run, UpdateSettings(reward="dense")) == [-0.5, 0]
    assert ppo.rewards(run, UpdateSettings(reward="sparse")) == [0, -3]


@pytest.mark.parametrize(
    ("gae_lambda", "expected"),
    [
        # Returns: -2 + 0.5 * 8 = 2, and -1 + 0.5 * 2 = 0. Each minus its state's value.
        (1.0, [0 - 4, 2 - 6]),
        # One-step errors: -1 + 3 - 4 = -2, and -2 + 4 - 6 = -4.
        (0.0, [-2, -4]),
        (0.5, [-2 + 0.25 * -4, -4]),
    ],
)
def test_an_advantage_is_return_minus_value_and_the_windows_end_is_bootstrapped(
    gae_lambda, expected
):
    settings = UpdateSettings(discount=0.5, gae_lambda=gae_lambda)
    assert ppo.advantages([-1, -2], np.array([4.0, 6.0, 8.0]), settings).tolist() == expected


def test_the_clipped_objective():
    ratio, advantage = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([1.0, 1.0, -1.0, -1.0])
    expected = (1.2 + 0.5 - 1.5 - 0.8) / 4
    assert ppo.clipped_objective(ratio, advantage, 0.2).item() == pytest.approx(expected)


def test_polyak_averaging():
    conservative, adaptive = torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(conservative.weight, 2)
    torch.nn.init.constant_(adaptive.weight, 10)
    ppo.polyak_update(conservative, adaptive, tau=0.25)
    assert (conservative.weight.item(), adaptive.weight.item()) == (4, 10)


def test_the_gradient_threshold_is_the_last_mean_plus_deviation_under_the_cap():
    control = ppo.GradientControl(cap=10)
    assert [control.admits(norm) for norm in (1, 3)] == [True, True]
    control.finish_update()
    assert control.threshold == 2 + 1
    assert [control.admits(norm) for norm in (3, 19, math.nan)] == [True, False, False]
    control.finish_update()
    assert control.threshold == 10  # 11 + 8 is above the cap.


def test_a_transition_goes_to_each_actor_that_voted_for_its_action():
    steps = [
        SimpleNamespace(action=0, votes=(0, 0, 1)),
        SimpleNamespace(action=2, votes=(1, 2, 2)),
        SimpleNamespace(action=1, votes=(1, 0, 2)),
    ]
    assert [aligned_steps(steps, actor) for actor in range(3)] == [[0, 2], [0, 1], [1]]


@pytest.fixture(scope="module")
def window():
    """41 transitions. Of the first 40, actors 0, 1 and 2 voted for 40, 20 and 10."""
    ensemble = Ensemble(SMALL, weights_of(scrambled_networks(SMALL)), 1, record=True)
    steps = [decision.transition for decision in decisions_of(ensemble, stream(2))][:41]
    return [
        step._replace(votes=tuple(step.action if i < last else -1 for last in (41, 20, 10)))
        for i, step in enumerate(steps)
    ]


def update(window, windows_before=2, **settings):
    networks = scrambled_networks(SMALL)
    before = weights_of(networks)
    updater = WindowUpdater(networks, UpdateSettings(actor_learning_rate=1e-3, **settings))
    statistics = updater.update(window, windows_before, np.random.default_rng(0))
    return before, weights_of(networks), statistics


def changed(before, after, group):
    return {
        int(name.split(".")[1])
        for name in before
        if name.startswith(group) and not np.array_equal(before[name], after[name])
    }


def test_only_actors_above_the_update_threshold_learn(window):
    before, after, statistics = update(window)
    assert changed(before, after, "actors") == {0, 1}  # A quarter of 40 is not above a quarter.
    assert statistics["actors_updated"] == 2


def test_an_actor_learns_nothing_from_steps_that_it_did_not_vote_for(window):
    def with_other_fields_from(first):
        return [s._replace(field=s.field._replace(prior=s.field.prior * 2)) if i >= first else s
                for i, s in enumerate(window)]  # fmt: skip

    _, plain, _ = update(window)
    _, altered, _ = update(with_other_fields_from(20))
    assert changed(plain, altered, "actors") == {0}


def test_only_critics_learn_during_the_warm_up(window):
    before, after, _ = update(window, windows_before=1)
    assert changed(before, after, "actors") == set()
    assert changed(before, after, "adaptive") == {0, 1, 2}


def test_conservative_critics_only_follow_their_adaptive_twins(window):
    before, after, _ = update(window, polyak=0.1)
    for name in (name for name in before if name.startswith("conservative")):
        twin = before[name.replace("conservative", "adaptive")]
        np.testing.assert_allclose(after[name], 0.9 * before[name] + 0.1 * twin, atol=1e-6)


def test_a_large_gradient_is_dropped_and_not_rescaled(window):
    before, after, statistics = update(window, max_gradient_norm=1e-9)
    assert statistics["dropped_gradient_share"] == 1
    assert changed(before, after, "actors") == set()


def test_without_gradient_control_no_finite_gradient_is_dropped(window):
    before, after, statistics = update(window, max_gradient_norm=1e-9, gradient_control=False)
    assert statistics["dropped_gradient_share"] == 0
    assert changed(before, after, "actors") == {0, 1}


def test_without_decision_alignment_every_actor_learns(window):
    before, after, _ = update(window, decision_aligned=False)
    assert changed(before, after, "actors") == {0, 1, 2}


def test_waiting_counts_in_the_reward_and_time_sets_the_discount():
    def step(time, workflow, projected_finish, delay):
        timing = Timing(time, workflow, projected_finish)
        return Transition("", None, None, 0, (), delay, 0.0, 100.0, timing)

    # Workflow 1 waited for 30 s between its decisions, which its own `delay` does not show.
    steps = [step(0, 1, 50, 10), step(0, 2, 80, 0), step(2, 1, 85, 5), step(3, 2, 80, 0)]
    settings = UpdateSettings(discount=0.9)
    assert ppo.rewards(steps, settings) == pytest.approx([-0.1, 0, -0.35])
    assert ppo.discounts(steps, settings) == pytest.approx([1, 0.81, 0.9])


@pytest.mark.parametrize(("kl", "factor"), [(-1e-9, 1.5), (0, 1.5), (0.01, 1), (math.nan, 1)])
def test_the_step_size_is_steered_by_any_divergence_that_can_be_measured(kl, factor):
    assert _correction(0.01, kl) == factor
