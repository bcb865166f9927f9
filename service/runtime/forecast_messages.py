"""What the server and its forecast process say to each other, as lines of JSON."""

from msgspec import Struct

from service.core.finishes import Finishes
from service.policies.architecture import PartName


class ForecastRequest(Struct):
    pool: str
    # The pool's last journal entry when the request was made.
    sequence: int
    now: float
    # The workflows whose engines ask for nothing. Only the server knows which engines call.
    stalled: frozenset[str]
    # The version that answers for the pool, and its parts in whose place a rule does.
    model_version: int | None
    overruled: frozenset[PartName]


class Part(Struct, tag=True):
    """Some of a forecast's workflows. Reading them all at once would stop the server's threads."""

    pool: str
    finishes: Finishes


class Done(Struct, tag=True):
    """The parts since the last `Done` are a forecast that knows all up to that journal entry."""

    pool: str
    sequence: int
    as_of: float
    is_final: bool


class Failed(Struct, tag=True):
    pool: str


class Heartbeat(Struct, tag=True):
    pass


Reply = Part | Done | Failed | Heartbeat
