"""Wraps `raise_client` for the commands: it sends the core's values and raises its errors."""

from typing import Any

import msgspec

import raise_client
from service.core.errors import InvalidInputError, SchedulerError, UnavailableError

# Repeats are safe, so a replay rides out a restart of the service or its store.
_TIMEOUT_SECONDS, _RETRIES = 30.0, 100
# A service that has never answered is more likely not there.
_FIRST_RETRIES = 2


def plain_fields(value: object) -> Any:
    """Convert the core's values to JSON's types, less the fields that have their defaults."""
    return msgspec.to_builtins(value, enc_hook=float)  # The hook is for NumPy's numbers.


class PoolClient:
    def __init__(self, url: str, pool: str, api_key: str | None = None) -> None:
        self.pool = pool
        try:
            self._client, self._patient_client = (
                raise_client.Client(
                    url, pool=pool, api_key=api_key, timeout=_TIMEOUT_SECONDS, retries=retries
                )
                for retries in (_FIRST_RETRIES, _RETRIES)
            )
        except raise_client.ConfigurationError as error:
            raise InvalidInputError(error.code, error.detail) from None

    def close(self) -> None:
        self._client.close()

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST the body, which may hold the core's values, or GET if there is none."""
        plain = None if body is None else plain_fields(body)
        try:
            answer = self._client.request(path, plain)
        except raise_client.RaiseError as error:
            if error.status is None:
                advice = "start the service with `raise-scheduler serve`, or mend --url"
                raise UnavailableError("unreachable", f"{error}; {advice}") from error
            method = "GET" if body is None else "POST"
            raise SchedulerError(
                error.code, f"{method} {path} got {error.status}: {error}"
            ) from None
        if self._client is not self._patient_client:
            self._client.close()
            self._client = self._patient_client
        return answer
