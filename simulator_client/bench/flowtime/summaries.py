"""Summaries of flowtimes, and the ratio of two with its confidence interval."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

# Neighbouring workflows delay each other, so the interval comes from batch means.
_BATCHES = 20
# Student's t for a 95% interval. `scipy.stats` has the same, and is far slower to import.
_T = stdtrit(_BATCHES - 1, 0.975)


def summary(flowtimes: Sequence[float | None]) -> dict[str, Any]:
    seconds = np.array(flowtimes, float)
    batches = np.array_split(seconds, _BATCHES) if len(seconds) >= _BATCHES else []
    return {
        "mean_flowtime": float(seconds.mean()),
        "p99_flowtime": float(np.percentile(seconds, 99)),
        "batch_means": [float(batch.mean()) for batch in batches],
    }


def compared(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    """Return the ratio of two means on one stream, with a 95% interval if it is long enough."""
    scale = theirs["mean_flowtime"]
    ratio, interval = ours["mean_flowtime"] / scale if scale else 1.0, None
    if ours["batch_means"] and scale:
        residuals = np.array(ours["batch_means"]) - ratio * np.array(theirs["batch_means"])
        half_width = float(_T * residuals.std(ddof=1) / np.sqrt(_BATCHES) / scale)
        interval = [ratio - half_width, ratio + half_width]
    return {"ratio": ratio, "interval": interval}


def with_margin(comparison: dict[str, Any], digits: int = 3) -> str:
    ratio, interval = comparison["ratio"], comparison["interval"]
    margin = f" \N{PLUS-MINUS SIGN}{interval[1] - ratio:.{digits}f}" if interval else ""
    return f"{ratio:.{digits}f}{margin}"
