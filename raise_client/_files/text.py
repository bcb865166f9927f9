"""Reads a file's text, gzipped or not, up to a size limit."""

import gzip
import io
import logging
import zlib
from pathlib import Path

from bs4 import UnicodeDammit

from raise_client._files.errors import FileError, broken

MAX_FILE_BYTES = 256 * 2**20

GZIP_MAGIC = b"\x1f\x8b"
# Tried after a byte-order mark. Latin-1 never fails, so no installed detector gets to guess.
ENCODINGS = ("utf-8", "cp1252", "latin-1")

# Beautiful Soup warns that an empty file could not be decoded.
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)


def read_text(path: Path) -> str:
    """Return the file's text, with `\\n` for every line end and no byte-order mark."""
    text = UnicodeDammit(_read_bytes(path), user_encodings=ENCODINGS).unicode_markup or ""
    require_text(text)
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def require_text(start: str) -> None:
    """Refuse a file whose start shows it to be binary."""
    if "\0" in start[:1024] and not start.lstrip().startswith(("<", "{")):
        raise FileError("not_text", "it is not a text file; unpack it, or save it as UTF-8")


def is_pipe(path: Path) -> bool:
    """Say whether reading the file uses it up."""
    return path.is_fifo() or path.is_char_device()


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = _read_to_limit(file)
        if data.startswith(GZIP_MAGIC):
            return _read_to_limit(gzip.GzipFile(fileobj=io.BytesIO(data)))
        return data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise broken(f"the gzip data is damaged or cut short: {error}") from error
    except OSError as error:
        raise broken(f"cannot read it: {error.strerror}") from error


def _read_to_limit(file: io.BufferedIOBase) -> bytes:
    data = io.BytesIO()
    while chunk := file.read(2**20):
        data.write(chunk)
        if data.tell() > MAX_FILE_BYTES:
            raise FileError(
                "file_too_large", f"it holds over {MAX_FILE_BYTES // 2**20} MiB, which is the limit"
            )
    return data.getvalue()
