"""Measures how far an engine's clock is from the service's.

A time that the engine sends, less the service's time when it arrives, is the skew minus the
request's delay. So the largest recent difference is the estimate. It replaces the skew in use on
one of three grounds:

- It is higher, and nothing arrives before it is sent.
- A report is dated before its own cause, such as a finish before the assignment.
- It is steady. Late reports are late by varying amounts, and a slow clock by a constant one.
"""

from collections import deque
from collections.abc import Mapping
from heapq import nlargest
from typing import Literal, NamedTuple

from service.core.clocks import MAX_SECONDS_AHEAD, ClockOffsets
from service.core.events import ClockAdjusted

Activity = Literal["submit", "ask", "report"]

# A time from longer ago is history, and says nothing about a clock.
LARGEST_SKEW = 86_400.0
# Smaller differences are left alone.
_TOLERANCE = 0.05
# A sample is the largest difference within this many seconds.
_SECONDS_A_SAMPLE, _SAMPLES_KEPT = 1.0, 32
# A lag is steady when this many of the largest samples lie this close together. A shorter lag than
# the last is more likely the time that a request takes.
_STEADY_SAMPLES, _STEADY_SPREAD, _SHORTEST_STEADY_LAG = 3, 0.1, 0.5


class Reading(NamedTuple):
    """What one request shows of the engine's clock."""

    # The latest time in it, as it was sent.
    latest: float | None
    # For each kind of thing that it does, whether the engine has dated that.
    dated: Mapping[Activity, bool] = {}
    # The most seconds by which one of its reports comes before its cause, on the pool's clock.
    too_early_by: float = 0.0


class _Sample(NamedTuple):
    since: float
    difference: float


class SkewMonitor:
    """Its samples are not stored. The offsets that it proposes are, as a part of the pool."""

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES_KEPT)
        self._dated: dict[Activity, bool] = {}
        self._have_clocks_agreed = False

    def observe(
        self, reading: Reading, offsets: ClockOffsets, wall_time: float
    ) -> ClockAdjusted | None:
        """Take in a request, and return the new offsets if the skew has changed."""
        is_proven = self._add_sample(reading, offsets.skew, wall_time)
        skew = self._estimate(offsets.skew, is_proven)
        adjusted = None if skew is None else self._adjusted(offsets, skew, is_proven)
        self._dated.update(reading.dated)
        return adjusted

    @property
    def _dates_everything(self) -> bool:
        return bool(self._dated.keys() - {"report"}) and all(self._dated.values())

    def _add_sample(self, reading: Reading, skew: float, wall_time: float) -> bool:
        """Say whether the request proves that the engine is further behind than `skew`."""
        if reading.latest is None or reading.latest < wall_time - LARGEST_SKEW:
            return False
        difference, highest_skew = reading.latest - wall_time, skew - reading.too_early_by
        self._have_clocks_agreed |= abs(difference) <= _TOLERANCE
        # Times that contradict each other come from several clocks, and prove nothing.
        is_proven = (
            reading.too_early_by > _TOLERANCE
            and difference <= highest_skew + _TOLERANCE
            and not self._dates_everything
        )
        samples = self._samples
        if is_proven:
            # The others are from before the engine's clock was set back.
            kept = [each for each in samples if each.difference <= highest_skew + _TOLERANCE]
            samples.clear()
            samples.extend(kept)
        if not (samples and 0 <= wall_time - samples[-1].since < _SECONDS_A_SAMPLE):
            samples.append(_Sample(wall_time, difference))
        elif difference > samples[-1].difference:
            samples[-1] = _Sample(samples[-1].since, difference)
        return is_proven

    def _estimate(self, skew: float, is_proven: bool) -> float | None:
        """None if `skew` stands."""
        differences = [each.difference for each in self._samples]
        estimate = max(differences, default=skew)
        is_steady = (
            -MAX_SECONDS_AHEAD <= estimate < skew - _SHORTEST_STEADY_LAG
            and len(differences) >= _STEADY_SAMPLES
            and estimate - nlargest(_STEADY_SAMPLES, differences)[-1] <= _STEADY_SPREAD
        )
        if not (estimate > skew + _TOLERANCE or is_proven or is_steady):
            return None
        estimate = estimate if abs(estimate) > _TOLERANCE else 0.0
        return estimate if abs(estimate - skew) > _TOLERANCE else None

    def _adjusted(self, offsets: ClockOffsets, skew: float, is_proven: bool) -> ClockAdjusted:
        """Move the engine's times if the pool has work that the service dated, and else its own."""
        has_undated = not all(self._dated.values())
        if not (is_proven or has_undated or (offsets.engine and not self._dates_everything)):
            return ClockAdjusted(offsets.engine, offsets.engine + skew)
        engine = offsets.service - skew
        # A clock that has never been right was as wrong when it dated the running workflows.
        was_always_wrong = not (offsets.skew or self._have_clocks_agreed)
        shift = engine - offsets.engine if was_always_wrong and self._dated.get("submit") else 0.0
        return ClockAdjusted(engine, offsets.service, shift)
