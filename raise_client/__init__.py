"""What an engine imports to use raise-scheduler. See also `raise_client.dask` and `.parsl`."""

from raise_client._async_client import AsyncClient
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
