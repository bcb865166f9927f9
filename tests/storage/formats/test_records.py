from typing import get_args

import pytest
from msgspec import Struct, structs

from service.core import events
from service.storage.formats import records
from service.storage.formats.journal import decode_entry, encode_entry


def test_every_event_has_a_record():
    assert {*get_args(events.Event)} <= records.RECORD_TYPES.keys()


@pytest.mark.parametrize(("core", "record"), records.RECORD_TYPES.items())
def test_a_record_has_a_place_for_each_field_with_the_same_default(core, record):
    assert [each.default for each in structs.fields(record)] == [
        each.default for each in structs.fields(core)
    ]


def test_renaming_an_events_fields_changes_nothing_that_is_stored(monkeypatch):
    class Renamed(Struct):
        at: float
        node: str
        what: str

    stored = encode_entry([events.MachineChanged(1.0, "m", "lost")])
    monkeypatch.setitem(records.RECORD_TYPES, Renamed, records.MachineChangedRecord)
    assert encode_entry([Renamed(1.0, "m", "lost")]) == stored


@pytest.mark.parametrize(
    "fields",
    [
        '"time":1,"machine_id":"m"',
        '"time":"1","machine_id":"m","change":"lost"',
        '"time":1,"machine_id":"m","change":"mislaid"',
        '"time":1,"machine_id":"m","change":"lost","more":1',
    ],
)
def test_an_entry_that_does_not_fit_its_record_is_refused(fields):
    with pytest.raises(ValueError, match=r"\$\[0\]"):
        decode_entry(b'[{"type":"machine_changed",%s}]' % fields.encode())


@pytest.mark.parametrize("number", [float("nan"), float("inf")])
def test_a_number_that_could_not_be_read_back_is_not_written(number):
    with pytest.raises(ValueError, match="deadline"):
        encode_entry([events.TaskDeferred(1.0, "w", "a", number)])
