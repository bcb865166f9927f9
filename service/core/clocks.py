"""A pool's clock, and the times that requests count as having happened at."""

from math import inf
from typing import NamedTuple

from service.core.errors import InvalidInputError

# Room for an engine's clock to run ahead of ours.
MAX_SECONDS_AHEAD = 300.0
_YEAR = 365 * 86_400


class ClockOffsets(NamedTuple):
    """What is added to the engine's times, and to the service's own, to give the pool's."""

    engine: float = 0.0
    service: float = 0.0

    @property
    def skew(self) -> float:
        """How far the engine's clock is ahead of the service's."""
        return self.service - self.engine


class RequestClock(NamedTuple):
    """Dates the parts of one request."""

    # The latest time that the pool has been told of.
    latest: float
    # The service's own clock, or None in a pool with a virtual one.
    wall_time: float | None = None
    offsets: ClockOffsets = ClockOffsets()
    # No given time counts as later than this.
    ceiling: float = inf

    def time_of(self, given: float | None) -> float:
        """Convert a time that the engine gave to the pool's clock. None stands for now."""
        if self.wall_time is None:
            return self.latest if given is None else given
        if given is None:
            return max(self.wall_time + self.offsets.service, self.latest)
        refuse_future(given, self.wall_time)
        return min(given + self.offsets.engine, self.ceiling)

    def converted(self, given: float | None) -> float | None:
        """Convert as `time_of` does, but keep None as None."""
        return None if given is None else self.time_of(given)

    def decision_time(self, given: float | None) -> float:
        """Return the time to decide at. A request may be late, but no task starts in the past."""
        return max(self.latest, self.time_of(given))


def check_deadline(deadline: float | None, time: float) -> None:
    """Refuse a deadline that is the present Unix time, give or take a year, in milliseconds."""
    if deadline is not None and time > _YEAR * 30 and abs(deadline / 1000 - time) < _YEAR:
        raise InvalidInputError(
            "invalid_time", f"the deadline {deadline} is in milliseconds; send Unix time in seconds"
        )


def refuse_future(given: float, wall_time: float) -> None:
    if given > wall_time + MAX_SECONDS_AHEAD:
        raise InvalidInputError(
            "time_in_future",
            f"time {given} is {given - wall_time:.0f} s in the future; send Unix time in seconds, "
            "not milliseconds, or use a pool with a virtual clock",
        )
