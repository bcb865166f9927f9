"""How a pool's buffered transitions fall into windows."""

from service.learning.models import Model
from service.storage.base import Store

# When the learner is this many windows behind, the oldest transitions are dropped.
BUFFERED_WINDOWS = 8


def window_size(model: Model, override: int | None) -> int:
    return override or model.profile.update.window


def droppable_through(newest: int, cursor: int, window: int) -> int:
    return min(max(cursor, newest - BUFFERED_WINDOWS * window), newest - 1)


def has_full_window(store: Store, pool: str, cursor: int, window: int) -> bool:
    """A window needs one transition more than its size, whose value stands for the future."""
    buffered = store.transition_range(pool)
    return buffered.stop - max(buffered.start, cursor + 1) > window
