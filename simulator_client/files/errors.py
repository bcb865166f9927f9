"""How a reader reports a problem: an error that names the file, or a remark to the user."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from service.core.errors import InvalidInputError

# Tells the user of something that was repaired or left out.
Remark = Callable[[str], None]


def broken(detail: str) -> InvalidInputError:
    return InvalidInputError("broken_file", detail)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Prefix the file's name to any input error that the block raises."""
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(error.code, f"{path}: {error.detail}") from error
