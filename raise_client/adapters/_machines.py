"""The engine's machines beside the pool's, and what makes the pool's match."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, cast

from raise_client import bodies


class MachineNews(NamedTuple):
    declarations: list[bodies.Machine]
    events: list[bodies.Event]


class Machines:
    """A declaration makes a machine active, so each is made with the pool's states in hand.

    A machine that drains in the pool, and that this engine did not drain, is an operator's order.
    """

    def __init__(self, is_owner: bool) -> None:
        self._is_owner = is_owner
        self.own: dict[str, bodies.Machine] = {}
        self.draining: set[str] = set()
        # The pool's machines, as last read or sent.
        self.in_pool: dict[str, bodies.Machine] = {}
        self.closed_by_operator: set[str] = set()
        self._drained_by_operator: set[str] = set()
        self._sent: dict[str, bodies.Machine] = {}
        self._sent_draining: set[str] = set()
        # Machines that went since the last call.
        self._lost: dict[str, bodies.Machine] = {}
        self._in_use: set[str] = set()
        self._is_first_contact = True

    @property
    def known(self) -> Mapping[str, bodies.Machine]:
        return self.own if self._is_owner else self.in_pool | self.own

    @property
    def lacks_some(self) -> bool:
        """Whether the pool has lost a machine that was declared to it, and that is still there."""
        return any(name in self.own and name not in self.in_pool for name in self._sent)

    def set(self, machine: bodies.Machine, is_draining: bool) -> bool:
        """Record a machine, and return whether that is news."""
        name = machine["id"]
        if (self.own.get(name), name in self.draining) == (machine, is_draining):
            return False
        self.own[name] = machine
        (self.draining.add if is_draining else self.draining.discard)(name)
        return True

    def lose(self, name: str) -> bool:
        if machine := self.own.pop(name, None):
            self.draining.discard(name)
            self._lost[name] = machine
        return machine is not None

    def read(self, views: Iterable[bodies.MachineView]) -> None:
        """Take in the pool's machines, as `/status` has them."""
        live = {view["id"]: view for view in views if view["state"] != "lost"}
        self.in_pool = {name: _declaration(view) for name, view in live.items()}
        draining = {name for name, view in live.items() if view["state"] == "draining"}
        self._drained_by_operator &= draining
        self._drained_by_operator |= draining - self._sent_draining
        cordoned = {name for name, view in live.items() if view["cordoned"]}
        self.closed_by_operator = self._drained_by_operator | cordoned
        self._in_use = {name for name, view in live.items() if view["queued"]}

    def take_news(self, now: float, is_sync: bool) -> MachineNews:
        """Return what the pool lacks, as of the last `read`, and count that as sent."""
        gone = {name for name in self._lost if name not in self.own}
        if is_sync and self._is_owner:
            gone |= self.in_pool.keys() - self.own.keys()
        resumed = self._sent_draining - self.draining
        declared = {
            name: machine
            for name, machine in self.own.items()
            if self._sent.get(name) != machine or name not in self.in_pool or name in resumed
        }
        # Events may name a machine that came and went between two calls.
        passing = {name: self._lost[name] for name in gone - self.in_pool.keys()}
        drains = self.draining - self._sent_draining if not is_sync else {*self.draining}
        drains |= declared.keys() & (self.draining | self._drained_by_operator)
        events: list[bodies.Event] = []
        if self._is_first_contact and self._is_owner:
            # An engine that was killed has left its tasks there, and would never report them.
            events += _events("machine_restarted", self._in_use & self.own.keys())
        events += _events("machine_draining", drains) + _events("machine_lost", gone)
        for event in events:
            event["time"] = now
        self.in_pool = {n: m for n, m in (self.in_pool | declared).items() if n not in gone}
        self._sent, self._sent_draining = dict(self.own), {*self.draining}
        self._lost, self._is_first_contact = {}, False
        return MachineNews([*declared.values(), *passing.values()], events)

    def forget_sent(self) -> None:
        """Have every machine declared again, after a call that may not have landed."""
        self._sent = {}
        # Any of these may drain in the pool by this engine's word.
        self._sent_draining |= self.draining


def fits(task: bodies.TaskDescription, machine: bodies.Machine) -> bool:
    """Say whether a machine could ever have a task."""
    has = machine.get("resources", {})
    return (
        task.get("slots", 1) <= machine.get("slots", 1)
        and {*task.get("labels", ())} <= {*machine.get("labels", ())}
        and machine["id"] in (task.get("candidates") or [machine["id"]])
        and all(amount <= has.get(name, 0) for name, amount in task.get("resources", {}).items())
    )


def _declaration(view: Mapping[str, Any]) -> bodies.Machine:
    return cast(bodies.Machine, {name: view[name] for name in bodies.Machine.__annotations__})


def _events(kind: bodies.EventType, names: Iterable[str]) -> list[bodies.Event]:
    return [{"type": kind, "machine_id": name} for name in sorted(names)]
