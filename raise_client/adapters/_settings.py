"""How a session reaches the service, and what it asks of it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

from raise_client import Client, ConfigurationError
from raise_client.adapters._values import as_hint

LONGEST_LOOKAHEAD = 1e9


@dataclass(frozen=True)
class Settings:
    """A session's settings. A wrong one raises `ConfigurationError` at once.

    `engine` names this engine in the pool. No two sessions may use one name at the same time, and
    a session takes over, or cancels, what an earlier one of its name has left. With
    `owns_machines`, the engine's machines are the pool's only ones. With `shadow`, the engine
    places every task itself, and only reports.

    `timeout` is the seconds for a call, which gets a little more for each task or event in it. With
    `lookahead`, an order may come that many seconds early, for workers that have a queue.
    """

    url: str | Sequence[str]
    _: KW_ONLY
    pool: str
    engine: str
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 5.0
    lookahead: float = 0.0
    owns_machines: bool = False
    shadow: bool = False

    def __post_init__(self) -> None:
        self.client().close()
        if as_hint(self.lookahead) is None:
            raise ConfigurationError("invalid_setting", "lookahead must be 0 or more seconds")
        if not self.engine:
            raise ConfigurationError("invalid_setting", "give the engine a name")

    def client(self) -> Client:
        # One retry covers a connection that was closed while idle, and a replica that has gone.
        return Client(
            self.url, pool=self.pool, api_key=self.api_key, timeout=self.timeout, retries=1
        )


def lookahead_for(defer: bool, lookahead: float) -> float:
    """Return the lookahead for an adapter's `defer`. Without it, a task may come however early."""
    return lookahead if defer or as_hint(lookahead) is None else LONGEST_LOOKAHEAD
