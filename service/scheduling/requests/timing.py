"""Dating a request, whose engine may have another clock than the service."""

from service.core.clocks import ClockOffsets, RequestClock, refuse_future
from service.core.events import Clock
from service.core.pool import Pool
from service.core.skew import Reading
from service.scheduling.transaction import Transaction


def standing_clock(pool: Pool, wall_time: float, kind: Clock | None = None) -> RequestClock:
    """Return the pool's clock with its offsets as they are. The request may fix its `kind`."""
    if (pool.clock or kind) == "virtual":
        return RequestClock(pool.now)
    return RequestClock(pool.now, wall_time, pool.clock_offsets)


def note_reading(transaction: Transaction, wall_time: float, reading: Reading) -> None:
    """Measure the skew for a request whose entry is ready. The next request corrects for it."""
    monitor = transaction.team_clock or transaction.skew_monitor
    if monitor and transaction.pool.clock != "virtual":
        monitor.observe(reading, transaction.pool.clock_offsets, wall_time)


def read_clock(
    transaction: Transaction, wall_time: float, reading: Reading, kind: Clock | None = None
) -> RequestClock:
    """Measure the skew, and return the clock that dates this request.

    New offsets are journaled only if the request goes on to change the pool.
    """
    pool = transaction.pool
    clock = standing_clock(pool, wall_time, kind)
    if clock.wall_time is None or transaction.skew_monitor is None:
        return clock
    refuse_future(reading.latest or 0.0, wall_time)
    if team_clock := transaction.team_clock:
        team_clock.observe(reading, clock.offsets, wall_time)
        return team_clock.for_request(clock)
    adjusted = transaction.skew_monitor.observe(reading, clock.offsets, wall_time)
    # A pool without a clock may yet get a virtual one.
    if adjusted is None or not (pool.clock or kind):
        return clock
    transaction.first_event = adjusted
    return clock._replace(offsets=ClockOffsets(adjusted.engine_offset, adjusted.service_offset))
