"""Flowtimes summed up, and compared with a confidence interval."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# Neighbouring workflows delay each other, so the interval comes from long runs of them.
_BATCHES = 20
# Student's t for 95% at 19 degrees of freedom.
_T = 2.093


def summary(flowtimes: Sequence[float | None]) -> dict[str, Any]:
    seconds = np.array(flowtimes, float)
    batches = np.array_split(seconds, _BATCHES) if len(seconds) >= _BATCHES else []
    return {
        "mean_flowtime": float(seconds.mean()),
        "p99_flowtime": float(np.percentile(seconds, 99)),
        "batch_means": [float(batch.mean()) for batch in batches],
    }


def compared(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    """The ratio of two summaries' means on one stream. Too short a stream has no interval."""
    scale = theirs["mean_flowtime"]
    ratio, interval = ours["mean_flowtime"] / scale if scale else 1.0, None
    if ours["batch_means"] and scale:
        residuals = np.array(ours["batch_means"]) - ratio * np.array(theirs["batch_means"])
        half_width = float(_T * residuals.std(ddof=1) / np.sqrt(_BATCHES) / scale)
        interval = [ratio - half_width, ratio + half_width]
    return {"ratio": ratio, "interval": interval}
