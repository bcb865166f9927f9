from collections import Counter

import numpy as np
import pytest
from msgspec import structs

from service.core.dag import Dag
from service.core.specs import MAX_SPEED, MAX_WORKLOAD, MIN_SPEED, MachineSpec
from service.models.loading import Model
from service.policies.architecture import Architecture, Voting
from service.policies.arrays import softmax
from service.policies.ensemble.networks import weights_of
from service.policies.ensemble.policy import Ensemble
from service.policies.ensemble.tally import critic_set_for
from service.policies.ensemble.voting import most_voted
from service.policies.features.candidate_features import NAMES
from service.policies.features.situation import Situation
from service.policies.features.transition import Transition
from service.policies.rules import EFT
from service.simulation.in_process import simulate
from service.simulation.scenario import Arrival, Scenario
from support.builders import (
    context_for,
    dag,
    decisions_of,
    machines,
    pool_with,
    scrambled_networks,
    stream,
    untrained_networks,
)

ALL_DIFFERENT = [MachineSpec(f"m{i}", 8 + 3.7 * i) for i in range(30)]


def ensemble_of(networks, **options):
    return Ensemble(networks.architecture, weights_of(networks), 1, **options)


@pytest.mark.parametrize("pool", [None, ALL_DIFFERENT])
def test_an_untrained_ensemble_is_eft(pool):
    scenario = stream(30, pool=pool)
    ensemble = ensemble_of(untrained_networks(Architecture()))
    assert {decision.policy for decision in decisions_of(ensemble, scenario)} == {"raise"}
    assert simulate(scenario, ensemble) == simulate(scenario, EFT)


def test_the_shipped_ensemble_beats_eft():
    scenario = stream(150, rate=36)
    mean = simulate(scenario, Model.load().ensemble()).mean_flowtime
    assert scenario.lower_bound < mean < 0.95 * simulate(scenario, EFT).mean_flowtime


def test_units_do_not_matter():
    # Powers of two scale floats exactly.
    scenario, seconds, work = stream(20), 2.0**-10, 2.0**20
    rescaled = Scenario(
        [MachineSpec(m.id, m.speed * work / seconds) for m in scenario.machines],
        [
            Arrival(
                each.time * seconds,
                each.workflow_id,
                Dag(structs.replace(s, workload=s.workload * work) for s in each.dag.specs),
            )
            for each in scenario.arrivals
        ],
    )
    ensemble = Model.load().ensemble()
    assert simulate(rescaled, ensemble).placements == simulate(scenario, ensemble).placements
    assert {decision.policy for decision in decisions_of(ensemble, rescaled)} == {"raise"}


def test_the_majority_decides_and_the_chosen_critics_settle_a_tie():
    ensemble = ensemble_of(scrambled_networks(Architecture(prior_weight=0)), record=True)
    overruled = 0
    for number, decision in enumerate(decisions_of(ensemble, stream(12))):
        step = decision.transition
        leaders = most_voted(step.votes)
        assert step.action in leaders
        assert bool(decision.tie_break) == (len(leaders) > 1)
        if len(leaders) == 2:
            preferred = {}
            for name, critics in ensemble.tally.critics.items():
                first, second = critics.action_values(step.system, step.field)[:, leaders].T
                preferred[name] = leaders[int((second > first).sum() > 2)]
            assert step.action == preferred[critic_set_for(number)]
            overruled += len(set(preferred.values())) == 2
    assert overruled > 5, "the two sets of critics should often differ"


def test_each_set_of_critics_is_picked_half_the_time():
    assert Counter(map(critic_set_for, range(4000)))["adaptive"] == pytest.approx(2000, abs=120)


def test_the_ablations_aggregate_as_they_say():
    networks = scrambled_networks(Architecture(prior_weight=0))

    def run(**voting):
        ensemble = ensemble_of(networks, record=True, voting=Voting(**voting))
        return ensemble, [(d, d.transition) for d in decisions_of(ensemble, stream(8))]

    ensemble, steps = run(aggregation="probability")
    for decision, step in steps:
        assert step.action == softmax(ensemble.actors.scores(step.field)).mean(axis=0).argmax()
        assert decision.tie_break is None
    assert any(step.action not in most_voted(step.votes) for _, step in steps)

    ensemble, steps = run(aggregation="value", critic_sets="adaptive")
    ties = [(decision, step) for decision, step in steps if decision.tie_break]
    assert len(ties) > 10
    for decision, step in ties:
        leaders = most_voted(step.votes)
        values = (
            ensemble.tally.critics["adaptive"].action_values(step.system, step.field).mean(axis=0)
        )
        assert decision.tie_break.critics == "adaptive"
        assert values[step.action] == values[leaders].max()


def test_an_overruled_ensemble_answers_as_eft_and_keeps_its_votes():
    networks = scrambled_networks(Architecture(prior_weight=0))
    ensemble, scenario = ensemble_of(networks, record=True, overruled=True), stream(5)
    assert simulate(scenario, ensemble) == simulate(scenario, EFT)
    decisions = decisions_of(ensemble, scenario)
    assert {(decision.policy, decision.model_version) for decision in decisions} == {("eft", None)}
    assert any(d.transition.action not in d.transition.votes for d in decisions)


@pytest.mark.parametrize(
    ("group", "name"),
    [
        *(("actors", name) for name in ("gat1.lin.weight", "gat2.lin.weight", "head.0.weight")),
        *(("adaptive", name) for name in ("gat1.lin.weight", "gat2.lin.weight")),
    ],
)
def test_weights_of_the_wrong_shape_never_reach_compiled_code(name, group):
    weights = weights_of(scrambled_networks(Architecture(members=1)))
    weights[f"{group}.0.{name}"] = weights[f"{group}.0.{name}"][:, :3]
    with pytest.raises(ValueError, match=name):
        Ensemble(Architecture(members=1), weights, 1)


@pytest.mark.parametrize("name", ["gat1.att_src", "gat2.lin.weight", "head.1.weight"])
def test_eft_answers_when_the_model_fails(name):
    weights = weights_of(scrambled_networks(Architecture()))
    weights[f"actors.2.{name}"] *= np.nan
    pool = pool_with(dag(a=1), slow=1, fast=2)
    decision = Ensemble(Architecture(), weights, 1).decide(context_for(pool, "a"))
    assert (decision.option.machine.id, decision.policy, decision.model_version) == (
        "fast",
        "eft",
        None,
    )
    assert decision.failure is not None


@pytest.mark.parametrize("workloads", [(0, 0), (0, MAX_WORKLOAD), (MAX_WORKLOAD, 1e-300)])
@pytest.mark.parametrize("speeds", [(1, 1), (MIN_SPEED, MAX_SPEED), (MIN_SPEED, 2 * MIN_SPEED)])
def test_the_ensemble_itself_answers_at_the_extremes(workloads, speeds):
    workflow = dag(a=workloads[0], b=workloads[1], c=(workloads[0], "a", "b"))
    arrivals = [Arrival(time, str(time), workflow) for time in (0, 1.7e9)]
    scenario = Scenario(machines(x=speeds[0], y=speeds[1]), arrivals)
    decisions = decisions_of(Model.load().ensemble(record=True), scenario)
    assert [decision.failure for decision in decisions] == [None] * 6


def test_the_lookahead_sees_a_more_urgent_sibling():
    pool = pool_with(dag(short=4, long=16), slow=1, fast=4)
    situation = Situation(context_for(pool, "short"))
    ratios = np.expm1(situation.candidate_features()[:, NAMES.index("lookahead_delay")])
    # The workflow ends after 4 s if the task goes on the slow machine, and after 5 s if not.
    assert ratios * situation.unit == pytest.approx([0, 1], abs=1e-5)


def test_delays_add_up_to_flowtime_above_the_lower_bound():
    scenario, ensemble = stream(25), Model.load().ensemble(record=True)
    delays = [decision.transition.delay for decision in decisions_of(ensemble, scenario)]
    excess = simulate(scenario, ensemble).mean_flowtime - scenario.lower_bound
    assert sum(delays) / 25 == pytest.approx(excess)


def test_a_transition_survives_storage():
    for decision in decisions_of(Model.load().ensemble(record=True), stream(2)):
        np.testing.assert_equal(
            Transition.decode(decision.transition.encode()), decision.transition
        )
