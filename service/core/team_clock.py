"""The clock of a team's engines, which is corrected by itself and never moves its pool's.

Its skew is measured again after a restart. On a virtual clock, a team's times do move the pool's.
"""

from service.core.clocks import ClockOffsets, RequestClock
from service.core.skew import TOLERANCE, Reading, SkewMonitor


class TeamClock:
    """It is kept in memory only, and measured again after a restart."""

    def __init__(self) -> None:
        self._monitor = SkewMonitor(always_shifts_engine=True)
        self._skew = 0.0

    def offsets(self, of_pool: ClockOffsets) -> ClockOffsets:
        return ClockOffsets(of_pool.service - self._skew, of_pool.service)

    def observe(self, reading: Reading, of_pool: ClockOffsets, wall_time: float) -> None:
        if adjusted := self._monitor.observe(reading, self.offsets(of_pool), wall_time):
            self._skew = adjusted.service_offset - adjusted.engine_offset

    def for_request(self, clock: RequestClock) -> RequestClock:
        """Return the pool's clock with the team's offsets, on which no time is in the future."""
        if clock.wall_time is None:
            return clock
        ceiling = max(clock.wall_time + clock.offsets.service + TOLERANCE, clock.latest)
        return clock._replace(offsets=self.offsets(clock.offsets), ceiling=ceiling)
