"""Array types, and the one transform that every feature goes through."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

_LARGEST_RATIO = 1e4


def squash(ratios: NDArray[Any]) -> Floats:
    """`log1p`, with negatives as zero and extremes held near the range seen in training."""
    squashed: Floats = np.log1p(np.minimum(np.maximum(ratios, 0), _LARGEST_RATIO), dtype=np.float32)
    return squashed
