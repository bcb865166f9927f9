import signal
import sqlite3
from contextlib import closing

import pytest
import redis

from service.core import commands
from service.core.events import MachinesDeclared, TaskAssigned, TaskFinished, WorkflowSubmitted
from service.storage.base import BufferedTransition, SequenceError, StoreError
from service.storage.codec import decode_entry, encode_entry
from service.storage.journaled_pool import JournaledPool
from service.storage.opening import open_store
from support.builders import dag, machines
from support.processes import wait_for


@pytest.fixture
def store(tmp_path, redis_url):
    with closing(open_store(tmp_path, redis_url)) as store:
        yield store


def test_each_pool_has_its_own_journal_which_outlasts_the_connection(store, tmp_path, redis_url):
    for sequence in range(1, 13):
        store.append("a/é", sequence, b"\0entry %d" % sequence)
    store.append("b", 1, b"other")
    with closing(open_store(tmp_path, redis_url)) as reopened:
        assert reopened.id == store.id
        assert sorted(reopened.pools()) == ["a/é", "b"]
        assert reopened.entries("a/é", after=8, limit=2) == [(9, b"\0entry 9"), (10, b"\0entry 10")]
        assert reopened.entries("unknown", after=0, limit=9) == []


@pytest.mark.parametrize("sequence", [1, 3])
def test_an_append_out_of_sequence_writes_nothing(store, sequence):
    store.append("p", 1, b"first")
    with pytest.raises(SequenceError):
        store.append("p", sequence, b"again", BufferedTransition(1, b"t", 0))
    assert store.entries("p", 0, 9) == [(1, b"first")]
    assert store.transition_range("p") == range(0)


def test_the_buffer_drops_only_what_it_is_told_to(store):
    for number in range(1, 11):
        store.append(
            "p", number, b"e", BufferedTransition(number, b"%d" % number, min(number - 1, 6))
        )
    assert store.transition_range("p") == range(7, 11)
    assert store.transitions("p", after=0, limit=2) == [(7, b"7"), (8, b"8")]
    assert len(store.entries("p", 0, 99)) == 10


def test_a_newer_format_is_refused(store, tmp_path, redis_url):
    if redis_url:
        with redis.Redis.from_url(redis_url) as client:
            client.hset("raise:meta", "format", 99)
    else:
        with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db:
            db.execute("PRAGMA user_version = 99")
    with pytest.raises(StoreError, match=r"format 99.*upgrade"):
        open_store(tmp_path, redis_url)


def test_the_stored_form_of_events_is_fixed():
    stored = (
        b'[{"type":"machines_declared","clock":"wall","machines":[{"id":"m","speed":2}]},'
        b'{"type":"workflow_submitted","time":1,"workflow_id":"w","tasks":'
        b'[{"id":"a","workload":null,"type":null,"parents":[]},'
        b'{"id":"b","workload":0.1,"type":null,"parents":["a"]}]},'
        b'{"type":"task_assigned","time":1,"assignment_id":"a1","workflow_id":"w","task_id":"a",'
        b'"machine_id":"m","expected_start":1,"expected_finish":2,"policy":"raise",'
        b'"model_version":3},{"type":"task_finished","time":2,"workflow_id":"w","task_id":"a"}]'
    )
    events = [
        MachinesDeclared("wall", machines(m=2)),
        WorkflowSubmitted(1, "w", dag(a=None, b=(0.1, "a"))),
        TaskAssigned(1, "a1", "w", "a", "m", 1, 2, "raise", 3),
        TaskFinished(2, "w", "a"),
    ]
    assert encode_entry(events) == stored
    assert encode_entry(decode_entry(stored)) == stored


def submit(journal, name):
    if event := commands.submit_workflow(journal.current(), name, dag(a=1), 0.0):
        journal.commit([event])


def test_a_second_writer_is_stopped_and_then_sees_the_first_ones_work(store):
    first, second = JournaledPool("p", store), JournaledPool("p", store)
    second.current()
    submit(first, "one")
    with pytest.raises(SequenceError):
        submit(second, "two")
    submit(second, "two")
    assert list(second.current().running) == ["one", "two"]


def test_a_damaged_entry_is_named(store):
    store.append("p", 1, b"[]")
    store.append("p", 2, b'[{"type": "task_')
    with pytest.raises(StoreError, match="entry 2 in the journal of pool 'p'"):
        JournaledPool("p", store).current()


def test_a_write_that_lands_after_its_timeout_counts_once(tmp_path, redis_server):
    with closing(open_store(tmp_path, redis_server.url)) as store:
        journal = JournaledPool("p", store)
        submit(journal, "one")
        redis_server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(StoreError):
            submit(journal, "two")
        redis_server.process.send_signal(signal.SIGCONT)
        wait_for(lambda: store.entries("p", 1, 1), "the late write")
        submit(journal, "two")
        submit(journal, "three")
        assert list(journal.current().running) == ["one", "two", "three"]
        assert len(store.entries("p", 0, 9)) == 3
