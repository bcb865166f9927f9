"""The child process that forecasts finishes. It reads each pool from the store by itself."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache, partial
from itertools import islice

import msgspec

from service.logs import about
from service.models.loading import load_policy
from service.models.pool_models import PoolModels
from service.policies.base import Policy
from service.runtime.children import Parent
from service.runtime.forecast_messages import (
    Done,
    Failed,
    ForecastRequest,
    Heartbeat,
    Part,
    Reply,
)
from service.settings import ENSEMBLE_POLICIES, CommonSettings
from service.simulation.finish_forecast import forecast_finishes, recent_submissions
from service.storage.base import Store, StoreError, UnreadableError
from service.storage.formats.snapshots import decode_snapshot, encode_snapshot
from service.storage.opening import open_store
from service.storage.recovery import Recovery

logger = logging.getLogger("service.runtime.forecast_process")

# Pools take turns of this length, so that a large one does not keep a small one waiting.
_TURN_SECONDS = 0.05
_HEARTBEAT_SECONDS = 10.0
_WORKFLOWS_PER_PART = 200
# The pools that stay in memory between their forecasts.
_POOLS_KEPT = 8


class _Pools:
    """The pools and their policies, as the store has them."""

    def __init__(self, settings: CommonSettings, store: Store) -> None:
        self._settings = settings
        self._store = store
        is_ensemble = settings.policy in ENSEMBLE_POLICIES
        self._models = PoolModels.of(settings, store) if is_ensemble else None
        # The latest to be used comes last.
        self._states: dict[str, Recovery] = {}

    def forecast(self, request: ForecastRequest) -> Iterator[Reply | None]:
        name, policy, state = request.pool, self._policy(request), self._read(request.pool)
        # The store may have later entries by now, but the request knows nothing of their stalls.
        sequence = min(request.sequence, state.sequence)
        now = max(request.now, state.pool.now)
        new_copy = partial(decode_snapshot, encode_snapshot(state.pool, with_ended=False))
        recent = recent_submissions(state.pool)
        for result in forecast_finishes(new_copy, policy, now, recent, request.stalled):
            if result is None:
                yield None
                continue
            finishes = iter(result.finishes.items())
            while part := dict(islice(finishes, _WORKFLOWS_PER_PART)):
                yield Part(name, part)
            yield Done(name, sequence, now, result.is_final)

    def _policy(self, request: ForecastRequest) -> Policy:
        if self._models is None or request.model_version is None:
            return _fixed_policy(self._settings.policy, self._settings.model)
        model = self._models.load(request.pool, request.model_version)
        return model.ensemble(overruled=request.overruled)

    def _read(self, name: str) -> Recovery:
        state = self._caught_up(self._states.pop(name, None))
        if state is None:
            state = Recovery(self._store, name)
            state.catch_up()
        self._states[name] = state
        if len(self._states) > _POOLS_KEPT:
            del self._states[next(iter(self._states))]
        return state

    @staticmethod
    def _caught_up(state: Recovery | None) -> Recovery | None:
        """Return None if the pool has been replaced, or a snapshot has trimmed its journal."""
        with suppress(UnreadableError):
            if state and state.is_still_stored():
                state.catch_up()
                return state
        return None


_fixed_policy = lru_cache(load_policy)


def _replies_to(request: ForecastRequest, pools: _Pools) -> Iterator[Reply | None]:
    try:
        yield from pools.forecast(request)
    except Exception as error:
        logger.warning(
            "no forecast of pool %r: %s",
            request.pool,
            error,
            exc_info=not isinstance(error, StoreError),
            extra=about("forecast_failed", request.pool),
        )
        yield Failed(request.pool)


def _serve(parent: Parent, pools: _Pools) -> None:
    jobs: deque[Iterator[Reply | None]] = deque()
    next_heartbeat = 0.0
    while True:
        while not jobs or parent.has_more():
            request = msgspec.json.decode(parent.receive(), type=ForecastRequest)
            jobs.append(_replies_to(request, pools))
        job, turn_ends = jobs.popleft(), time.monotonic() + _TURN_SECONDS
        for reply in job:
            if reply:
                parent.send(msgspec.json.encode(reply))
            elif time.monotonic() >= turn_ends:
                jobs.append(job)
                break
        if time.monotonic() >= next_heartbeat:
            next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS
            parent.send(msgspec.json.encode(Heartbeat()))


if __name__ == "__main__":
    server = Parent(niceness=15)
    with closing(open_store(server.settings.data_dir, server.settings.redis_url)) as opened:
        _serve(server, _Pools(server.settings, opened))
