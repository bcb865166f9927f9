"""The forecast: what the machines' queues lead to, worked out when it is read."""

from service.core.fleet import Fleet
from service.core.forecast.horizon import Horizons
from service.core.forecast.table import FleetTable
from service.core.forecast.timeline import Timeline, running_finish
from service.core.machines import Machine
from service.core.task import Task


class Forecast:
    """A cache over a fleet. Every answer depends only on the fleet and on the `now` that is given.

    So it is never stored, and no read can change a later one. It learns what is stale from
    `Fleet.stale`, which `Pool.apply` fills.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._timelines: dict[str, Timeline] = {}
        self._table = FleetTable([])
        self._horizons = Horizons(fleet.fastest)
        # The time and the fleet's revisions that the table is of.
        self._now, self._revision, self._speed_revision = 0.0, -1, -1
        # The machines whose latest timelines the table lacks, and those that the horizons lack.
        self._not_in_table: set[str] = set()
        self._not_in_horizons: set[str] = set()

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
        fleet = self._fleet
        if self._revision != fleet.revision:
            self._replace_table()
        elif self._speed_revision != fleet.speed_revision:
            self._table.copy_speeds()
        self._revision, self._speed_revision = fleet.revision, fleet.speed_revision
        table, due = self._table, self._not_in_table
        if now != self._now:
            due.update(table.expired(now))
            self._now = now
        if due or fleet.stale:
            due.update(fleet.stale)
            for machine_id in due & table.rows.keys():
                timeline = self.timeline(fleet.by_id[machine_id], now)
                table.copy_timeline(table.rows[machine_id], timeline)
                self._not_in_horizons.add(machine_id)
            due.clear()
            # Those that are left are lost.
            fleet.stale.clear()
        return table

    def horizon(self, workflow_id: str, now: float) -> float:
        """Return how soon the workflow can finish, going by its tasks that are on machines."""
        timelines = self.timelines(now)
        if self._horizons.fastest != self._fleet.fastest:
            self._horizons = Horizons(self._fleet.fastest)
            self._not_in_horizons.update(timelines)
        while self._not_in_horizons:
            machine_id = self._not_in_horizons.pop()
            self._horizons.update(machine_id, timelines[machine_id])
        return self._horizons.of(workflow_id)

    def validate(self, now: float) -> None:
        """Check every cached value against one that is worked out afresh."""
        table, fresh = self.table(now), FleetTable(self._fleet.machines)
        horizons = Horizons(self._fleet.fastest)
        for row, machine in enumerate(fresh.machines):
            cached, timeline = self._timelines[machine.id], Timeline(machine, now)
            assert (cached.places, cached.starts) == (timeline.places, timeline.starts), machine.id
            assert cached.finishes == timeline.finishes, machine.id
            fresh.copy_timeline(row, timeline)
            horizons.update(machine.id, timeline)
        assert (table.machines, table.active_by_band) == (fresh.machines, fresh.active_by_band)
        assert (table.slot_free_at == fresh.slot_free_at).all(), "the table's times are stale"
        assert (table.speeds == fresh.speeds).all(), "the table's speeds are stale"
        for workflow_id in {task.workflow_id for each in fresh.machines for task in each.queue}:
            assert self.horizon(workflow_id, now) == horizons.of(workflow_id), workflow_id

    def _replace_table(self) -> None:
        self._table = FleetTable(self._fleet.machines)
        self._not_in_table.update(self._table.rows)
        for machine_id in self._timelines.keys() - self._table.rows.keys():
            del self._timelines[machine_id]
            self._horizons.remove(machine_id)
            self._not_in_horizons.discard(machine_id)
