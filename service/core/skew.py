"""Measures how far an engine's clock is from the service's.

A time that the engine sends, less the service's time when it arrives, is the skew minus the
request's delay. So the largest recent difference is the estimate. The pool takes it up if:

- it is higher than the skew in use, since nothing arrives before it is sent;
- the request says when it was sent, and so has next to no delay;
- a report is dated before its own cause, such as a finish before the assignment; or
- it is steady. Late reports are late by varying amounts, and a slow clock by a constant one.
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
TOLERANCE = 0.05
# A sample is the largest difference within this many seconds.
_SECONDS_A_SAMPLE, _SAMPLES_KEPT = 1.0, 32
# A lag is steady when this many of the largest samples lie this close together.
_STEADY_SAMPLES, _STEADY_SPREAD = 3, 0.1
# Without proof, a shorter lag is more likely the time that a request takes.
_SHORTEST_UNPROVEN_LAG = 0.5


class Reading(NamedTuple):
    """What one request shows of the engine's clock."""

    # The latest time in it, as it was sent.
    latest: float | None
    # For each kind of thing that it does, whether the engine has dated that.
    dated: Mapping[Activity, bool] = {}
    # The most seconds by which one of its reports comes before its cause, on the pool's clock.
    too_early_by: float = 0.0
    # Whether `latest` is when the request was sent, and not when something happened.
    is_sending_time: bool = False


class _Sample(NamedTuple):
    since: float
    difference: float


class SkewMonitor:
    """Samples the skew, and proposes offsets. Only the offsets are stored, as part of the pool."""

    def __init__(self, always_shifts_engine: bool = False) -> None:
        self._always_shifts_engine = always_shifts_engine
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES_KEPT)
        self._dated: dict[Activity, bool] = {}
        self._have_clocks_agreed = False

    @property
    def estimate(self) -> float | None:
        return max((each.difference for each in self._samples), default=None)

    def observe(
        self, reading: Reading, offsets: ClockOffsets, wall_time: float
    ) -> ClockAdjusted | None:
        """Take in a request, and return new offsets if the skew has changed."""
        is_proven = self._add_sample(reading, offsets, wall_time)
        skew = self._new_skew(offsets.skew, is_proven, reading.is_sending_time)
        adjusted = None if skew is None else self._adjusted(offsets, skew)
        self._dated.update(reading.dated)
        return adjusted

    def _shifts_engine(self, offsets: ClockOffsets) -> bool:
        """Say whether to correct the engine's times: only if the service has dated some work."""
        return self._always_shifts_engine or bool(offsets.engine) or not all(self._dated.values())

    def _add_sample(self, reading: Reading, offsets: ClockOffsets, wall_time: float) -> bool:
        """Say whether the request proves that the skew in use is too high."""
        if reading.latest is None or reading.latest < wall_time - LARGEST_SKEW:
            return False
        difference, highest_skew = reading.latest - wall_time, offsets.skew
        if self._shifts_engine(offsets):
            highest_skew -= reading.too_early_by
        if abs(difference) <= TOLERANCE:
            # A delay that cancels a skew so exactly is unlikely.
            self._have_clocks_agreed, highest_skew = True, min(highest_skew, 0.0)
        # Times that contradict each other come from several clocks, and prove nothing.
        is_proven = difference - TOLERANCE <= highest_skew < offsets.skew - TOLERANCE
        samples = self._samples
        if is_proven:
            # The others are from before the engine's clock was set back.
            kept = [each for each in samples if each.difference <= highest_skew + TOLERANCE]
            samples.clear()
            samples.extend(kept)
        if not (samples and 0 <= wall_time - samples[-1].since < _SECONDS_A_SAMPLE):
            samples.append(_Sample(wall_time, difference))
        elif difference > samples[-1].difference:
            samples[-1] = _Sample(samples[-1].since, difference)
        return is_proven

    def _new_skew(self, skew: float, is_proven: bool, is_sending_time: bool) -> float | None:
        """Return the skew to use from now on, or None if `skew` stands."""
        if (estimate := self.estimate) is None:
            return None
        lags = estimate < skew - _SHORTEST_UNPROVEN_LAG and (is_sending_time or self._is_steady())
        if not (estimate > skew + TOLERANCE or is_proven or lags):
            return None
        estimate = estimate if abs(estimate) > TOLERANCE else 0.0
        return estimate if abs(estimate - skew) > TOLERANCE else None

    def _is_steady(self) -> bool:
        largest = nlargest(_STEADY_SAMPLES, (each.difference for each in self._samples))
        return (
            len(largest) == _STEADY_SAMPLES
            and largest[0] - largest[-1] <= _STEADY_SPREAD
            and largest[0] >= -MAX_SECONDS_AHEAD
        )

    def _adjusted(self, offsets: ClockOffsets, skew: float) -> ClockAdjusted:
        if not self._shifts_engine(offsets):
            return ClockAdjusted(offsets.engine, offsets.engine + skew)
        engine = offsets.service - skew
        # A clock that has never been right was as wrong when it dated the running workflows.
        was_always_wrong = not (offsets.skew or self._have_clocks_agreed)
        shift = engine - offsets.engine if was_always_wrong and self._dated.get("submit") else 0.0
        return ClockAdjusted(engine, offsets.service, shift)
