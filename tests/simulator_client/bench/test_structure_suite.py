from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from service.learning.fast_simulator.world import World
from service.models.loading import Model, load_policy
from service.policies.ensemble.dispatch_actors import untrained_actor
from service.policies.rules import EFT
from service.simulation.in_process import simulate
from simulator_client.bench import runner
from simulator_client.bench.flowtime.structure import active_graph_units
from simulator_client.bench.frame import Options
from simulator_client.workloads.structures import joins


def test_a_case_gives_each_ablation_beside_the_rule(tmp_path):
    options = Options(
        workflows=3, seed=1000, out=tmp_path, start_workers=lambda: ThreadPoolExecutor(1)
    )
    result = runner.run(["structure"], "joins", options)["measurements"]["structure"]
    figures = {each["name"].removeprefix("joins: "): each["value"] for each in result["figures"]}
    ours, rule = (simulate(joins(1000, 60), each) for each in (load_policy("raise"), EFT))
    ratio = ours.mean_flowtime / rule.mean_flowtime
    assert figures["the ensemble, over the rule"] == pytest.approx(ratio)
    assert figures["trained for it, active graph units"] > 0
    assert sum(name.endswith("over the ensemble") for name in figures) == 3


def test_a_unit_that_always_gives_zero_is_not_counted():
    architecture = Model.load().parts["dispatch"].profile.architecture
    actor = untrained_actor(architecture, np.random.default_rng(0))
    actor["gat2.bias"] = np.array([100, 100, 100, -100], np.float32)
    assert active_graph_units(actor, World.of(joins(1000, 60))) == 3
