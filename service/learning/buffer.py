"""How a pool's buffered transitions fall into windows."""

from service.learning.models import Model
from service.storage.base import Store

# When the learner is this many windows behind, the oldest transitions are dropped.
BUFFERED_WINDOWS = 8


def window_size(model: Model, override: int | None) -> int:
    return override or model.profile.update.window


def droppable_through(newest: int, cursor: int, window: int) -> int:
    return max(_within(cursor, newest - 1), newest - BUFFERED_WINDOWS * window)


def resumed_cursor(store: Store, pool: str, cursor: int) -> int:
    return _within(cursor, store.transition_range(pool).stop - 1)


def _within(cursor: int, newest: int) -> int:
    """A cursor past the newest transition is from before the store lost its data."""
    return cursor if cursor <= newest else 0


def has_full_window(store: Store, pool: str, cursor: int, window: int) -> bool:
    """A window needs one transition more than its size, whose value stands for the future."""
    buffered = store.transition_range(pool)
    return buffered.stop - max(buffered.start, _within(cursor, buffered.stop - 1) + 1) > window
