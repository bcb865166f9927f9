"""A journal entry: a JSON list of event records, applied as one. A large one is in gzip."""

import gzip
import zlib
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, get_args

import msgspec

from service.core import events
from service.core.dag import Dag
from service.storage.formats.records import RECORD_TYPES, from_record, to_record

_LARGEST_PLAIN, _LEVEL, _GZIP = 2**18, 3, b"\x1f\x8b"
_ENCODER = msgspec.json.Encoder(enc_hook=float)  # The hook is for NumPy's numbers.
_ANY_EVENT_RECORD: Any = reduce(or_, [RECORD_TYPES[kind] for kind in get_args(events.Event)])
_DECODER = msgspec.json.Decoder(list[_ANY_EVENT_RECORD])


def encode_entry(entry: Sequence[events.Event]) -> bytes:
    """Return the entry. A number that is not finite raises ValueError."""
    records = [to_record(event) for event in entry]
    for record in records:
        # A task at a time, since other threads cannot run during a call of the encoder.
        if hasattr(record, "tasks"):
            record.tasks = [msgspec.Raw(_ENCODER.encode(task)) for task in record.tasks]
    text = _ENCODER.encode(records)
    # Such a number is written as null, and would make the pool unreadable.
    if b"null" in text:
        _DECODER.decode(text)
    # A store takes about 10 ms a megabyte, and the pool's other requests wait for that.
    return text if len(text) <= _LARGEST_PLAIN else gzip.compress(text, _LEVEL, mtime=0)


def decode_entry(entry: bytes) -> list[events.Event]:
    """Return an entry's events. A damaged entry raises ValueError."""
    try:
        text = gzip.decompress(entry) if entry.startswith(_GZIP) else entry
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"its gzip is damaged: {error}") from error
    decoded = [from_record(record) for record in _DECODER.decode(text)]
    for event in decoded:
        # So far `dag` holds only the tasks.
        if isinstance(event, events.WorkflowSubmitted | events.TasksAdded):
            specs: Any = event.dag
            earlier = {parent for spec in specs for parent in spec.parents}
            event.dag = Dag(specs, earlier if isinstance(event, events.TasksAdded) else ())
    return decoded


def plain_size(entry: bytes) -> int:
    """Return the length of an entry's JSON, which gzip keeps in its last four bytes."""
    return int.from_bytes(entry[-4:], "little") if entry.startswith(_GZIP) else len(entry)
