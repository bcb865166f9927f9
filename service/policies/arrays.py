"""Array types, and the one transform that every feature goes through."""

import numpy as np
from numpy.typing import NDArray

from service.policies.compiled import compiled

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

_LARGEST_RATIO = 1e4


@compiled
def squash(ratios: Doubles) -> Floats:
    """`log1p`, with negatives as zero and extremes held near the range seen in training."""
    squashed = np.zeros(ratios.shape, np.float32)
    for place in np.ndindex(ratios.shape):
        ratio = float(ratios[place])
        if ratio > 1e-3:
            squashed[place] = np.log(np.float32(1 + min(ratio, _LARGEST_RATIO)))
        elif not ratio <= 0:
            squashed[place] = ratio  # Its own log1p, where the quicker `log` would round it away.
    return squashed
