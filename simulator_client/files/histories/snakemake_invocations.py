"""Joins Snakemake's logs, which have every attempt, with its metadata, which has exact times."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from math import inf

from simulator_client.files.histories.snakemake_jobs import Invocation, Job

# Time zones differ by multiples of the first, and by no more than the second.
_ZONE_STEP, _LARGEST_ZONE = 900, 14 * 3600
# An end is logged within this many seconds of its outputs' time. Checksums come in between.
_LOG_DELAY = 120
# Where no log tells, so many idle seconds part two invocations. Without starts, ends must do.
_IDLE, _BETWEEN_ENDS = 600, 12 * 3600
# If this share of starts is plainly wrong, none is believed.
_SHARE_OF_REMOTE = 0.25


def join(logged: Sequence[Invocation], recorded: Sequence[Job]) -> list[Invocation]:
    """Return all invocations in Unix time, oldest first. `logged` is in that order too."""
    by_output = {output: job for job in sorted(recorded, key=_end) for output in job.outputs}
    _move_to_unix_time(logged, by_output)
    unclaimed = dict.fromkeys(recorded)
    # Metadata is that of the last attempt.
    newest_first = [job for each in reversed(logged) for job in reversed(each.jobs)]
    for job in newest_first:
        record = next(filter(None, map(by_output.get, job.outputs)), None)
        if record and record in unclaimed and _fits(job, record):
            _merge(job, record)
            del unclaimed[record]
    by_end: defaultdict[tuple[str, int], list[Job]] = defaultdict(list)
    for record in unclaimed:
        by_end[record.rule, int(_end(record))].append(record)
    for job in newest_first:
        if job.is_sketchy and job.end and not job.outputs:
            near = (by_end.get((job.rule, int(job.end) - late)) for late in range(3))
            if records := next(filter(None, near), None):
                _merge(job, record := records.pop())
                del unclaimed[record]
    for invocation in logged:
        # With neither a rule nor files, a job is known only from its metadata, if at all.
        invocation.jobs = [job for job in invocation.jobs if job.rule or job.end is None]
    _doubt_starts([*unclaimed], by_output)
    found = [*logged, *_place(sorted(unclaimed, key=_end), logged)]
    return sorted((each for each in found if each.jobs), key=_beginning)


def _end(job: Job) -> float:
    return job.end or 0.0


def _beginning(invocation: Invocation) -> float:
    return invocation.arrival or _end(invocation.jobs[0])


def _move_to_unix_time(logged: Sequence[Invocation], by_output: dict[str, Job]) -> None:
    """Find each log's time zone from metadata, or else take the next log's, or else our own."""
    offset: float | None = None
    rewritten: set[str] = set()
    for invocation in reversed(logged):
        votes: Counter[int] = Counter()
        for job in reversed(invocation.jobs):
            if job.outputs and job.end and job.outputs[0] not in rewritten:
                if record := by_output.get(job.outputs[0]):
                    lead = job.end - _end(record)
                    zone = round(lead / _ZONE_STEP) * _ZONE_STEP
                    if abs(zone) <= _LARGEST_ZONE and abs(lead - zone) < _LOG_DELAY:
                        votes[zone] += 1
                rewritten.update(job.outputs)
        if votes:
            offset = votes.most_common(1)[0][0]
        shift = _own_offset(invocation.arrival or invocation.last) if offset is None else offset
        invocation.arrival = invocation.arrival and invocation.arrival - shift
        invocation.last = invocation.last and invocation.last - shift
        for job in invocation.jobs:
            job.submit, job.end = job.submit and job.submit - shift, job.end and job.end - shift


def _own_offset(local_time: float | None) -> float:
    try:
        naive = datetime.fromtimestamp(local_time or 0, UTC).replace(tzinfo=None)
        return (local_time or 0) - naive.timestamp()
    except (ValueError, OverflowError):
        return 0.0


def _fits(job: Job, record: Job) -> bool:
    latest = inf if job.end is None else job.end + 2
    return job.rule in ("", record.rule) and (job.submit or 0) - 1 <= _end(record) <= latest


def _merge(job: Job, record: Job) -> None:
    job.rule, job.outputs, job.logs = record.rule, record.outputs, record.logs
    # Metadata hides the names of pipes, and a log garbles those with a comma.
    job.inputs = tuple(dict.fromkeys(record.inputs)) + tuple(
        job.inputs if "<pipe>" in record.inputs or "<service>" in record.inputs else ()
    )
    job.has_metadata, job.is_sketchy = True, False
    # A failed job may have written an output long before its end.
    if not job.failed or _end(record) >= _end(job):
        job.end = record.end
    if job.is_local and record.start and record.start >= (job.submit or 0) - 1:
        job.start = min(record.start, _end(job))


def _doubt_starts(jobs: Sequence[Job], by_output: dict[str, Job]) -> None:
    """Drop the starts of remote jobs, where no log says which those are.

    Such a start is no earlier than the end. After a second run, it is before its parents' ends.
    """
    votes: Counter[bool] = Counter()
    wrong = []
    for job in jobs:
        start = job.start or inf
        parents = [each for each in map(by_output.get, job.inputs) if each]
        # The two ends of a pipe start together.
        ends = [_end(each) for each in parents if abs((each.start or 0) - start) > 0.5]
        is_wrong = start >= _end(job) or any(start + 1 < end <= _end(job) for end in ends)
        if is_wrong:
            wrong.append(job)
        if parents or is_wrong:
            votes[is_wrong] += 1
    # A job without parents cannot be checked, so it is judged by the others.
    for job in jobs if votes[True] >= _SHARE_OF_REMOTE * votes.total() > 0 else wrong:
        job.start = None


def _place(jobs: Sequence[Job], logged: Sequence[Invocation]) -> list[Invocation]:
    """Add each job to the log that it ran under, if any. Return new invocations for the rest."""
    dated = sorted((each for each in logged if each.arrival), key=_beginning)
    arrivals = [_beginning(each) for each in dated]
    after: defaultdict[int, list[Job]] = defaultdict(list)
    for job in jobs:
        after[bisect_right(arrivals, _end(job)) - 1].append(job)
    new = []
    for index, later in after.items():
        log = dated[index] if index >= 0 else None
        if log and log.last:
            inside = [job for job in later if _end(job) <= log.last + 2]
            later = later[len(inside) :]
            _adopt(log, inside)
        for number, burst in enumerate(_bursts(later)):
            first = min(job.start or _end(job) for job in burst)
            # With `--quiet`, a log has no times but that in its name.
            if log and not (number or log.last) and first - _beginning(log) <= _pause(burst[0]):
                _adopt(log, burst)
            else:
                new.append(Invocation(f"{datetime.fromtimestamp(first, UTC):%FT%H%M%SZ}", burst))
    return new


def _adopt(log: Invocation, jobs: list[Job]) -> None:
    for job in jobs:
        job.is_local = None if log.executor is None else log.executor == "local"
        if job.is_local is False or (job.start or 0) < _beginning(log) - 1:
            job.start = None
    if jobs:
        log.jobs = sorted([*log.jobs, *jobs], key=lambda job: job.end or inf)


def _pause(job: Job) -> float:
    return _IDLE if job.start else _BETWEEN_ENDS


def _bursts(jobs: Sequence[Job]) -> list[list[Job]]:
    """Split jobs, which are in order of their ends, wherever nothing ran for long."""
    bursts: list[list[Job]] = []
    busy_from = inf
    for job in reversed(jobs):
        if _end(job) < busy_from:
            bursts.append([])
        bursts[-1].append(job)
        busy_from = min(busy_from, (job.start or _end(job)) - _pause(job))
    return [burst[::-1] for burst in reversed(bursts)]
