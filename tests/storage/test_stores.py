import gzip
import json
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import redis

from service.core import events
from service.core.dag import Dag
from service.core.events import WorkloadEstimates
from service.core.specs import Input, MachineSpec, TaskSpec
from service.storage.base import SequenceError, StoreError, Transitions
from service.storage.formats.journal import decode_entry, encode_entry, plain_size
from service.storage.formats.versions import format_needed
from service.storage.journaled_pool import JournaledPool
from service.storage.opening import open_store
from support.builders import dag
from support.processes import wait_for


def test_each_pool_has_its_own_journal_which_outlasts_the_connection(store, tmp_path, redis_url):
    for sequence in range(1, 13):
        store.append("a/é", sequence, b"\0entry %d" % sequence)
    store.append("b", 1, b"other")
    with closing(open_store(tmp_path / "data", redis_url)) as reopened:
        assert reopened.id == store.id
        assert sorted(reopened.pools()) == ["a/é", "b"]
        assert reopened.entries("a/é", after=8, limit=2) == [(9, b"\0entry 9"), (10, b"\0entry 10")]
        assert reopened.entries("unknown", after=0, limit=9) == []


@pytest.mark.parametrize("sequence", [1, 3])
def test_an_append_out_of_sequence_writes_nothing(store, sequence):
    store.append("p", 1, b"first")
    with pytest.raises(SequenceError):
        store.append("p", sequence, b"again", Transitions([(1, b"t")], 0))
    assert store.entries("p", 0, 9) == [(1, b"first")]
    assert store.transition_range("p") == range(0)


def test_the_buffer_drops_only_what_it_is_told_to(store):
    for number in range(1, 11):
        store.append("p", number, b"e", Transitions([(number, b"%d" % number)], min(number - 1, 6)))
    assert store.transition_range("p") == range(7, 11)
    assert store.transitions("p", after=0, limit=2) == [(7, b"7"), (8, b"8")]
    assert len(store.entries("p", 0, 99)) == 10


def test_a_newer_format_is_refused(store, tmp_path, redis_url):
    if redis_url:
        with redis.Redis.from_url(redis_url) as client:
            client.hset("raise:meta", "format", 99)
    else:
        with closing(sqlite3.connect(tmp_path / "data" / "journal.sqlite3")) as db:
            db.execute("PRAGMA user_version = 99")
    with pytest.raises(StoreError, match=r"format 99.*upgrade"):
        open_store(tmp_path / "data", redis_url)


def parsed(entries):
    """Each entry's one object. Two fields have the default 0, which may be written or left out."""
    zeros = {"machines_declared": {"time": 0}, "clock_adjusted": {"arrival_shift": 0}}
    return [zeros.get(each["type"], {}) | each for [each] in map(json.loads, entries)]


def test_the_stored_form_of_events_is_fixed():
    """Users' journals hold these lines. Add to the file, and never change one."""
    full = TaskSpec(
        "b", 0.1, "é", ("a",), 2, ("gpu",), ("m",), (Input(5, "a"), Input(6, None, "m"))
    )
    every_kind = [
        events.MachinesDeclared(
            "wall", (MachineSpec("m"), MachineSpec("n", 2, 3, ("gpu",), 4, 5)), 1
        ),
        events.MachinesDeclared("virtual", (MachineSpec("m", 1),)),
        events.MachineChanged(1, "m", "lost"),
        events.WorkflowSubmitted(1, "w", Dag([TaskSpec("a")])),
        events.WorkflowSubmitted(1, "w", Dag([TaskSpec("a")]), open=True),
        events.TasksAdded(1, "w", Dag([full], known={"a"})),
        events.WorkflowChanged(1, "w", "closed"),
        events.WorkflowChanged(1, "w", "cancelled", still_running=True),
        events.TaskAssigned(1, "a1", "w", "a", "m", 1, 2, "eft", None),
        events.TaskDeferred(1, "w", "a", 9),
        events.TaskSeen(1, "w", "a", "m"),
        events.TaskSeen(1, "w", "a", "m", started=False),
        events.TaskFinished(2, "w", "a"),
        events.TaskFinished(2, "w", "a", "m", 1, timed=False),
        events.TaskStopped(2, "w", "a", "reset"),
        events.TaskStopped(2, "w", "a", "cancelled", "m", still_running=True),
        events.TaskRevised(1, "w", "a", ("m",), (Input(6, None, "m"),)),
        events.TaskFinished(2, "w", "a", run_time=0.5),
        events.WorkflowSubmitted(1, "w", Dag([TaskSpec("a")]), plan={"a": "m"}),
    ]
    stored = Path(__file__).with_name("journal_format_1.jsonl").read_bytes().splitlines()
    assert parsed(encode_entry([event]) for event in every_kind) == parsed(stored)
    assert parsed(encode_entry(decode_entry(line)) for line in stored) == parsed(stored)
    assert format_needed(every_kind) == 1
    assert decode_entry(stored[5])[0].dag.specs == (full,)


def test_the_events_that_format_2_adds_are_fixed():
    estimates = WorkloadEstimates(3, (("x", False, 0.5), (None, True, 0.0)), ((False, 0.25),))
    added = [
        events.ClockAdjusted(3.0, 0.0),
        events.ClockAdjusted(3.0, 0.0, arrival_shift=3.0),
        events.WorkflowSubmitted(1, "w", Dag([TaskSpec("a")]), estimates=estimates),
    ]
    stored = Path(__file__).with_name("journal_format_2.jsonl").read_bytes().splitlines()
    assert parsed(encode_entry([event]) for event in added) == parsed(stored)
    assert decode_entry(stored[2])[0].estimates == estimates
    assert [format_needed(decode_entry(line)) for line in stored] == [2] * 3


def submit(journal, name):
    with journal.transaction() as transaction:
        if not transaction.pool.find(name):
            transaction.stage(events.WorkflowSubmitted(0.0, name, dag(a=1)))


def test_a_second_writer_is_stopped_and_then_sees_the_first_ones_work(store):
    first, second = JournaledPool("p", store), JournaledPool("p", store)
    submit(first, "one")
    with pytest.raises(SequenceError):
        submit(second, "two")
    submit(second, "two")
    assert list(second.current().running) == ["one", "two"]


def test_a_damaged_entry_is_named(store):
    store.append("p", 1, b"[]")
    store.append("p", 2, b'[{"type": "task_')
    with pytest.raises(StoreError, match="entry 2 in the journal of pool 'p'"):
        JournaledPool("p", store)


def test_a_write_that_lands_after_its_timeout_counts_once(tmp_path, redis_server):
    with closing(open_store(tmp_path, redis_server.url)) as store:
        witnessed = []
        journal = JournaledPool("p", store, lambda event, _: witnessed.append(event.workflow_id))
        submit(journal, "one")
        redis_server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(StoreError):
            submit(journal, "two")
        redis_server.process.send_signal(signal.SIGCONT)
        wait_for(lambda: store.entries("p", 1, 1), "the late write")
        submit(journal, "two")
        submit(journal, "three")
        assert list(journal.current().running) == witnessed == ["one", "two", "three"]
        assert len(store.entries("p", 0, 9)) == 3


def test_redis_is_written_to_after_it_has_closed_our_connection_and_forgotten_our_scripts(
    redis_server, tmp_path
):
    with (
        closing(open_store(tmp_path, redis_server.url)) as store,
        redis.Redis.from_url(redis_server.url) as client,
    ):
        store.append("p", 1, b"first")
        client.script_flush()
        assert client.client_kill_filter(_type="normal", skipme=True) == 2
        store.append("p", 2, b"second")
        assert store.entries("p", 0, 9) == [(1, b"first"), (2, b"second")]


def test_a_large_entry_is_in_gzip_and_damage_to_it_shows():
    tasks = Dag(TaskSpec(f"task {number}", 1.0) for number in range(10_000))
    entry = encode_entry([events.WorkflowSubmitted(0.0, "w", tasks)])
    text = gzip.decompress(entry)
    assert plain_size(entry) == plain_size(text) == len(text)
    assert decode_entry(entry)[0].dag.specs == decode_entry(text)[0].dag.specs == tasks.specs
    for damaged in (entry[:-9], entry[:99] + bytes(9) + entry[108:]):
        with pytest.raises(ValueError, match="gzip"):
            decode_entry(damaged)
