import numpy as np
import pytest
import torch
from torch import nn

from service.core.specs import MachineSpec
from service.models.loading import load_policy
from service.policies.baselines.erl_dws import ErlDws, untrained_weights
from service.policies.baselines.gphh import Gphh, encode_tree
from service.policies.rules import EFT, RULES
from service.settings import POLICY_NAMES
from service.simulation.in_process import simulate
from support.builders import decisions_of, stream
from support.processes import post

LEARNED = [name for name in POLICY_NAMES if name not in RULES]


def tree(text):
    return Gphh({"tree": encode_tree(text.split())})


@pytest.mark.parametrize("name", LEARNED)
def test_each_shipped_policy_has_learned_and_decides_for_itself(name):
    policy, scenario = load_policy(name), stream(20, rate=9)
    assert (
        simulate(scenario, policy).mean_flowtime < simulate(scenario, RULES["heft"]).mean_flowtime
    )
    large = stream(1, pool=[MachineSpec(f"m{i}", 8 + i) for i in range(200)])
    assert {decision.policy for decision in decisions_of(policy, large)} == {name}


@pytest.mark.parametrize("name", LEARNED)
def test_each_can_be_served(open_client, name):
    client = open_client(policy=name)
    post(client, "/machines", machines=[{"id": "slow", "speed": 1}, {"id": "fast", "speed": 9}])
    answer = post(client, "/assign", task_id="a", task={"workload": 9})
    assert (answer["policy"], answer["model_version"]) == (name, 1)
    assert client.get("/status").json()["policy"] == name


def test_a_tree_is_read_in_prefix_order():
    features = np.zeros((2, 9))
    features[:, :3] = [[6, 2, 1], [6, 0, 4]]
    rule = tree("subtract divide task_size workflow_work_left children")
    assert rule.scores(features).tolist() == [6 / 2 - 1, 1 - 4]  # Division by zero gives 1.
    scenario = stream(5)
    assert simulate(scenario, tree("finish")).mean_flowtime == simulate(scenario, EFT).mean_flowtime


@pytest.mark.parametrize("codes", [[], [0, 7], [7, 7], [99], [-1], [6.5]])
def test_a_malformed_tree_is_refused(codes):
    with pytest.raises(ValueError, match="the tree"):
        Gphh({"tree": np.array(codes, np.float32)})


@torch.no_grad()
def test_erl_dws_has_a_real_transformer_encoder():
    rng = np.random.default_rng(0)
    weights, features = untrained_weights(rng), rng.random((7, 9), np.float32)

    def linear(name):
        return torch.tensor(weights[name][:-1].T), torch.tensor(weights[name][-1])

    encoder = nn.TransformerEncoderLayer(16, 2, dim_feedforward=32, dropout=0)
    attention = encoder.self_attn
    attention.in_proj_weight.data, attention.in_proj_bias.data = linear("attention_in")
    attention.out_proj.weight.data, attention.out_proj.bias.data = linear("attention_out")
    encoder.linear1.weight.data, encoder.linear1.bias.data = linear("feed_forward_in")
    encoder.linear2.weight.data, encoder.linear2.bias.data = linear("feed_forward_out")
    apply, rows = nn.functional.linear, torch.tensor(features)
    joined = torch.cat([encoder(apply(rows, *linear("embedding"))), rows], dim=1)
    expected = apply(apply(joined, *linear("priority_hidden")).relu(), *linear("priority"))
    np.testing.assert_allclose(ErlDws(weights).priorities(features), expected[:, 0], atol=1e-5)
