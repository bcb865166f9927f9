"""The teacher's search must see what the service would."""

from dataclasses import replace

import numpy as np
import pytest

from service.core.specs import MachineSpec
from service.learning.offline.quick_simulator import NO_RECORD, World, mean_flowtime
from service.learning.offline.teacher_search import features_under
from service.models.loading import load_policy
from service.policies.features.situation import Situation
from service.simulation.in_process import simulate
from simulator_client.workloads.curriculum import Curriculum
from simulator_client.workloads.distortions import with_noise
from support.builders import Spy, stream

SLOTTED = [MachineSpec(f"m{speed}", speed, slots) for speed, slots in [(16, 6), (40, 3), (96, 4)]]


@pytest.mark.parametrize(
    "scenario",
    [
        stream(30, rate=9),
        stream(30, rate=54),
        stream(30, rate=30, pool=SLOTTED),
        replace(stream(30, rate=9, shapes=["sipht:30"]), asking="batch"),
    ],
    ids=["quiet", "busy", "slots", "batch"],
)
def test_it_gives_the_real_simulators_flowtime(scenario):
    teacher = load_policy("teacher")
    quick = mean_flowtime(World.of(scenario), teacher.weights, NO_RECORD)
    assert quick == pytest.approx(simulate(scenario, teacher).mean_flowtime, rel=1e-3)


def test_it_gives_the_services_features():
    teacher, scenario, seen = load_policy("teacher"), stream(40), []
    simulate(scenario, Spy(teacher, lambda c, _: seen.append(Situation(c).candidate_features())))
    np.testing.assert_allclose(features_under(teacher.weights, scenario), seen, atol=1e-4)


def test_it_stays_near_the_real_simulator_under_noise():
    teacher, scenario = load_policy("teacher"), with_noise(stream(150, rate=18), 0.5, seed=1)
    quick = mean_flowtime(World.of(scenario), teacher.weights, NO_RECORD)
    assert quick == pytest.approx(simulate(scenario, teacher).mean_flowtime, rel=0.1)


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
