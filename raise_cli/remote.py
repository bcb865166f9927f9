"""The flags of the commands that call a running service, and their client.

Operators' commands must start quickly, so this imports nothing heavy.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

import raise_client
from service.core.errors import InvalidInputError, SchedulerError, UnavailableError

DEFAULT_URL = "http://127.0.0.1:8000"
_TIMEOUT_SECONDS, _RETRIES = 30.0, 2

Url = Annotated[str, typer.Option(envvar="RAISE_URL", help="The service.")]
Pool = Annotated[str, typer.Option(help="One of the service's pools.")]
ApiKey = Annotated[
    str | None,
    typer.Option(envvar="RAISE_API_KEY", help="The bearer key of every route but the health ones."),
]


@contextmanager
def connect(url: str, pool: str, api_key: str | None) -> Iterator[raise_client.Client]:
    """Yield a client, and turn its errors into those that the command line prints."""
    try:
        with raise_client.Client(
            url, pool=pool, api_key=api_key, timeout=_TIMEOUT_SECONDS, retries=_RETRIES
        ) as client:
            try:
                yield client
            except raise_client.NotFoundError as error:
                raise SchedulerError(error.code, _with_pools(error.detail, client, pool)) from None
    except raise_client.ConfigurationError as error:
        raise InvalidInputError(error.code, error.detail) from None
    except raise_client.RaiseError as error:
        if error.status is None:
            advice = "start the service with `raise-scheduler serve`, or mend --url"
            raise UnavailableError("unreachable", f"{error}; {advice}") from error
        if error.status == 401:
            problem = "does not know this key" if api_key else "needs a key"
            detail = f"the service {problem}; set RAISE_API_KEY or --api-key"
            raise SchedulerError(error.code, detail) from None
        kind = InvalidInputError if error.status == 422 else SchedulerError
        raise kind(error.code, error.detail) from None


def _with_pools(detail: str, client: raise_client.Client, pool: str) -> str:
    """Return a 404's message. Where the pool itself is missing, name the others in its place."""
    pools = client.request("/access")["pools"]
    if pool in pools:
        return detail.partition(";")[0]
    return no_such_pool(pool, pools)


def no_such_pool(pool: str, pools: list[str]) -> str:
    others = f"--pool can be {', '.join(map(repr, pools))}" if pools else "the service has none yet"
    return f"there is no pool {pool!r}; {others}"
