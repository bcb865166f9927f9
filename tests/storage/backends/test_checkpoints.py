"""A checkpoint that overlaps a write can corrupt the file, in SQLite 3.7.0 to 3.51.2."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from service.storage.backends import checkpointer, sqlite_store
from service.storage.base import Snapshot, Transitions
from service.storage.opening import open_store
from support.processes import wait_for

MEBIBYTE = bytes(2**20)
TRY_A_WRITE = "import sqlite3, sys; sqlite3.connect(sys.argv[1], 0).execute('BEGIN IMMEDIATE')"


@pytest.fixture
def checkpoints(tmp_path, monkeypatch):
    """For each checkpoint that begins, whether another process could write at that moment."""
    could_write, connect = [], sqlite3.connect

    def trace(statement):
        if "wal_checkpoint" in statement:
            command = [sys.executable, "-c", TRY_A_WRITE, tmp_path / "journal.sqlite3"]
            refusal = subprocess.run(command, capture_output=True, text=True).stderr
            could_write.append("database is locked" not in refusal)

    def traced(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(trace)
        return db

    monkeypatch.setattr(sqlite3, "connect", traced)
    monkeypatch.setattr(checkpointer, "_CHECKPOINT_BYTES", 2**20)
    return could_write


def test_no_process_can_write_during_a_servers_checkpoint(tmp_path, checkpoints):
    with closing(open_store(tmp_path, None)) as store:
        store.append("p", 1, b"e", Transitions([(1, MEBIBYTE)], 0))
    assert {*checkpoints} == {False}


def test_no_process_can_write_during_the_checkpoint_of_a_snapshot(tmp_path, checkpoints):
    with closing(open_store(tmp_path, None)) as store:
        store.append("p", 1, b"e")
        store.save_snapshot("p", Snapshot(2 * MEBIBYTE, 1, b"e", 0))
    assert {*checkpoints} == {False}


def test_a_checkpoint_is_left_out_while_another_connection_writes(
    tmp_path, checkpoints, monkeypatch
):
    monkeypatch.setattr(sqlite_store, "_BUSY_SECONDS", 0.05)
    with (
        closing(open_store(tmp_path, None)) as store,
        closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as other,
    ):
        other.execute("BEGIN IMMEDIATE")
        store._checkpointer.count_commit(2**21)
        store._checkpointer.wait()
    assert checkpoints == []


def test_sqlite_never_starts_a_checkpoint_by_itself(tmp_path, monkeypatch):
    """It would do so after a commit, when the write lock is free again."""
    monkeypatch.setattr(checkpointer, "_CHECKPOINT_BYTES", 2**40)
    path = tmp_path / "journal.sqlite3"
    with closing(open_store(tmp_path, None)) as store:
        size = path.stat().st_size
        for sequence in range(1, 140):
            store.append("p", sequence, b"e", Transitions([(sequence, MEBIBYTE)], 0))
        assert path.stat().st_size == size


def test_the_log_is_copied_and_starts_again(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "_CHECKPOINT_BYTES", 2**24)
    path = tmp_path / "journal.sqlite3"
    with closing(open_store(tmp_path, None)) as store:
        for sequence in range(1, 17):
            store.append("p", sequence, b"e", Transitions([(sequence, MEBIBYTE)], 0))
        wait_for(lambda: path.stat().st_size > 2**24 - 2**20, "the checkpoint")
        store._checkpointer.wait()
        log_size = path.with_name("journal.sqlite3-wal").stat().st_size
        for sequence in range(17, 28):
            store.append("p", sequence, b"e", Transitions([(sequence, MEBIBYTE)], 0))
        assert path.with_name("journal.sqlite3-wal").stat().st_size == log_size
        assert store.transition_range("p") == range(1, 28)
