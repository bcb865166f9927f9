"""Reads a pool's buffered transitions a window at a time."""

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
    # The last one only bootstraps the returns, and starts the next window.
    transitions: list[Transition]
    # The number of the last one that is learned from.
    cursor: int


def droppable_through(newest: int, cursor: int, window: int) -> int:
    """Return the number of the last transition that the store may drop."""
    return max(_within(cursor, newest - 1), newest - BUFFERED_WINDOWS * window)


def resumed_cursor(store: Store, pool: str, cursor: int) -> int:
    return _within(cursor, store.transition_range(pool).stop - 1)


def _within(cursor: int, newest: int) -> int:
    """Return the cursor, or 0 if it is past the newest transition: the store has lost its data."""
    return cursor if cursor <= newest else 0


def unlearned(store: Store, pool: str, cursor: int) -> int:
    """Count the buffered transitions after the cursor."""
    buffered = store.transition_range(pool)
    return max(0, buffered.stop - max(buffered.start, _within(cursor, buffered.stop - 1) + 1))


def read_window(store: Store, pool: str, cursor: int, profile: Profile) -> Window | None:
    """Return the window after the cursor, if it is full. That takes one extra transition."""
    if unlearned(store, pool, cursor) <= profile.update.window:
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
    """Decode a transition. Return None if it is damaged, or from a model of another shape."""
    try:
        transition = Transition.decode(data)
    except (SafetensorError, KeyError, ValueError):
        return None
    fits = (
        transition.feature_set == FEATURE_SETS[architecture.features].stored_name
        and len(transition.votes) == architecture.members
    )
    return transition if fits else None
