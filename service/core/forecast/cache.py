"""The forecast: what the machines' queues lead to, worked out when it is read."""

from collections import defaultdict
from collections.abc import Collection
from heapq import heappop, heappush
from math import inf

from service.core.fleet import Fleet
from service.core.forecast.horizon import Horizons
from service.core.forecast.table import FleetTable
from service.core.forecast.timeline import Timeline, running_finish
from service.core.machines import Machine
from service.core.task import Task

# Most expiries on the heap are of timelines that have been replaced, so it is made anew at times.
_EXPIRIES_A_MACHINE = 16


class Forecast:
    """A cache over a fleet. Every answer depends only on the fleet and on the `now` that is given.

    So it is never stored, and no read can change a later one. It learns what is stale from
    `Fleet.stale`, which `Pool.apply` fills.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._timelines: dict[str, Timeline] = {}
        self._table = FleetTable([])
        self._horizons = Horizons(self._timelines)
        # The time and the fleet's revisions that the table is of.
        self._now = 0.0
        self._revision = self._speed_revision = -1
        # The time from which all of the table's timelines hold, and a heap of when each runs out.
        self._holds_from = -inf
        self._expiries: list[tuple[float, str]] = []
        # The machines whose latest timelines the table lacks, and those that the horizons lack.
        self._not_in_table: set[str] = set()
        self._not_in_horizons: set[str] = set()
        # The rows whose free slots and resources are stale.
        self._stale_room: set[int] = set()

    def timeline(self, machine: Machine, now: float) -> Timeline:
        timeline, joined = self._timelines.get(machine.id), self._fleet.stale.pop(machine.id, [])
        if not timeline or joined is None or not timeline.holds_from <= now <= timeline.holds_until:
            timeline = self._timelines[machine.id] = Timeline(machine, now)
        elif joined:
            timeline.extend(machine, joined, now)
        else:
            return timeline
        self._not_in_table.add(machine.id)
        return timeline

    def timelines(self, now: float) -> dict[str, Timeline]:
        """Return the timeline of every machine that is not lost, by id."""
        self.table(now)
        return self._timelines

    def finish(self, task: Task, now: float) -> float:
        """Return when the task should leave its machine, or when it did."""
        machine = self._fleet.machine_of(task)
        if machine is None:
            return task.finish
        if task in machine.running:
            return running_finish(task, machine, now)[0]
        timeline = self.timeline(machine, now)
        return timeline.finishes[timeline.places[task]]

    def table(self, now: float) -> FleetTable:
        fleet, due, expiries = self._fleet, self._not_in_table, self._expiries
        # One decision reads the forecast a dozen times. A new speed shows in `due` or `stale`.
        if now == self._now and self._revision == fleet.revision and not (due or fleet.stale):
            return self._table
        self._now = now
        if self._revision != fleet.revision:
            self._replace_table()
        elif self._speed_revision != fleet.speed_revision:
            self._table.copy_speeds()
        self._revision, self._speed_revision = fleet.revision, fleet.speed_revision
        if now < self._holds_from or len(expiries) > _EXPIRIES_A_MACHINE * len(self._table.rows):
            due.update(self._table.rows)
            expiries.clear()
            self._holds_from = -inf
        while expiries and expiries[0][0] < now:
            machine_id = heappop(expiries)[1]
            if machine_id in self._timelines and self._timelines[machine_id].holds_until < now:
                due.add(machine_id)
        if due or fleet.stale:
            self._copy_timelines([*due, *fleet.stale.keys() - due], now)
        return self._table

    def room(self, now: float) -> FleetTable:
        """Return the table, with its free slots and resources up to date as well."""
        table = self.table(now)
        while self._stale_room:
            table.copy_room(self._stale_room.pop())
        return table

    def horizon(self, workflow_id: str, placed: Collection[Task], now: float) -> float:
        """Return how soon a workflow can finish, going by its tasks that are on machines."""
        self.table(now)
        while self._not_in_horizons:
            self._horizons.update(self._not_in_horizons.pop())
        return self._horizons.of(workflow_id, placed, self._fleet.fastest)

    def validate(self, now: float) -> None:
        """Check every cached value against one that is worked out afresh."""
        table, fresh = self.room(now), FleetTable(self._fleet.machines)
        path_ends: defaultdict[str, dict[Task, float]] = defaultdict(dict)
        for row, machine in enumerate(fresh.machines):
            cached, timeline = self._timelines[machine.id], Timeline(machine, now)
            assert (cached.places, cached.starts) == (timeline.places, timeline.starts), machine.id
            assert cached.finishes == timeline.finishes, machine.id
            fresh.copy_timeline(row, timeline)
            fresh.copy_room(row)
            for task, finish in zip(timeline.tasks, timeline.finishes, strict=True):
                path_ends[task.workflow_id][task] = finish + task.path_after / self._fleet.fastest
        assert (table.machines, table.active_by_band) == (fresh.machines, fresh.active_by_band)
        for name in ("slot_free_at", "slot_resources", "free_slots", "free_resources", "speeds"):
            assert (getattr(table, name) == getattr(fresh, name)).all(), f"stale {name}"
        for workflow_id, ends in path_ends.items():
            latest = max((end for task, end in ends.items() if not task.outcome), default=-inf)
            assert self.horizon(workflow_id, ends.keys(), now) == latest, workflow_id

    def _copy_timelines(self, machine_ids: list[str], now: float) -> None:
        table = self._table
        for machine_id in machine_ids:
            if (row := table.rows.get(machine_id)) is not None:
                timeline = self.timeline(table.machines[row], now)
                table.copy_timeline(row, timeline)
                self._stale_room.add(row)
                self._holds_from = max(self._holds_from, timeline.holds_from)
                if timeline.holds_until < inf:
                    heappush(self._expiries, (timeline.holds_until, machine_id))
                self._not_in_horizons.add(machine_id)
        self._not_in_table.clear()
        # Those that are left are lost.
        self._fleet.stale.clear()

    def _replace_table(self) -> None:
        self._table = FleetTable(self._fleet.machines)
        self._not_in_table.update(self._table.rows)
        self._stale_room.clear()
        for machine_id in self._timelines.keys() - self._table.rows.keys():
            del self._timelines[machine_id]
            self._horizons.remove(machine_id)
            self._not_in_horizons.discard(machine_id)
