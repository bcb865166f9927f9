"""The one exception tree.

RaiseError
|- ConfigurationError
|- UnavailableError
|  '- DeadlineError
'- RefusedError
   '- UnauthorizedError, NotFoundError, ConflictError, InvalidRequestError
"""

from collections.abc import Mapping


class RaiseError(Exception):
    """Any error of the client: `code` is for programs, and `status` is None if no answer came."""

    def __init__(
        self,
        code: str,
        detail: str,
        status: int | None = None,
        reasons: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(code, detail, status, reasons)
        self.code = code
        self.detail = detail
        self.status = status
        # With `no_machine_fits`: how many machines were ruled out for each reason.
        self.reasons = dict(reasons or {})

    def __str__(self) -> str:
        return self.detail


class ConfigurationError(RaiseError, ValueError):
    """An argument cannot work, or the engine's version cannot. Nothing was sent."""


class UnavailableError(RaiseError):
    """No usable answer came. The request may have landed, and it is safe to send it again."""


class DeadlineError(UnavailableError):
    """The service was still silent at the deadline."""


class RefusedError(RaiseError):
    """The service said no, and has changed nothing."""


class UnauthorizedError(RefusedError):
    """The API key is missing or wrong, or may only read."""


class NotFoundError(RefusedError):
    """The request names something that the pool does not have."""


class ConflictError(RefusedError):
    """The pool's present state rules the request out."""


class InvalidRequestError(RefusedError):
    """The request is wrong whatever the state."""
