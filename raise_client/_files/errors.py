"""How a reader reports a problem: an error, or a remark to the user."""

from collections.abc import Callable

# Tells the user of something that was repaired or left out.
Remark = Callable[[str], None]


class FileError(ValueError):
    """A file or a value cannot be read. `code` is for programs, and `detail` for people."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(code, detail)
        self.code, self.detail = code, detail

    def __str__(self) -> str:
        return self.detail


def broken(detail: str) -> FileError:
    return FileError("broken_file", detail)
