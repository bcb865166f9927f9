"""How a pool's buffered transitions fall into windows."""

import logging
from typing import NamedTuple

from safetensors import SafetensorError

from service.models.profiles import Profile
from service.policies.architecture import Architecture
from service.policies.features.feature_sets import FEATURE_SETS
from service.policies.features.transition import Transition
from service.storage.base import Store

logger = logging.getLogger(__name__)

# When the learner is this many windows behind, the oldest transitions are dropped.
BUFFERED_WINDOWS = 8
# One read of a whole window would keep Redis from the server's writes for milliseconds.
_TRANSITIONS_PER_READ = 128


class Window(NamedTuple):
    # The last one only lends its value, and starts the next window.
    transitions: list[Transition]
    # The number of the last one that is learned from.
    cursor: int


def droppable_through(newest: int, cursor: int, window: int) -> int:
    return max(_within(cursor, newest - 1), newest - BUFFERED_WINDOWS * window)


def resumed_cursor(store: Store, pool: str, cursor: int) -> int:
    return _within(cursor, store.transition_range(pool).stop - 1)


def _within(cursor: int, newest: int) -> int:
    """A cursor past the newest transition is from before the store lost its data."""
    return cursor if cursor <= newest else 0


def has_full_window(store: Store, pool: str, cursor: int, window: int) -> bool:
    """A window needs one transition more than its size, whose value stands for the future."""
    return unlearned(store, pool, cursor) > window


def unlearned(store: Store, pool: str, cursor: int) -> int:
    buffered = store.transition_range(pool)
    return max(0, buffered.stop - max(buffered.start, _within(cursor, buffered.stop - 1) + 1))


def read_window(store: Store, pool: str, cursor: int, profile: Profile) -> Window | None:
    """The next one after the cursor, if it is full."""
    if not has_full_window(store, pool, cursor, profile.update.window):
        return None
    rows: list[tuple[int, bytes]] = []
    while missing := profile.update.window + 1 - len(rows):
        limit = min(_TRANSITIONS_PER_READ, missing)
        more = store.transitions(pool, rows[-1][0] if rows else cursor, limit)
        if not more:
            break
        rows += more
    if len(rows) < 2:
        return None
    usable = [step for _, data in rows if (step := _usable(data, profile.architecture))]
    if len(usable) < len(rows):
        logger.warning("pool %r: passed over %d transitions", pool, len(rows) - len(usable))
    return Window(usable, rows[-2][0])


def _usable(data: bytes, architecture: Architecture) -> Transition | None:
    """None if it is damaged, or was recorded by a model of another shape before a restart."""
    try:
        transition = Transition.decode(data)
    except (SafetensorError, KeyError, ValueError):
        return None
    fits = (
        transition.feature_set == FEATURE_SETS[architecture.features].stored_name
        and len(transition.votes) == architecture.members
    )
    return transition if fits else None
