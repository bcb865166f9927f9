"""Array types, and the transforms that features and scores go through."""

import numpy as np
from numpy.typing import NDArray

from service.policies.compiled import compiled

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
# A model's arrays, by name.
Weights = dict[str, Floats]

_LARGEST_RATIO = 1e4


@compiled
def squash(ratios: Doubles) -> Floats:
    """Return `log1p` of each ratio, clipped to about the range seen in training."""
    squashed = np.zeros(ratios.shape, np.float32)
    for place in np.ndindex(ratios.shape):
        ratio = float(ratios[place])
        if ratio > 1e-3:
            squashed[place] = np.log(np.float32(1 + min(ratio, _LARGEST_RATIO)))
        elif not ratio <= 0:
            squashed[place] = ratio  # log1p(x) is about x here, and 1 + x would lose digits.
    return squashed


def softmax(logits: Floats) -> Floats:
    weights: Floats = np.exp(logits - logits.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights
