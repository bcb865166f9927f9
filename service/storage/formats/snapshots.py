"""The stored form of a whole pool, which stands for its journal up to some entry.

    "raise-snapshot 1\\n", SHA-256 of the rest, the header's length in 8 bytes, header, workflows

The header and each workflow are deflated JSON. The names in the tables below are the format.
A name may be added, if a snapshot that lacks it still opens.
"""

import hashlib
import zlib
from collections.abc import Iterator
from math import inf

from service.core.archive import Packed
from service.core.clocks import ClockOffsets
from service.core.fleet import FormerMachine
from service.core.forecast.estimates import Estimates, SpeedTerm, Term
from service.core.history import Flowtime, Run
from service.core.machines import Machine
from service.core.pool import PastArrival, Pool
from service.storage.base import check_format
from service.storage.formats.journal import machine_spec
from service.storage.formats.workflows import (
    Saved,
    WorkflowPacker,
    attributes,
    deflate,
    inflate,
    set_attributes,
)

_TITLE, _VERSION = b"raise-snapshot ", 1
_LENGTH_BYTES, _DIGEST_BYTES = 8, 32

_POOL = (
    *("clock", "clock_offsets", "now", "first_arrival", "unplaced_work", "assignment_count"),
    *("finished_count", "total_flowtime", "total_lower_bound", "span_inequality"),
    *("_recent_work", "_recent_critical_path"),
)
_FLEET = ("fastest", "capacity", "machines_declared")
_MACHINE = (
    *("state", "speed", "running", "busy_seconds", "state_since", "cleared_at"),
    *("failures_in_a_row", "last_tried", "_last_release"),
)
_ESTIMATES = ("revision", "_level", "_observations", "_mean_squared_surprise")
_TERM = ("mean", "variance", "has_hint", "shown", "count", "noise", "streak")
_SPEED = (*_TERM, "declared", "base", "best_shown", "checked_at", "needs_check")
_FORGOTTEN = -1


class DamagedSnapshotError(Exception):
    pass


def empty_pool() -> Pool:
    """One that packs its older ended workflows."""
    pool = Pool()
    pool.finished.packer = WorkflowPacker(pool.fleet)
    return pool


def encode_snapshot(pool: Pool) -> bytes:
    packer = WorkflowPacker(pool.fleet)
    running = {name: packer.pack(workflow) for name, workflow in pool.running.items()}
    ended = {
        name: entry if isinstance(entry, Packed) else packer.pack(entry)
        for name, entry in pool.finished.entries.items()
    }
    header = deflate(
        {
            **attributes(pool, _POOL),
            "fleet": attributes(pool.fleet, _FLEET),
            "machines": [_saved_machine(pool, machine) for machine in pool.fleet.by_id.values()],
            "former_machines": [[name, *former] for name, former in pool.fleet.former.items()],
            "flowtimes": [*pool.history.flowtimes],
            "runs": [*pool.history.runs],
            "estimates": _saved_estimates(pool.estimates),
            "arrivals": [
                each.id
                if pool.running.get(each.id) is each
                else [each.id, each.arrival, each.critical_path, each.total_work]
                for each in pool.arrivals
            ],
            "running": [[name, p.task_count, len(p.data)] for name, p in running.items()],
            "ended": [[name, p.task_count, len(p.data)] for name, p in ended.items()],
        }
    )
    workflows = (packed.data for packed in (*running.values(), *ended.values()))
    body = b"".join([len(header).to_bytes(_LENGTH_BYTES), header, *workflows])
    return b"%s%d\n%s%s" % (_TITLE, _VERSION, hashlib.sha256(body).digest(), body)


def decode_snapshot(data: bytes) -> Pool:
    title, _, rest = data.partition(b"\n")
    digest, body = rest[:_DIGEST_BYTES], rest[_DIGEST_BYTES:]
    try:
        check_format(int(title.removeprefix(_TITLE)), "a snapshot", _VERSION)
        if hashlib.sha256(body).digest() != digest:
            raise ValueError("it does not match its checksum")
        return _pool_of(body)
    except (ValueError, LookupError, TypeError, zlib.error) as error:
        raise DamagedSnapshotError(str(error)[:200]) from error


def _pool_of(body: bytes) -> Pool:
    position = _LENGTH_BYTES + int.from_bytes(body[:_LENGTH_BYTES])
    header, pool = inflate(body[_LENGTH_BYTES:position]), empty_pool()

    def workflows(kind: str) -> Iterator[tuple[str, Packed]]:
        nonlocal position
        for name, task_count, size in header[kind]:
            position += size
            yield name, Packed(task_count, body[position - size : position])

    set_attributes(pool, _POOL, header)
    pool.clock_offsets = ClockOffsets(*pool.clock_offsets)
    pool.history.flowtimes.extend(Flowtime(*each) for each in header.get("flowtimes", ()))
    pool.history.runs.extend(Run(*each) for each in header.get("runs", ()))
    _restore_estimates(pool.estimates, header["estimates"])
    set_attributes(pool.fleet, _FLEET, header["fleet"])
    for saved in header["machines"]:
        machine = pool.fleet.add(machine_spec(saved["spec"]), saved["position"])
        set_attributes(machine, _MACHINE, saved)
        pool.fleet.set_failures(machine, machine.failures_in_a_row)
    for name, cleared_at, displaced in header.get("former_machines", ()):
        pool.fleet.former[name] = FormerMachine(cleared_at, [*map(tuple, displaced)])
    packer = WorkflowPacker(pool.fleet)
    for _, packed in workflows("running"):
        pool.add_running(packer.unpack(packed))
    for name, packed in workflows("ended"):
        pool.finished.add(name, packed)
    for machine, saved in zip(pool.fleet.by_id.values(), header["machines"], strict=True):
        machine.queue = [pool.running[name].by_id[task] for name, task in saved["queue"]]
        machine.displaced = [*map(tuple, saved["displaced"])]
        # A queue is planned when it is next looked at, which a lost machine never is.
        machine.plan_since = inf
        if machine.state == "lost":
            machine.replan(pool.now)
    pool.arrivals.extend(
        pool.running[each] if isinstance(each, str) else PastArrival(*each)
        for each in header["arrivals"]
    )
    pool.fleet.update(pool.now)
    return pool


def _saved_machine(pool: Pool, machine: Machine) -> Saved:
    return {
        **attributes(machine, ("spec", "position", *_MACHINE)),
        "queue": [task.key for task in machine.queue],
        "displaced": [task.key for task in pool.displaced_from(machine.id)],
    }


def _terms(estimates: Estimates) -> list[Term]:
    groups = (estimates.speed_terms, estimates.type_terms, estimates.overall_terms)
    return [term for group in groups for term in group.values()]


def _saved_estimates(estimates: Estimates) -> Saved:
    places = {term: place for place, term in enumerate(_terms(estimates))}
    return {
        **attributes(estimates, _ESTIMATES),
        "in_doubt": sorted(estimates.in_doubt),
        "speeds": {name: attributes(t, _SPEED) for name, t in estimates.speed_terms.items()},
        "types": [[*key, attributes(t, _TERM)] for key, t in estimates.type_terms.items()],
        "overall": [[key, attributes(t, _TERM)] for key, t in estimates.overall_terms.items()],
        "streak_partners": [
            term.streak_partner and places.get(term.streak_partner, _FORGOTTEN) for term in places
        ],
    }


def _restore_estimates(estimates: Estimates, saved: Saved) -> None:
    set_attributes(estimates, _ESTIMATES, saved)
    estimates.in_doubt = {*saved["in_doubt"]}
    for name, fields in saved["speeds"].items():
        estimates.speed_terms[name] = SpeedTerm(None, 0.0, 0.0)
        set_attributes(estimates.speed_terms[name], _SPEED, fields)
    for kind, hinted, fields in saved["types"]:
        estimates.type_terms[kind, hinted] = Term(0.0, 0.0, hinted)
        set_attributes(estimates.type_terms[kind, hinted], _TERM, fields)
    for hinted, fields in saved["overall"]:
        set_attributes(estimates.overall_terms[hinted], _TERM, fields)
    terms = _terms(estimates)
    partners = [*terms, Term(0.0, 0.0, False)]  # The last stands for any that is forgotten.
    for term, place in zip(terms, saved["streak_partners"], strict=True):
        term.streak_partner = None if place is None else partners[place]
