"""The refusals that a caller can act on. Each names its cause and what to do."""

_LONGEST_DETAIL = 1000


def shortened(detail: str) -> str:
    """Cut the middle, which is quoted input, out of a long message. Cause and advice stay."""
    if len(detail) <= _LONGEST_DETAIL:
        return detail
    kept = _LONGEST_DETAIL // 2 - 3
    return f"{detail[:kept]} ... {detail[-kept:]}"


class SchedulerError(Exception):
    """A refusal with a stable `code` for programs and a `detail` for people."""

    def __init__(self, code: str, detail: str) -> None:
        self.code = code
        self.detail = shortened(detail)
        super().__init__(code, self.detail)

    def __str__(self) -> str:
        return self.detail


class InvalidInputError(SchedulerError):
    """The input is wrong whatever the state."""


class NotFoundError(SchedulerError):
    """The input names something that does not exist."""


class ConflictError(SchedulerError):
    """The input is well formed, but the present state rules it out."""


class ForbiddenError(SchedulerError):
    """The caller's key does not allow the request."""


class UnavailableError(SchedulerError):
    """Something that we depend on is not answering. The same request may succeed later."""
