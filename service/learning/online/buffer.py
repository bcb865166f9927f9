"""Reads a pool's buffered transitions a window at a time."""

import logging
from typing import NamedTuple

from safetensors import SafetensorError

from service.models.loading import Model
from service.policies.architecture import Architecture, PartName
from service.policies.features.layouts import LAYOUTS
from service.policies.features.transition import Transition
from service.storage.base import Store

logger = logging.getLogger(__name__)

# When the learner is this many windows behind, the oldest transitions are dropped.
BUFFERED_WINDOWS = 8
# One read of a whole window would keep Redis from the server's writes for milliseconds.
_TRANSITIONS_PER_READ = 128


class Window(NamedTuple):
    # By the part of the model that made them.
    transitions: dict[PartName, list[Transition]]
    # The one after them, under its part. It bootstraps the returns, and starts the next window.
    following: dict[PartName, list[Transition]]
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


def read_window(store: Store, pool: str, cursor: int, model: Model) -> Window | None:
    """Return the window after the cursor, if it is full. That takes one extra transition."""
    profile = model.profile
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
    own, following = _by_part(rows[:-1], model), _by_part(rows[-1:], model)
    if passed_over := len(rows) - 1 - sum(map(len, own.values())):
        logger.warning("pool %r: passed over %d transitions", pool, passed_over)
    return Window(own, following, rows[-2][0])


def _by_part(rows: list[tuple[int, bytes]], model: Model) -> dict[PartName, list[Transition]]:
    decoded = [step for _, data in rows if (step := _decoded(data))]
    return {
        name: [step for step in decoded if _fits(step, part.profile.architecture)]
        for name, part in sorted(model.parts.items())
    }


def _decoded(data: bytes) -> Transition | None:
    try:
        return Transition.decode(data)
    except (SafetensorError, KeyError, ValueError, TypeError):
        return None


def _fits(transition: Transition, architecture: Architecture) -> bool:
    """Say whether the transition is from a model of this shape."""
    has_its_features = transition.feature_set == LAYOUTS[architecture.features].stored_name
    return has_its_features and len(transition.votes) == architecture.members
