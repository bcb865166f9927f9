"""Turns a reader's problems into the service's input errors, which name the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raise_client._files.errors import FileError
from raise_client._files.errors import Remark as Remark
from service.core.errors import InvalidInputError


def broken(detail: str) -> InvalidInputError:
    return InvalidInputError("broken_file", detail)


@contextmanager
def naming(path: Path | None) -> Iterator[None]:
    """Prefix the file's name, if there is a file, to any input error that the block raises."""
    try:
        yield
    except (FileError, InvalidInputError) as error:
        detail = error.detail if path is None else f"{path}: {error.detail}"
        raise InvalidInputError(error.code, detail) from error
