"""The shape of an ensemble. A model's manifest holds it, so that its weights can be read."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

FeatureSetName = Literal["default", "paper", "dispatch"]
# A model's two ensembles. `assign` also answers plain batches, and `dispatch` deferring ones.
PartName = Literal["assign", "dispatch"]

ENSEMBLE_NAME = "raise"
ATTENTION_HEADS = 2
LEAKY_SLOPE = 0.2
# To a dispatching actor, a machine that costs this share more than another is e times less likely.
COST_TEMPERATURE = 0.1


def head_widths(inputs: int, hidden: int) -> list[int]:
    """Return the widths, from input to output, of the four-layer MLP that ends each network."""
    return [inputs, hidden, hidden, hidden, 1]


class Architecture(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    features: FeatureSetName = "default"
    # The weight of the earliest-finish prior in each actor's score. Dispatching has its own prior.
    prior_weight: float = Field(4.0, ge=0)
    # The number of actors, of adaptive critics and of conservative critics.
    members: int = Field(5, ge=1)
    actor_hidden: int = Field(64, ge=1)
    critic_hidden: int = Field(32, ge=ATTENTION_HEADS, multiple_of=ATTENTION_HEADS)
    # An ablation for the features `dispatch`: without them, the actors read no graph.
    graph_layers: bool = Field(True, exclude_if=bool)


class Voting(BaseModel):
    """How the actors' scores become one answer. The defaults are RAISE's; the rest, ablations."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    # A majority vote whose ties go to the critics' best mean rank, or to their best mean value.
    # Or to the prior, with no critics. Or no vote, but the highest mean probability.
    aggregation: Literal["rank", "value", "prior", "probability"] = "rank"
    critic_sets: Literal["both", "adaptive"] = "both"
