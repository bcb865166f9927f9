"""Playing scripts in turns, in process or over HTTP, and timing their decisions."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from math import ceil

from service.scheduling.requests.asks import Ask
from service.simulation.in_process import InProcessScheduler
from simulator_client.bench.harness.connection import Connection
from simulator_client.bench.speed.scripts import Script, Step

_TURNS = 30


class Player:
    """Plays a script's setup at once, and its steps on request.

    In process, a decision is all of `/assign` but HTTP and the journal.
    """

    def __init__(self, script: Script, target: InProcessScheduler | Connection) -> None:
        def prepared(step: Step) -> Callable[[], object]:
            if isinstance(target, Connection):
                return partial(target.call, step.request())
            return partial(step.play, target)

        self._steps = [(prepared(step), isinstance(step.what, Ask)) for step in script.steps]
        self.length, self.position = len(script.steps), 0
        # The time that each decision took.
        self.seconds: list[float] = []
        for step in script.setup:
            prepared(step)()

    def advance(self, steps: int) -> None:
        for play, is_decision in self._steps[self.position : self.position + steps]:
            started = time.perf_counter()
            play()
            if is_decision:
                self.seconds.append(time.perf_counter() - started)
            self.position += 1


def take_turns(players: Sequence[Player], share: float = 1.0) -> None:
    """Play that share of each player's script, in short turns."""
    for _ in range(_TURNS):
        for player in players:
            player.advance(ceil(share * player.length / _TURNS))
