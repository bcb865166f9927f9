"""The service's keys, and the caller that each stands for."""

import tomllib
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from service.api.schemas.fields import Name
from service.core.errors import InvalidInputError
from service.settings import Settings

_MAX_FILE_BYTES = 2**22


class Caller(NamedTuple):
    """Who sent a request, and what they may do."""

    # For the log. It is never the key itself.
    name: str
    may_write: bool = True
    # None is no limit.
    pools: frozenset[str] | None = None
    owner: str | None = None

    def may_use(self, pool: str) -> bool:
        return self.pools is None or pool in self.pools

    def may_see(self, owner: str | None) -> bool:
        return self.owner is None or self.owner == owner


# The caller of a service that has no keys.
ANYONE = Caller("anyone")


class _Entry(BaseModel):
    # A misspelt limit must never give a key without one.
    model_config = ConfigDict(extra="forbid", strict=True)

    key: str
    owner: Name | None = None
    pools: Annotated[list[Name], Field(min_length=1)] | None = None
    read_only: bool = False


class Keys:
    def __init__(self, settings: Settings) -> None:
        # By digest, so that the time of a look-up tells nothing of a key. A key that is given as
        # both kinds may write.
        self._callers = {
            _digest(key): Caller(f"{flag} {number}", may_write)
            for flag, keys, may_write in (
                ("read-key", settings.read_key, False),
                ("api-key", settings.api_key, True),
            )
            for number, key in enumerate(keys, 1)
        }
        path = settings.keys_file
        for key, caller in _read_file(path) if path else ():
            if other := self._callers.get(_digest(key)):
                raise _refusal(path, f"{caller.name!r} has the same key as {other.name!r}")
            self._callers[_digest(key)] = caller

    def caller_of(self, key: bytes) -> Caller | None:
        return self._callers.get(sha256(key).digest())


def _digest(key: str) -> bytes:
    return sha256(key.encode()).digest()


def _read_file(path: Path) -> Iterator[tuple[str, Caller]]:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise _refusal(path, f"it is over {_MAX_FILE_BYTES // 2**20} MiB")
        tables = tomllib.loads(path.read_text("utf-8-sig"))
        entries = TypeAdapter(dict[Name, _Entry]).validate_python(tables)
    except OSError as error:
        raise _refusal(path, error.strerror) from None
    except UnicodeDecodeError:
        raise _refusal(path, "it is not UTF-8; save it in that encoding") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise _refusal(path, f"it is not TOML: {error}") from None
    except ValidationError as error:
        # The values are left out of the message, since one may be a key.
        problem = error.errors()[-1]
        form = "write [NAME] above each key, with key and perhaps owner, pools and read_only"
        place = ".".join(map(str, problem["loc"]))
        raise _refusal(path, f"{place}: {problem['msg']}; {form}") from None
    if not entries:
        raise _refusal(path, "it has no keys")
    for name, entry in entries.items():
        if not (entry.key and entry.key.isprintable() and " " not in entry.key):
            raise _refusal(path, f"the key of {name!r} is empty, or has a space or a line break")
        pools = None if entry.pools is None else frozenset(entry.pools)
        yield entry.key, Caller(name, not entry.read_only, pools, entry.owner)


def _refusal(path: Path | None, problem: str | None) -> InvalidInputError:
    return InvalidInputError("invalid_keys_file", f"cannot use the keys in {path}: {problem}")
