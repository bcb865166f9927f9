from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec.structs import replace as replace_field

from service.core.commands import Submission
from service.core.dag import Dag
from service.models.loading import Model, load_policy
from service.policies.architecture import Voting
from service.policies.dispatch.candidates import MOST_CANDIDATES
from service.policies.dispatch_rule import DISPATCHING
from service.policies.ensemble import dispatch_scores
from service.policies.ensemble.batches import ActorBatch, ActorGraphs
from service.policies.features.transition import Transition
from service.policies.rules import EFT
from service.scheduling.requests.asks import Ask
from service.simulation.in_process import simulate
from service.simulation.scenario import Arrival, Scenario
from simulator_client.workloads.distortions import with_transfers, without_workloads
from simulator_client.workloads.shared_nodes import shared_nodes, urgent_mix
from support.builders import Spy, dag, decisions_of, dispatcher, machines, stream, with_rates
from support.dispatching import Site, machine, placed, task

PAPER = replace(stream(8, rate=200), asking="dispatch")
NODES = shared_nodes(1000, 3.0, runs=10)
# Waiting and delay cost it nothing, and every second on a machine costs much.
LAZY = {"run_time": 4, "speed": -4, "wait": -4} | dict.fromkeys(
    ("reserved_delay", "likely_delay", "further_delay"), -4
)


def rated(**rates):
    model = Model.load()
    return model.with_weights("dispatch", with_rates(model, **rates)).ensemble()


@pytest.mark.parametrize("scenario", [PAPER, replace(PAPER, asking="defer"), NODES])
def test_untrained_it_is_the_rule(scenario):
    assert simulate(scenario, dispatcher()) == simulate(scenario, EFT)


@pytest.mark.parametrize(
    ("policy", "asking", "names"),
    [
        ("raise", "dispatch", {("raise", 1, 5)}),
        ("raise", "defer", {("raise", 1, 5)}),
        ("raise-paper", "dispatch", {("rule", None, 0)}),
        ("eft", "defer", {("defer", None, 0)}),
    ],
)
def test_who_decides_where_tasks_can_wait(policy, asking, names):
    decisions = decisions_of(load_policy(policy), replace(stream(2), asking=asking))
    assert {(d.policy, d.model_version, len(d.votes)) for d in decisions} == names


def test_the_weights_decide_whether_a_task_waits():
    """The second task ends at 9 s if it waits for the fast machine, and at 12 s on the slow one."""
    scenario = Scenario(
        machines(slow=1, fast=3), [Arrival(0, "w", dag(a=15, b=12))], asking="dispatch"
    )
    assert simulate(scenario, rated()).mean_flowtime == 9
    assert simulate(scenario, rated(wait=4)).mean_flowtime == 12


def test_the_weights_decide_the_order():
    arrivals = [Arrival(0, "short", dag(a=1)), Arrival(0, "long", dag(a=10))]
    scenario = Scenario(machines(m=1), arrivals, asking="dispatch")
    assert simulate(scenario, rated()).flowtimes == [1, 11]
    assert simulate(scenario, rated(order=[-4, 0, 0, 0, -4, 0, 0, 0])).flowtimes == [11, 10]


@pytest.mark.parametrize("scenario", [PAPER, with_transfers(without_workloads(NODES), 0.3, 1)])
def test_training_and_serving_give_the_same_scores(scenario, monkeypatch):
    ballots, real = [], dispatch_scores.CycleScores.ballot

    def kept(self, context):
        ballots.append(ballot := real(self, context))
        return ballot

    monkeypatch.setattr(dispatch_scores.CycleScores, "ballot", kept)
    simulate(scenario, ensemble := dispatcher(spread=0.3, members=2))
    batch = ActorBatch.of([ActorGraphs.of(ballot.field) for ballot in ballots])
    with torch.no_grad():
        logits = torch.stack([actor(batch) for actor in ensemble.networks.actors], dim=1).numpy()
    for ballot, row in zip(ballots, logits, strict=True):
        np.testing.assert_allclose(row[:, : len(ballot.rows)], ballot.scores(), atol=5e-3)


def test_the_critics_settle_ties_unless_they_are_switched_off():
    ties = [d for d in decisions_of(dispatcher(spread=0.5, members=2), PAPER) if d.tie_break]
    assert {d.tie_break.critics for d in ties} == {"adaptive", "conservative"}
    assert all(
        d.tie_break.mean_ranks[d.option] == min(d.tie_break.mean_ranks.values()) for d in ties
    )
    without = dispatcher(spread=0.5, members=2, voting=Voting(aggregation="prior"))
    decisions = decisions_of(without, PAPER)
    assert any(len({*d.votes}) == 2 for d in decisions)
    assert not any(d.tie_break for d in decisions)


def test_each_task_that_starts_has_one_transition_that_survives_storage():
    steps = [d.transition for d in decisions_of(dispatcher(record=True), NODES) if d.transition]
    assert len(steps) == NODES.task_count
    for step in steps[::20]:
        read = Transition.decode(step.encode())
        assert (read.feature_set, read.timing) == ("dispatch/2", step.timing)
        np.testing.assert_array_equal(read.field.candidates, step.field.candidates)


def test_an_overruled_ensemble_answers_as_the_rule_and_still_votes():
    ensemble = dispatcher(spread=1, record=True, overruled=True)
    assert simulate(PAPER, ensemble) == simulate(PAPER, EFT)
    decisions = decisions_of(ensemble, PAPER)
    assert {d.policy for d in decisions} == {"rule"}
    assert any(any(d.transition.votes) for d in decisions if d.transition)


@pytest.mark.parametrize("broken", [{"wait": np.nan}, {"order": [np.nan] * 8}])
def test_the_rule_answers_if_the_model_fails(broken):
    scenario = Scenario(machines(a=1), [Arrival(0, "w", dag(a=1, b=2, c=3))], asking="dispatch")
    for each in (scenario, PAPER) if "order" in broken else (scenario,):
        assert simulate(each, rated(**broken)) == simulate(each, EFT)
    decisions = decisions_of(rated(**broken), PAPER)
    failed = {(d.policy, type(d.failure)) for d in decisions if d.failure}
    assert failed == {("rule", FloatingPointError)}


@pytest.mark.parametrize("seed", range(3))
def test_no_weights_overcommit_or_leave_work_undone(seed):
    """The simulated engine raises an error for an assignment that cannot start."""
    outcome = simulate(urgent_mix(1000 + seed, runs=12), dispatcher(seed, spread=3))
    assert None not in outcome.flowtimes


@pytest.mark.parametrize("seed", range(4))
def test_no_weights_override_priorities_or_shares(seed):
    site = Site(machine("a", 4), machine("b", 4, speed=2), policy=dispatcher(seed, spread=3))
    workflows = [
        Submission(name, Dag(task(f"{name}{n}", 10 + n) for n in range(9)), **terms)
        for name, terms in {
            "low": {"owner": "ana"},
            "high": {"owner": "ana", "priority": 1},
            "other": {"owner": "bo"},
        }.items()
    ]
    ready = [Ask(w.id, spec.id) for w in workflows for spec in w.dag.specs]
    started = [
        name.rstrip("0123456789") for name in placed(site.call(workflows=workflows, ready=ready))
    ]
    assert sorted(started) == ["high"] * 4 + ["other"] * 4


def test_no_weights_starve_a_task():
    """It would gladly wait for the fast machine, which short workflows keep busy for ever."""
    others = [Arrival(2.0 * n, str(n), dag(a=8)) for n in range(1, 400)]
    scenario = Scenario(
        machines(slow=1, fast=4),
        [Arrival(1, "first", dag(a=8)), Arrival(1.5, "w", dag(a=40)), *others],
    )
    worst = rated(order=[4, 0, 0, 0, 4, 0, 4, 0], **LAZY)
    assert simulate(replace(scenario, asking="dispatch"), worst).flowtimes[1] < 150


def test_a_model_cannot_make_a_protected_task_later_than_the_rule_would():
    seen = []

    def look(context, decision):
        if context.turn.is_protected:
            seen.append((decision.option, DISPATCHING.best(context)))

    simulate(urgent_mix(1000, runs=20), Spy(dispatcher(1, spread=3), look))
    assert len(seen) > 20
    assert all(o.start <= r.start and o.finish <= r.finish + 1e-6 for o, r in seen)


def test_a_call_scores_a_bounded_shortlist(monkeypatch):
    counts, real = [], dispatch_scores._median_key
    monkeypatch.setattr(dispatch_scores, "_median_key", lambda *a: counts.append(1) or real(*a))

    def scored(waiting):
        pool = [machine(f"m{n}", speed=1 + n / 100) for n in range(60)]
        site = Site(*pool, policy=load_policy("raise"), validates=False)
        workflows = [Submission(f"w{n}", Dag([task("t", 10 + n % 7)])) for n in range(waiting)]
        first = site.call(workflows=workflows, ready=[Ask(f"w{n}", "t") for n in range(waiting)])
        assert max(len(each.decision.scored) for each in first.assignments) <= MOST_CANDIDATES
        counts.clear()
        assert site.finish(first.assignments[0].assignment.workflow_id, "t", time=5).assignments
        return len(counts)

    assert max(scored(300), scored(3000)) < 40


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_units_make_no_difference(scale):
    def flowtimes(factor):
        pool = [replace_field(m, speed=m.speed * factor) for m in PAPER.machines]
        arrivals = [
            a._replace(dag=Dag(replace_field(s, workload=s.workload * factor) for s in a.dag.specs))
            for a in PAPER.arrivals
        ]
        scenario = Scenario(pool, arrivals, asking="dispatch")
        return simulate(scenario, load_policy("raise"), learns_estimates=False).flowtimes

    assert flowtimes(scale) == flowtimes(1)


def test_tasks_without_any_work_are_no_failure():
    scenario = Scenario(machines(a=1, b=2), [Arrival(0, "w", dag(a=0, b=(0, "a"), c=0))])
    decisions = decisions_of(
        Model.load().ensemble(record=True), replace(scenario, asking="dispatch")
    )
    assert {d.policy for d in decisions} == {"raise"}
    assert all(np.isfinite(d.transition.field.candidates).all() for d in decisions if d.transition)


@pytest.mark.parametrize(("deadline", "flowtime"), [(None, 100), (60, 10)])
def test_no_weights_put_a_workflow_with_a_deadline_on_a_slower_machine(deadline, flowtime):
    rival = Arrival(0, "rival", Dag([task("t", 1000, labels=("own",))]))
    pool = [*machines(slow=1, fast=10), machine("own", labels=("own",))]
    scenario = Scenario(pool, [rival, Arrival(1, "w", dag(a=100), deadline=deadline)])
    thrifty = rated(speed=4, run_time=-4, further_delay=-4)
    assert simulate(replace(scenario, asking="dispatch"), thrifty).flowtimes[1] == flowtime
