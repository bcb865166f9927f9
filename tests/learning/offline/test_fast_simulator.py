"""The searches must see what the service would: the same machine and start for every task."""

from dataclasses import replace
from math import exp, sqrt

import numpy as np
import pytest

from service.core.dag import Dag
from service.core.forecast.estimates import CAUTIOUS_SHARE, deviations_for
from service.core.forecast.run_times.task_types import FIRST_NOISE
from service.core.specs import MachineSpec
from service.learning.fast_simulator.runs import dispatched, mean_flowtime, queued
from service.learning.fast_simulator.world import World
from service.learning.offline.teacher_search import features_under
from service.models.loading import Model, load_policy
from service.policies.ensemble.dispatch_actors import DispatchActors
from service.policies.features.situation import Situation
from service.simulation.in_process import simulate
from service.simulation.scenario import Arrival, Scenario
from simulator_client.files.machines import paper_machines
from simulator_client.workloads.curriculum import Curriculum
from simulator_client.workloads.dispatch_curriculum import DispatchCurriculum
from simulator_client.workloads.distortions import with_label, with_noise, with_transfers
from simulator_client.workloads.shared_nodes import SITES, shared_nodes
from support.builders import Spy, dag, machines, stream
from support.dispatching import GIB, machine, task

SLOTTED = [MachineSpec(f"m{speed}", speed, slots) for speed, slots in [(16, 6), (40, 3), (96, 4)]]
# That of a pool which learns no run times. The fast simulator's estimates never change either.
CAUTION = exp(deviations_for(CAUTIOUS_SHARE) * sqrt(FIRST_NOISE))


def assert_same_runs(scenario, world, state, outcome):
    expected = {(a.workflow_id, a.task_id): (a.machine_id, a.start) for a in outcome.attempts}
    for given, ran in zip(world.tasks, state.tasks, strict=True):
        arrival = scenario.arrivals[given["workflow"]]
        spec = arrival.dag.specs[world.shapes[given["shape"]]["position"]]
        machine_id, start = expected[arrival.workflow_id, spec.id]
        assert scenario.machines[ran["machine"]].id == machine_id
        assert ran["start"] == pytest.approx(start, rel=1e-12)
    assert mean_flowtime(state) == pytest.approx(outcome.mean_flowtime, rel=1e-12)


@pytest.mark.parametrize(
    "scenario",
    [
        stream(15, rate=9),
        stream(25, rate=54),
        stream(12, rate=900, shapes=["montage:100", "inspiral:30"]),
        stream(20, rate=30, pool=SLOTTED),
        shared_nodes(1000, 0.8, runs=25),
        shared_nodes(1001, 4.0, SITES["genomics"], runs=25),
        with_transfers(shared_nodes(1002, 0.8, SITES["training"], runs=25), 0.4, seed=1),
        with_label(stream(15), ["mDiffFit", "Inspiral"], ["s48-1", "s64-2", "s8-1"]),
        with_noise(stream(20), 0.5, seed=1),
        stream(40, rate=4000, pool=paper_machines(4, 26)),
    ],
    ids=[
        "quiet",
        "busy",
        "long line",
        "slots",
        "nodes",
        "overload",
        "transfers",
        "labels",
        "noise",
        "large pool",
    ],
)
def test_it_dispatches_exactly_as_the_real_cycle(scenario):
    model = Model.load(changes=["architecture.members=1"])
    part, world = model.parts["dispatch"], World.of(scenario, CAUTION)
    state = dispatched(world, DispatchActors.of(part.profile.architecture, part.weights))
    outcome = simulate(replace(scenario, asking="dispatch"), model.ensemble(), False)
    assert_same_runs(scenario, world, state, outcome)


@pytest.mark.parametrize(
    "scenario",
    [
        stream(30, rate=9),
        stream(30, rate=54),
        stream(30, rate=30, pool=SLOTTED),
        replace(stream(30, rate=36), asking="batch"),
        with_noise(stream(30, rate=36), 0.5, seed=1),
    ],
    ids=["quiet", "busy", "slots", "batch", "noise"],
)
def test_it_queues_exactly_as_the_real_cycle(scenario):
    teacher, world = load_policy("teacher"), World.of(scenario)._replace(scatter=0.0)
    state = queued(world, teacher.weights)
    assert_same_runs(scenario, world, state, simulate(scenario, teacher, False))


def test_it_gives_the_services_features():
    teacher, scenario, seen = load_policy("teacher"), stream(40), []
    simulate(scenario, Spy(teacher, lambda c, _: seen.append(Situation(c).candidate_features())))
    np.testing.assert_allclose(features_under(teacher.weights, scenario), seen, atol=1e-4)


def test_a_failed_task_runs_again_on_another_machine():
    scenario = Scenario(machines(slow=1, fast=4), [Arrival(0, "w", dag(a=8))], failure_rate=1)
    part, world = Model.load().parts["dispatch"], World.of(scenario)
    state = dispatched(world, DispatchActors.of(part.profile.architecture, part.weights))
    assert mean_flowtime(state) == pytest.approx(2 * world.tasks["fails_after"][0] + 8)


def test_the_curriculum_varies_and_leaves_epigenomics_out():
    rng = np.random.default_rng(0)
    scenarios = [Curriculum()(rng, 100) for _ in range(60)]
    assert {scenario.asking for scenario in scenarios} == {"single", "batch"}
    assert {scenario.arrivals[0].truth is None for scenario in scenarios} == {True, False}
    assert any(machine.slots > 1 for scenario in scenarios for machine in scenario.machines)
    assert np.ptp(np.log10([scenario.machines[0].speed for scenario in scenarios])) > 3
    types = {spec.type for s in scenarios for a in s.arrivals for spec in a.dag.specs}
    assert "mProjectPP" in types
    assert "fastqSplit" not in types


def test_the_dispatch_curriculum_has_what_users_have():
    rng = np.random.default_rng(0)
    scenarios = [DispatchCurriculum()(rng, 100) for _ in range(300)]
    dags = {arrival.dag for scenario in scenarios for arrival in scenario.arrivals}
    specs = [spec for each in dags for spec in each.specs]
    assert min(map(len, dags)) <= 5 < 500 < max(map(len, dags)) <= 1000
    for has in (lambda s: s.gpu_count, lambda s: s.labels, lambda s: s.inputs):
        assert any(map(has, specs))
    assert any(spec.workload is None for spec in specs)
    assert any(scenario.failure_rate for scenario in scenarios)
    assert "fastqSplit" not in {spec.type for spec in specs}


def test_amounts_that_do_not_add_up_exactly_leave_an_idle_machine_whole():
    parts = [task(f"t{n}", n, memory=(0.3 * n + 0.1) * GIB) for n in range(1, 7)]
    whole = task("whole", 1, parents=tuple(each.id for each in parts), memory=9.9 * GIB)
    scenario = Scenario(
        [machine("m", 8, memory=9.9 * GIB)], [Arrival(0, "w", Dag([*parts, whole]))]
    )
    part = Model.load().parts["dispatch"]
    actor = DispatchActors.of(part.profile.architecture, part.weights)
    assert mean_flowtime(dispatched(World.of(scenario), actor)) == 7
