"""Checks a parsed JSON document against the fields that a reader expects."""

from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from service.core.resources import MAX_AMOUNT
from simulator_client.files.errors import broken

Name = Annotated[str, Meta(min_length=1)]
Amount = Annotated[float, Meta(ge=0, le=MAX_AMOUNT)]

_Shape = TypeVar("_Shape")


def convert(value: object, shape: type[_Shape], place: str = "") -> _Shape:
    """Return the value as that shape. An error names the field, after the value's own `place`."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        where = (place + path.rstrip("`")).lstrip(".") or "the document"
        raise broken(f"{where}: {problem[0].lower()}{problem[1:]}".replace("`", "'")) from error
    except UnicodeError as error:
        raise broken(f"{place or 'the document'} has text that is not valid Unicode") from error
