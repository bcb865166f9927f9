"""The permit of `/dispatch`."""

from math import inf

from service.core.placement import Option, PlacementContext
from service.core.pool import Pool
from service.scheduling.filters import preferences_lapse_at
from service.scheduling.permit.backfill import BackfillPermit
from service.scheduling.permit.base import Deferred
from service.scheduling.presence import Presence
from service.scheduling.transaction import Transaction

# A cycle ends once it keeps room for this many tasks that other engines have yet to ask for.
_MOST_KEPT_FOR_OTHERS = 1024
# A reservation is looked at again once it is late by this share of its task's run time.
LATENESS = 0.25
_WAIT_FOR_OTHERS = 1.0


class LinePermit(BackfillPermit):
    """For a cycle over the waiting line, in one engine's call, or in nobody's for a dry run.

    Only the caller's tasks are placed. Another engine's task keeps its room until that engine
    calls, so an engine that has died is never given anything.
    """

    dispatches = True

    def __init__(
        self, pool: Pool, now: float, presence: Presence, engine: str | None, lookahead: float = 0.0
    ) -> None:
        super().__init__(pool, now, lookahead)
        self._presence = presence
        self._engine = engine
        self._kept_for_others = self._kept_slots = 0
        self._has_kept_all_room = False

    @property
    def is_exhausted(self) -> bool:
        # The caller can get nothing more, and the reservations so far say when to ask again.
        if self._has_kept_all_room and len(self.reserved) >= self.depths.reservations:
            return True
        return self._kept_for_others >= _MOST_KEPT_FOR_OTHERS

    def has_turn(self, engine: str) -> bool:
        return engine == self._engine or self._presence.is_live(engine, self.now)

    def ask_again_by(self, deferred: list[Deferred]) -> float | None:
        """Return when the passing of time alone could give the caller a task, if it could."""
        if self._engine not in self._pool.line.engines:
            return None
        times, running = [], self._pool.running
        own = (each for each in deferred if running[each.task.workflow_id].engine == self._engine)
        if self.is_exhausted or any(each.has_room for each in own):
            times = [each.offer_again_by for each in deferred if each.is_reserved]
        if self._lookahead:
            soon = self._pool.forecast.table(self.now).slot_free_at - self._lookahead
            times.append(float(soon.min(where=soon > self.now, initial=inf)))
        return time if (time := min(times, default=inf)) < inf else None

    def _grant(self, context: PlacementContext, option: Option) -> Deferred | None:
        super()._grant(context, option)
        if (engine := context.workflow.engine or "") == self._engine:
            return None
        self._reserve(context, option)
        self._kept_for_others += 1
        self._kept_slots += context.task.spec.slots
        if self._engine is not None and not self._lookahead:
            free_slots = self._pool.forecast.room(self.now).free_slots.sum()
            self._has_kept_all_room = bool(self._kept_slots >= free_slots)
        return Deferred(
            context.task, self._presence.silent_from(engine, self.now), option, True, True
        )

    def _look_again_by(
        self, transaction: Transaction, context: PlacementContext, option: Option
    ) -> float:
        late = option.start + LATENESS * (option.finish - option.start)
        late = min(late, preferences_lapse_at(context))
        if self._kept_for_others:  # It may be behind a task that has yet to be handed over.
            late = max(late, self.now + _WAIT_FOR_OTHERS)
        engine = context.workflow.engine or ""
        return (
            late
            if engine == self._engine
            else min(late, self._presence.silent_from(engine, self.now))
        )
