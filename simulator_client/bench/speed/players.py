"""Playing scripts in turns, in process or over HTTP, and timing their decisions."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from http.client import HTTPConnection
from math import ceil
from urllib.parse import urlsplit

from service.core.errors import UnavailableError
from service.policies.base import Policy
from service.scheduling.requests.asks import Ask
from service.simulation.in_process import InProcessScheduler
from simulator_client.bench.speed.scripts import ASSIGN, Request, Script

_TURNS = 30
_TIMEOUT_SECONDS = 600


class Connection:
    """The standard library's client. A heavier one would add to both sides, and flatter ours."""

    def __init__(self, url: str, pool: str = "default") -> None:
        self._http = HTTPConnection(urlsplit(url).netloc, timeout=_TIMEOUT_SECONDS)
        self._query = f"?pool={pool}"

    def call(self, path: str, body: bytes | None = None) -> bytes:
        method = "GET" if body is None else "POST"
        self._http.request(method, path + self._query, body, {"Content-Type": "application/json"})
        response = self._http.getresponse()
        answer = response.read()
        if response.status != 200:
            raise UnavailableError(
                "bench_failed", f"{path} got {response.status}: {answer[:300]!r}"
            )
        return answer

    def seconds(self, request: Request) -> float:
        started = time.perf_counter()
        self.call(*request)
        return time.perf_counter() - started

    def close(self) -> None:
        self._http.close()


class Player(ABC):
    def __init__(self, script: Script) -> None:
        self.length = len(script.steps)
        self.position = 0
        # Of each decision.
        self.seconds: list[float] = []

    def advance(self, steps: int) -> None:
        end = min(self.position + steps, self.length)
        for place in range(self.position, end):
            self._play(place)
        self.position = end

    @abstractmethod
    def _play(self, place: int) -> None: ...


class LocalPlayer(Player):
    """A decision is all of `/assign` but HTTP and the journal: finding the task to queueing it."""

    def __init__(self, script: Script, policy: Policy) -> None:
        super().__init__(script)
        self._steps = script.steps
        self.scheduler = InProcessScheduler(policy)
        for step in script.setup:
            step.play(self.scheduler)

    def _play(self, place: int) -> None:
        step, started = self._steps[place], time.perf_counter()
        step.play(self.scheduler)
        if isinstance(step.what, Ask):
            self.seconds.append(time.perf_counter() - started)


class HttpPlayer(Player):
    def __init__(self, script: Script, connection: Connection) -> None:
        super().__init__(script)
        self._requests = [step.request() for step in script.steps]
        self._connection = connection
        for step in script.setup:
            connection.call(*step.request())

    def _play(self, place: int) -> None:
        request = self._requests[place]
        seconds = self._connection.seconds(request)
        if request.path == ASSIGN:
            self.seconds.append(seconds)


def take_turns(players: Sequence[Player], share: float = 1.0) -> None:
    """Each plays that share of its script."""
    for _ in range(_TURNS):
        for player in players:
            player.advance(ceil(share * player.length / _TURNS))
