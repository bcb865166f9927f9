"""A problem with a known answer, which earliest finish gets wrong.

Each workflow has a short task, asked about first, and a long one. The short one belongs on the
slow machine, which gives the lower bound of 4 s. `eft` puts it on the fast one and takes 5 s.
"""

import numpy as np
from torch.optim import Adam

from service.learning import ppo
from service.learning.online.window_update import WindowUpdater
from service.learning.rollouts import GreedyActors, SamplingActors
from service.models.profiles import UpdateSettings
from service.policies.architecture import Architecture
from service.policies.ensemble.networks import weights_of
from service.policies.ensemble.policy import Ensemble
from service.simulation.in_process import simulate
from service.simulation.scenario import Arrival, Scenario
from support.builders import dag, decisions_of, machines, untrained_networks

PROBLEM = Scenario(
    machines(slow=1, fast=4),
    [Arrival(100.0 * i, str(i), dag(short=4, long=16)) for i in range(100)],
)
SMALL = Architecture(members=1, actor_hidden=16, critic_hidden=8, prior_weight=1)
SETTINGS = UpdateSettings(
    minibatch=64,
    discount=0.9,
    actor_epochs=4,
    critic_epochs=2,
    critic_learning_rate=0.01,
    critic_warmup_windows=10,
)


def test_ppo_finds_the_best_schedule():
    networks, rng = untrained_networks(SMALL), np.random.default_rng(0)
    actor, critic = networks.actors[0], networks.adaptive[0]
    actor_optimizer, critic_optimizer = Adam(actor.parameters(), 0.01), Adam(critic.parameters())
    assert simulate(PROBLEM, GreedyActors(SMALL, [actor])).mean_flowtime == 5

    for _ in range(15):
        policy = SamplingActors(SMALL, [actor], rng)
        simulate(PROBLEM, policy)
        experience = ppo.Experience([policy.transitions], [critic], SETTINGS)
        ppo.update_critic(critic, critic_optimizer, experience, SETTINGS, rng)
        control = ppo.GradientControl(enabled=False)
        ppo.update_actor(actor, actor_optimizer, control, experience, SETTINGS, rng)
    assert simulate(PROBLEM, GreedyActors(SMALL, [actor])).mean_flowtime == 4


def test_the_adaptive_critics_learn_the_true_values():
    networks, rng = untrained_networks(SMALL), np.random.default_rng(0)
    ensemble = Ensemble(SMALL, weights_of(networks), 1, record=True)
    window = [decision.transition for decision in decisions_of(ensemble, PROBLEM)]
    settings = SETTINGS.model_copy(update={"discount": 0.5, "critic_warmup_windows": 99})
    updater = WindowUpdater(networks, settings)
    for number in range(25):
        updater.update(window, number, rng)

    # The long task is delayed by a quarter of a span: V(long) = -1/4 + V(short) / 2, and
    # V(short) = V(long) / 2.
    critics = Ensemble(SMALL, weights_of(networks), 2).tally.critics["adaptive"]
    values = [critics.action_values(s.system, s.field)[0, s.action] for s in window[100:102]]
    np.testing.assert_allclose(values, [-1 / 6, -1 / 3], atol=0.03)
