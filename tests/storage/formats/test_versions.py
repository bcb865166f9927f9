"""A store or a snapshot takes a newer version exactly when an older release needs to refuse it."""

import json
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest

from service.core import events, fleet
from service.core.archive import Packed, summary_of
from service.core.dag import Dag
from service.core.specs import Input, MachineSpec, TaskSpec
from service.storage.formats.journal import decode_entry, encode_entry
from service.storage.formats.snapshots import decode_snapshot, empty_pool, encode_snapshot
from service.storage.formats.versions import format_needed
from service.storage.formats.workflows import read_summary
from service.storage.journaled_pool import JournaledPool
from service.storage.opening import open_store
from service.storage.recovery import Recovery
from service.storage.restore import restore
from support.format_fixtures import POOL
from support.processes import post
from support.restoring import assert_deeply_equal

STORAGE = Path(__file__).parents[1]
GPU, NAMED = (("gpu", 1.0),), (Input(5.0, id="file"),)


def submitted(name="v", task=None, **terms):
    return events.WorkflowSubmitted(1.0, name, Dag([task or TaskSpec("a")]), **terms)


def assigned(**more):
    return events.TaskAssigned(1.0, "a1", "w", "a", "m", 1.0, 2.0, "rule", None, **more)


# Each has one thing that format 2 lacks, and leaves a trace that a snapshot of version 1 would.
LASTING = [
    events.MachinesDeclared("virtual", (MachineSpec("m", resources=GPU),)),
    events.MachinesDeclared("virtual", (MachineSpec("m", kind="k"),)),
    events.CordonChanged(1.0, "m", True),
    events.CordonChanged(1.0, "m", False),
    events.SharesSet({"é": 0.5}),
    submitted(owner=""),
    submitted(priority=-1.0),
    submitted(deadline=0.0),
    submitted(engine=""),
    submitted(task=TaskSpec("a", resources=GPU)),
    submitted(task=TaskSpec("a", size=0.0)),
    submitted(task=TaskSpec("a", inputs=NAMED)),
    events.TasksAdded(1.0, "w", Dag([TaskSpec("b", resources=GPU)])),
    events.WorkflowAmended(1.0, "w", 0.0, None),
    events.TasksOffered(1.0, "w", "", ("a",), 2.0),
    events.TaskRevised(1.0, "w", "a", None, NAMED),
]
# These come only after one of the above, or leave no trace that version 1 cannot hold.
FOLLOWING = [
    events.EngineHeard(1.0, "e"),
    events.CancelsConfirmed((("w", "a"),)),
    events.WorkflowChanged(1.0, "w", "cancelled", by_operator=True),
    events.TaskStopped(1.0, "w", "a", "cancelled", by_operator=True),
    events.TaskSeen(1.0, "w", "a", "m", gpus=()),
    assigned(gpus=(0,)),
    assigned(dispatched=True),
    events.RunTimesTaught((("é", 2.5, None, None), ("b", 1.0, 5.0, "w"))),
]


def plain_pool():
    pool = empty_pool()
    pool.apply(events.MachinesDeclared("virtual", (MachineSpec("m", slots=2),)))
    pool.apply(submitted("w", TaskSpec("a", slots=2), open=True))
    return pool


def version_of(pool):
    return int(encode_snapshot(pool).split(b"\n")[0].split()[1])


def test_the_events_that_format_3_adds_are_fixed():
    """Users' journals hold these lines. Add to the file, and never change one."""
    stored = (STORAGE / "journal_format_3.jsonl").read_bytes().splitlines()
    for event, line in zip(LASTING + FOLLOWING, stored, strict=True):
        written, read = encode_entry([event]), encode_entry(decode_entry(line))
        assert {"time": 0} | json.loads(written)[0] == {"time": 0} | json.loads(line)[0]
        assert {"time": 0} | json.loads(read)[0] == {"time": 0} | json.loads(line)[0]
        assert format_needed([events.ClockAdjusted(1.0, 0.0), *decode_entry(line)]) == 3, line


@pytest.mark.parametrize("event", LASTING, ids=lambda event: type(event).__name__)
def test_a_snapshot_keeps_each_new_fact_and_says_so(event):
    pool = plain_pool()
    assert version_of(pool) == 1
    pool.apply(event)
    assert version_of(pool) == 2
    assert_deeply_equal(decode_snapshot(encode_snapshot(pool)), pool)


def test_a_packed_workflow_keeps_its_version_and_its_summary():
    pool = plain_pool()
    pool.apply(submitted(owner="ann", priority=2.0, deadline=9.0, engine="e"))
    pool.apply(events.TaskFinished(4.0, "v", "a"))
    restored = decode_snapshot(encode_snapshot(decode_snapshot(encode_snapshot(pool))))
    entry = restored.finished.entries["v"]
    assert (type(entry), version_of(restored)) == (Packed, 2)
    assert summary_of(entry) == summary_of(pool.workflow("v"))
    assert summary_of(entry) == ("ann", "finished", 1.0, 2.0, 9.0, 3.0, "e")


def test_the_summaries_of_an_old_snapshot_are_read_when_first_asked_for(tmp_path):
    restore(STORAGE / "fixtures/backup-format-1", tmp_path, None)
    with closing(open_store(tmp_path, None)) as store:
        archive = Recovery(store, POOL).pool.finished
    assert {entry.summary_or_reader for entry in archive.entries.values()} == {read_summary}
    summaries = {name: summary_of(entry) for name, entry in archive.entries.items()}
    assert summaries == {name: summary_of(archive[name]) for name in archive}
    assert {each.status for each in summaries.values()} == {"finished", "cancelled"}


def test_a_cordon_outlasts_its_machine_in_a_snapshot(monkeypatch):
    monkeypatch.setattr(fleet, "_LOST_MACHINES_KEPT", 0)
    pool = plain_pool()
    pool.apply(events.CordonChanged(1.0, "m", True))
    pool.apply(events.MachineChanged(2.0, "m", "lost"))
    assert (pool.fleet.by_id, version_of(pool)) == ({}, 2)
    restored = decode_snapshot(encode_snapshot(pool))
    restored.apply(events.MachinesDeclared("virtual", (MachineSpec("m"),)))
    assert restored.fleet.by_id["m"].cordoned


def test_new_fields_that_are_sent_with_their_defaults_are_not_written(open_client):
    client = open_client(policy="eft")
    post(client, "/machines", machines=[{"id": "m", "resources": {"gpu": 0}}], clock="virtual")
    post(client, "/workflows", id="w", tasks=[{"id": "a", "resources": {}}], priority=0.0)
    post(client, "/assign", workflow_id="w", task_id="a")
    store = client.app.state.scheduler.store
    written = b"".join(entry for _, entry in store.entries("default", 0, 9))
    assert [key for key in (b"priority", b"resources", b"gpus") if key in written] == []
    assert store.format_version() == 1


def test_the_format_is_raised_before_the_entry_and_only_once(store):
    journal, calls = JournaledPool("p", store), []
    with (
        patch.object(store, "require_format", lambda version: calls.append(store.heads())),
    ):
        for event in (submitted("w"), submitted("x", owner="ann"), submitted("y", owner="ann")):
            with journal.transaction() as transaction:
                transaction.stage(event)
    assert calls == [{"p": 1}]
