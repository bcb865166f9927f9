"""The stored form of a whole pool, which stands for its journal up to some entry.

    "raise-snapshot N\\n", SHA-256 of the rest, the header's length in 8 bytes, header, workflows

N is the version. The header is a `PoolRecord`. It and each workflow are deflated JSON. No forecast
is stored.
"""

import hashlib
import zlib
from collections import OrderedDict
from io import BytesIO
from math import inf

from msgspec import structs

from service.core.archive import Packed, Packer, Summary
from service.core.clocks import ClockOffsets
from service.core.events import Clock
from service.core.failures import Failures, Place, TypeRecord
from service.core.files import Copy, FileKey
from service.core.fleet import FormerMachine
from service.core.forecast.arrivals import PastArrival, Size
from service.core.history import Flowtime, Run
from service.core.machines import Machine, MachineState
from service.core.notices import Notice, NoticeKind
from service.core.pool import Pool
from service.core.task import TaskKey
from service.storage.base import check_format
from service.storage.formats.estimates import EstimatesRecord, estimates_record, restore_estimates
from service.storage.formats.records import MachineSpecRecord, from_record, to_record
from service.storage.formats.versions import NEWEST_SNAPSHOT_VERSION, pool_version
from service.storage.formats.workflows import (
    SnapshotRecord,
    deflate,
    inflate,
    inflate_workflow,
    pack_workflow,
    read_summary,
    unpack_workflow,
)

_TITLE = b"raise-snapshot "
_LENGTH_BYTES, _DIGEST_BYTES = 8, 32
_FailuresRow = tuple[int, str, int, float, bool]


class DamagedSnapshotError(Exception):
    pass


class FleetRecord(SnapshotRecord):
    fastest: float
    capacity: float
    machines_declared: int


class MachineRecord(SnapshotRecord):
    spec: MachineSpecRecord
    position: int
    state: MachineState
    speed: float
    queue: list[TaskKey]
    # How many of the queue's first tasks run.
    running: int
    busy_seconds: float
    last_release: float
    state_since: float
    cleared_at: float
    displaced: list[TaskKey]
    failures_in_a_row: int
    last_tried: int
    cordoned: bool = False
    cordon_since: float = -inf
    last_failure: str | None = None


class PoolRecord(SnapshotRecord):
    clock: Clock | None
    now: float
    first_arrival: float | None
    unplaced_work: float
    assignment_count: int
    finished_count: int
    total_flowtime: float
    total_lower_bound: float
    fleet: FleetRecord
    machines: list[MachineRecord]
    estimates: EstimatesRecord
    # A running workflow is given by its id.
    arrivals: list[str | tuple[str, float, float, float]]
    recent_work: float
    recent_critical_path: float
    span_inequality: float
    # The workflows that follow the header: each one's id, tasks and bytes.
    running: list[tuple[str, int, int]]
    ended: list[tuple[str, int, int]]
    clock_offsets: tuple[float, float] = (0.0, 0.0)
    former_machines: tuple[tuple[str, float, list[TaskKey]], ...] = ()
    flowtimes: tuple[Flowtime, ...] = ()
    runs: tuple[Run, ...] = ()
    # For each of `ended`: the version that it needs, and its summary.
    ended_versions: tuple[int, ...] = ()
    ended_summaries: tuple[Summary, ...] = ()
    cordoned_former_machines: tuple[str, ...] = ()
    weights: dict[str, float] | None = None
    # For each of `arrivals`, what a task holds beyond one slot. And the `Size`s.
    arrival_extras: tuple[tuple[tuple[str, float], ...], ...] = ()
    closed_sizes: tuple[tuple[float, float, tuple[tuple[str, float], ...]], ...] = ()
    # Each owner's name, its recent work, and the assignment that this is as of.
    owners: tuple[tuple[str | None, float, int], ...] = ()
    notice_count: int = 0
    # Each notice's number, engine, kind and task, by number.
    notices: tuple[tuple[int, str, NoticeKind, TaskKey], ...] = ()
    review_order: tuple[str, ...] = ()
    # Each type, its finished tasks, and for each place the fields of `Failures`.
    type_failures: tuple[tuple[str, int, list[tuple[Place, _FailuresRow]]], ...] = ()
    copies: tuple[tuple[FileKey, dict[str, Copy]], ...] = ()


def empty_pool() -> Pool:
    """Return a new pool that keeps its older ended workflows as bytes."""
    return Pool(packer=Packer(pack_workflow, unpack_workflow))


def encode_snapshot(pool: Pool, with_ended: bool = True) -> bytes:
    """Encode a pool. Without its ended workflows, the result serves only as a working copy."""
    running = {name: pack_workflow(workflow) for name, workflow in pool.running.items()}
    ended = {
        name: entry if isinstance(entry, Packed) else pack_workflow(entry)
        for name, entry in (pool.finished.entries.items() if with_ended else ())
    }
    header = deflate(_pool_record(pool, running, ended))
    workflows = [*running.values(), *ended.values()]
    body = b"".join([len(header).to_bytes(_LENGTH_BYTES), header, *(w.data for w in workflows)])
    version = max([pool_version(pool), *(packed.version for packed in workflows)])
    return b"%s%d\n%s%s" % (_TITLE, version, hashlib.sha256(body).digest(), body)


def decode_snapshot(data: bytes) -> Pool:
    title, _, rest = data.partition(b"\n")
    digest, body = rest[:_DIGEST_BYTES], rest[_DIGEST_BYTES:]
    try:
        check_format(int(title.removeprefix(_TITLE)), "a snapshot", NEWEST_SNAPSHOT_VERSION)
        if hashlib.sha256(body).digest() != digest:
            raise ValueError("it does not match its checksum")
        return _read_pool(BytesIO(body))
    except (ValueError, LookupError, TypeError, zlib.error) as error:
        raise DamagedSnapshotError(str(error)[:200]) from error


def _pool_record(pool: Pool, running: dict[str, Packed], ended: dict[str, Packed]) -> PoolRecord:
    fleet, arrivals = pool.fleet, pool.arrivals
    return PoolRecord(
        clock=pool.clock,
        now=pool.now,
        first_arrival=pool.first_arrival,
        unplaced_work=pool.unplaced_work,
        assignment_count=pool.assignment_count,
        finished_count=pool.finished_count,
        total_flowtime=pool.total_flowtime,
        total_lower_bound=pool.total_lower_bound,
        fleet=FleetRecord(fleet.fastest, fleet.capacity, fleet.machines_declared),
        machines=[_machine_record(pool, machine) for machine in fleet.by_id.values()],
        estimates=estimates_record(pool.estimates),
        arrivals=[a[:4] if isinstance(a, PastArrival) else a.id for a in arrivals.workflows],
        arrival_extras=tuple(a.mean_extras for a in arrivals.workflows),
        closed_sizes=arrivals.closed_sizes,
        recent_work=arrivals.mean_work,
        recent_critical_path=arrivals.mean_critical_path,
        span_inequality=arrivals.span_inequality,
        running=[(name, each.task_count, len(each.data)) for name, each in running.items()],
        ended=[(name, each.task_count, len(each.data)) for name, each in ended.items()],
        clock_offsets=pool.clock_offsets,
        former_machines=tuple(
            (name, former.cleared_at, former.displaced) for name, former in fleet.former.items()
        ),
        flowtimes=tuple(pool.history.flowtimes),
        runs=tuple(pool.history.runs),
        ended_versions=tuple(each.version for each in ended.values()),
        ended_summaries=tuple(each.summary for each in ended.values()),
        cordoned_former_machines=tuple(
            name for name, each in fleet.former.items() if each.cordoned
        ),
        weights=pool.owners.weights,
        owners=tuple(
            (name, owner.recent_work, owner.recent_as_of)
            for name, owner in pool.owners.by_name.items()
        ),
        notice_count=pool.notices.count,
        notices=tuple(sorted((*notice, key) for key, notice in pool.notices)),
        review_order=tuple(pool.review_order),
        type_failures=tuple(
            (name, each.finished, [(at, structs.astuple(f)) for at, f in each.places.items()])
            for name, each in pool.type_failures.by_type.items()
        ),
        copies=tuple(pool.files.copies.items()),
    )


def _read_pool(body: BytesIO) -> Pool:
    header = body.read(int.from_bytes(body.read(_LENGTH_BYTES)))
    record, pool = inflate(header, PoolRecord), empty_pool()
    _read_workflows(pool, record, body)
    _restore_owners_and_notices(pool, record)
    pool.clock, pool.clock_offsets = record.clock, ClockOffsets(*record.clock_offsets)
    pool.now, pool.first_arrival = record.now, record.first_arrival
    pool.assignment_count, pool.finished_count = record.assignment_count, record.finished_count
    pool.total_flowtime, pool.total_lower_bound = record.total_flowtime, record.total_lower_bound
    pool.unplaced_work = record.unplaced_work
    pool.history.flowtimes += record.flowtimes
    pool.history.runs += record.runs
    _restore_what_was_learned(pool, record)

    fleet, arrivals = pool.fleet, pool.arrivals
    fleet.last_speed, fleet.last_capacity = record.fleet.fastest, record.fleet.capacity
    fleet.machines_declared = record.fleet.machines_declared
    for row in record.machines:
        fleet.add(_restored_machine(pool, row))
    cordoned = {*record.cordoned_former_machines}
    for name, cleared_at, displaced in record.former_machines:
        fleet.former[name] = FormerMachine(cleared_at, displaced, name in cordoned)
    all_extras = record.arrival_extras or [()] * len(record.arrivals)
    arrivals.workflows += (
        pool.running[each] if isinstance(each, str) else PastArrival(*each, extras)
        for each, extras in zip(record.arrivals, all_extras, strict=True)
    )
    arrivals.closed_sizes = tuple(Size(*each) for each in record.closed_sizes)
    arrivals.mean_work, arrivals.span_inequality = record.recent_work, record.span_inequality
    arrivals.mean_critical_path = record.recent_critical_path
    return pool


def _read_workflows(pool: Pool, record: PoolRecord, body: BytesIO) -> None:
    for _, _, size in record.running:
        pool.add_running(workflow := inflate_workflow(body.read(size)))
        for task in workflow.tasks:
            if task.offer:
                pool.line.join(workflow, task, task.offer)
    versions = record.ended_versions or [1] * len(record.ended)
    summaries = record.ended_summaries
    for place, (name, task_count, size) in enumerate(record.ended):
        summary = summaries[place] if summaries else read_summary
        pool.finished.add(name, Packed(task_count, body.read(size), versions[place], summary))


def _restore_owners_and_notices(pool: Pool, record: PoolRecord) -> None:
    pool.owners.weights = record.weights or {}
    for name, recent_work, as_of in record.owners:
        owner = pool.owners.by_name[name]
        owner.recent_work, owner.recent_as_of = recent_work, as_of
    pool.notices.count = record.notice_count
    for number, engine, kind, key in record.notices:
        pool.notices.put(key, Notice(number, engine, kind))


def _restore_what_was_learned(pool: Pool, record: PoolRecord) -> None:
    restore_estimates(pool.estimates, record.estimates)
    # This changes only a snapshot whose estimates have no kinds.
    pool.estimates.speeds.declare(from_record(row.spec) for row in record.machines)
    for workflow_id in record.review_order:
        pool.review_order.move_to_end(workflow_id)
    for name, finished, rows in record.type_failures:
        places = {place: Failures(*row) for place, row in rows}
        pool.type_failures.by_type[name] = TypeRecord(finished, places)
        pool.type_failures.record_count += len(places)
    pool.files.copies = dict(record.copies)
    pool.files.count = sum(map(len, pool.files.copies.values()))


def _machine_record(pool: Pool, machine: Machine) -> MachineRecord:
    return MachineRecord(
        spec=to_record(machine.spec),
        position=machine.position,
        state=machine.state,
        speed=machine.speed,
        queue=[task.key for task in machine.queue],
        running=len(machine.running),
        busy_seconds=machine.busy_seconds,
        last_release=machine.last_release,
        state_since=machine.state_since,
        cleared_at=machine.cleared_at,
        displaced=[
            (workflow_id, task_id)
            for workflow_id, task_id in machine.displaced
            if workflow_id in pool.running and task_id in pool.running[workflow_id].by_id
        ],
        failures_in_a_row=machine.failures_in_a_row,
        last_tried=machine.last_tried,
        cordoned=machine.cordoned,
        cordon_since=machine.cordon_since,
        last_failure=machine.last_failure,
    )


def _restored_machine(pool: Pool, row: MachineRecord) -> Machine:
    machine = Machine(from_record(row.spec), row.position)
    queue = [pool.running[workflow_id].by_id[task_id] for workflow_id, task_id in row.queue]
    machine.running = OrderedDict.fromkeys(queue[: row.running])
    machine.waiting = OrderedDict.fromkeys(queue[row.running :])
    machine.count_running()
    machine.state, machine.speed, machine.displaced = row.state, row.speed, row.displaced
    machine.busy_seconds, machine.last_release = row.busy_seconds, row.last_release
    machine.state_since, machine.cleared_at = row.state_since, row.cleared_at
    machine.failures_in_a_row, machine.last_tried = row.failures_in_a_row, row.last_tried
    machine.cordoned, machine.cordon_since = row.cordoned, row.cordon_since
    machine.last_failure = row.last_failure
    return machine
