"""The sub-agents in torch, for training. `numpy_agent.py` runs them for planning."""

import torch
from torch import Tensor, nn

from service.planning.tfp_rl.features import INPUT_SIZE, STATE_SIZE
from service.planning.tfp_rl.settings import Architecture
from service.policies.arrays import Floats


class SubAgent(nn.Module):
    """A temporal fusion pointer network for one objective, and that objective's critic."""

    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        self.encoder = nn.RNN(INPUT_SIZE, sizes.pointer_hidden)
        self.from_pair = nn.Linear(INPUT_SIZE, sizes.attention_hidden)
        self.from_encoder = nn.Linear(sizes.pointer_hidden, sizes.attention_hidden, bias=False)
        self.pointer = nn.Linear(sizes.attention_hidden, 1, bias=False)
        if sizes.fusion_hidden:
            self.fusion = nn.LSTM(sizes.top_n * (INPUT_SIZE + 1), sizes.fusion_hidden)
            self.from_fusion = nn.Linear(sizes.fusion_hidden, sizes.top_n, bias=False)
        self.critic = nn.Sequential(
            nn.Linear(STATE_SIZE, sizes.critic_hidden),
            nn.SiLU(),
            nn.Linear(sizes.critic_hidden, sizes.critic_hidden),
            nn.SiLU(),
            nn.Linear(sizes.critic_hidden, 1),
        )

    def point(self, pairs: Tensor, counts: Tensor) -> Tensor:
        """Score pairs that are by step, schedule, pair and feature: equations 15 and 16."""
        packed = nn.utils.rnn.pack_padded_sequence(
            pairs.flatten(0, 1), counts.flatten(), batch_first=True, enforce_sorted=False
        )
        encoded = self.encoder(packed)[0].data
        scores = self.pointer(torch.tanh(self.from_pair(packed.data) + self.from_encoder(encoded)))
        padded, _ = nn.utils.rnn.pad_packed_sequence(
            packed._replace(data=scores), batch_first=True, total_length=pairs.shape[2]
        )
        return padded.reshape(pairs.shape[:3])

    def fuse(self, pairs: Tensor, scores: Tensor, is_real: Tensor) -> Tensor:
        """Correct the top n pairs' scores in the light of earlier steps: equations 18 to 25."""
        below_first = torch.tanh((scores - scores[..., :1]) / 4)
        condition = torch.cat([pairs, below_first[..., None]], -1) * is_real[..., None]
        correction: Tensor = self.from_fusion(self.fusion(condition.flatten(2))[0])
        return scores + correction


class Agent(nn.ModuleDict):
    def __init__(self, sizes: Architecture) -> None:
        super().__init__({"time": SubAgent(sizes), "cost": SubAgent(sizes)})
        self.sizes = sizes

    @classmethod
    def untrained(cls, sizes: Architecture, seed: int) -> "Agent":
        with torch.random.fork_rng():
            torch.manual_seed(seed % 2**63)
            return cls(sizes)

    @property
    def sub_agents(self) -> list[SubAgent]:
        return [module for module in self.values() if isinstance(module, SubAgent)]

    def weights(self) -> dict[str, Floats]:
        return {name: tensor.numpy().copy() for name, tensor in self.state_dict().items()}
