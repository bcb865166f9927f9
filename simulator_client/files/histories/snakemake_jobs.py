"""A job and an invocation of Snakemake, as its metadata, logs and benchmarks describe them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct


class Job(Struct, gc=False, eq=False):
    """One attempt at a job. Each source fills in what it knows."""

    # Empty for a job with a `message`, until its end is logged.
    rule: str = ""
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    logs: tuple[str, ...] = ()
    # As in "sample=a,unit=1", sorted by name.
    wildcards: str | None = None
    # From a log, these two are rounded down to a second.
    submit: float | None = None
    end: float | None = None
    # Known only for a job that ran on Snakemake's own host.
    start: float | None = None
    failed: bool = False
    # Whether the outputs' metadata is this attempt's. Its `end` is then exact.
    has_metadata: bool = False
    # Its number in the log, and the number of the group that it was submitted in.
    number: int | None = None
    group: int | None = None
    # None where no log tells.
    is_local: bool | None = None
    # Whether a log gave its message in place of its files, so that only some of them are known.
    is_sketchy: bool = False
    # The outputs that others read while it runs.
    pipes: tuple[str, ...] = ()
    threads: int | None = None
    resources: Mapping[str, Any] | None = None
    benchmark: str | None = None
    runtime: float | None = None
    used_cores: float | None = None
    used_memory: float | None = None
    size: float | None = None


@dataclass
class Invocation:
    """One call of `snakemake`. Its jobs are in an order that puts parents first."""

    name: str
    jobs: list[Job] = field(default_factory=list)
    arrival: float | None = None
    # The last time in its log.
    last: float | None = None
    host: str | None = None
    user: str | None = None
    # "local", "slurm", "kubernetes", or "remote" for any other. None where no log tells.
    executor: str | None = None
    # The limits of a local run.
    cores: int | None = None
    resources: Mapping[str, Any] = field(default_factory=dict)
