"""A file's text, whether gzipped or not, in whichever encoding it was saved."""

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path

from service.core.errors import InvalidInputError
from simulator_client.files.errors import broken

MAX_FILE_BYTES = 256 * 2**20

_GZIP_MAGIC = b"\x1f\x8b"
# UTF-32's little-endian mark starts like UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)["']""")


def read_text(path: Path) -> str:
    """With `\\n` for every line end, and without a byte-order mark."""
    data = _read_bytes(path)
    if data.startswith(_GZIP_MAGIC):
        data = _gunzip(data)
    text = _decode(data).lstrip("\ufeff").rstrip("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path) -> bytes:
    try:
        _check_size(path.stat().st_size)
        # A pipe has no size until it is read.
        with path.open("rb") as file:
            return _read_to_limit(file)
    except OSError as error:
        raise broken(f"cannot read it: {error.strerror}") from error


def _gunzip(data: bytes) -> bytes:
    try:
        return _read_to_limit(gzip.GzipFile(fileobj=io.BytesIO(data)))
    except (OSError, EOFError, zlib.error) as error:
        raise broken(f"the gzip data is damaged or cut short: {error}") from error


def _read_to_limit(file: io.BufferedIOBase) -> bytes:
    data = io.BytesIO()
    while chunk := file.read(2**20):
        data.write(chunk)
        _check_size(data.tell())
    return data.getvalue()


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InvalidInputError(
            "file_too_large", f"it holds over {MAX_FILE_BYTES // 2**20} MiB, which is the limit"
        )


def _decode(data: bytes) -> str:
    encoding = _evident_encoding(data)
    if encoding is None:
        if b"\0" in data[:1024] and not data.lstrip().startswith((b"<", b"{")):
            raise InvalidInputError("not_text", "it is not a text file; unpack or export it first")
        try:
            return data.decode("utf-8")
        except UnicodeDecodeError as error:
            encoding = _legacy_encoding(data)
            if encoding == "cp1252" and not data[: error.start].isascii():
                line = data.count(b"\n", 0, error.start) + 1
                raise broken(f"line {line}: it is UTF-8 up to a damaged byte here") from error
    try:
        return data.decode(encoding)
    except (UnicodeError, LookupError) as error:
        advice = "it may be cut short" if "truncated" in str(error) else "save it as UTF-8"
        raise broken(f"cannot read it as {encoding} ({error}); {advice}") from error


def _evident_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each of its first, ASCII, characters.
    even, odd = data[0:8:2], data[1:8:2]
    if len(odd) == 4 and all(even) and not any(odd):
        return "utf-16-le"
    if len(odd) == 4 and all(odd) and not any(even):
        return "utf-16-be"
    return None


def _legacy_encoding(data: bytes) -> str:
    declared = _DECLARED_ENCODING.match(data)
    if declared and not declared[1].lower().startswith(b"utf"):
        return declared[1].decode()
    return "cp1252"  # What Windows editors and spreadsheets write in the West.
