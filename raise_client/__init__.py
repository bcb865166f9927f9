"""What an engine imports to use raise-scheduler. See also `raise_client.dask` and `.parsl`."""

from typing import TYPE_CHECKING

from raise_client._client import Client
from raise_client._errors import (
    ConfigurationError,
    ConflictError,
    DeadlineError,
    InvalidRequestError,
    NotFoundError,
    RaiseError,
    RefusedError,
    UnauthorizedError,
    UnavailableError,
)

if TYPE_CHECKING:
    from raise_client._async_client import AsyncClient

__all__ = [
    "AsyncClient",
    "Client",
    "ConfigurationError",
    "ConflictError",
    "DeadlineError",
    "InvalidRequestError",
    "NotFoundError",
    "RaiseError",
    "RefusedError",
    "UnauthorizedError",
    "UnavailableError",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Importing aiohttp takes a tenth of a second, which every Snakemake run would wait for.
        if name != "AsyncClient":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from raise_client._async_client import AsyncClient

        return AsyncClient
