"""Picks the store from the settings."""

from pathlib import Path

from service.storage.base import Store
from service.storage.redis_store import RedisStore
from service.storage.sqlite_store import SqliteStore


def open_store(data_dir: Path, redis_url: str | None) -> Store:
    return RedisStore(redis_url) if redis_url else SqliteStore(data_dir / "journal.sqlite3")
