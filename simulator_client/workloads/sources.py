"""The workflows that a command's arguments name: files, folders and generated shapes."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import isfinite
from pathlib import Path

import numpy as np

from service.core.errors import InvalidInputError
from service.core.specs import MachineSpec
from simulator_client.files.errors import Remark, naming
from simulator_client.files.machines import load_machines
from simulator_client.files.traces.loading import trace_name
from simulator_client.files.traces.trace import REFERENCE_SPEED, Trace
from simulator_client.files.walking import OnError, read_traces
from simulator_client.workloads.arrivals import NamedDag
from simulator_client.workloads.needs import declared_by, with_recorded_needs
from simulator_client.workloads.shapes import generate

DEFAULT_SHAPES = ("cybershake:30", "montage:25", "inspiral:30", "sipht:30")

_SHAPE = re.compile(r"([A-Za-z]+):(\d{1,9})")


@dataclass(frozen=True)
class Runtimes:
    """How a file's runtimes become workloads."""

    # For tasks without one.
    default: float | None = None
    # The speed of the machine that they were measured on.
    reference_speed: float = REFERENCE_SPEED

    def __post_init__(self) -> None:
        if self.default is not None and not (isfinite(self.default) and self.default >= 0):
            raise InvalidInputError("invalid_runtime", "--default-runtime must be 0 or more")
        if not (isfinite(self.reference_speed) and self.reference_speed > 0):
            raise InvalidInputError("invalid_speed", "--reference-speed must be above 0")


def read_source(
    source: str, remark: Remark, on_error: OnError | None = None, as_one: bool = False
) -> Iterable[tuple[Path, Trace]]:
    """Return the traces of a file, a folder or a shape. A shape is the same every time."""
    shape = _SHAPE.fullmatch(source)
    if shape is None or Path(source).exists():
        return read_traces(Path(source), remark, on_error, as_one)
    dag = generate(shape[1].lower(), int(shape[2]), np.random.default_rng(0), reference_speed=1.0)
    return [(Path(source), Trace("generated", dag, {}, []))]


def remark_on_repairs(path: Path, repairs: Sequence[str], remark: Remark) -> None:
    if repairs:
        remark(f"{path}: {'; '.join(repairs)}")


def load_workflows(
    sources: Sequence[str],
    runtimes: Runtimes,
    remark: Remark,
    with_inputs: bool = False,
    needs_on: Sequence[MachineSpec] = (),
) -> list[NamedDag]:
    """Return the workflows to simulate, in order. A source given twice is listed twice.

    With `needs_on`, tasks take what their files record of the resources that those machines have.
    """
    traces = _read_runnable(sources, runtimes, remark)
    return _as_workflows(sources, traces, runtimes, remark, with_inputs, needs_on or None)


def load_with_machines(
    sources: Sequence[str],
    machines: str | None,
    runtimes: Runtimes,
    remark: Remark,
    *,
    with_needs: bool = True,
    check_equipment: bool = False,
    on_error: OnError | None = None,
) -> tuple[list[NamedDag], list[MachineSpec]]:
    """Return the workflows, with the recorded needs that the machines count, and those machines.

    A machine's unreadable memory or GPUs are refused if a task has needs, or with
    `check_equipment`. With `on_error`, a folder's broken files go there and the others are used.
    """
    traces = _read_runnable(sources, runtimes, remark, on_error)
    has_needs = with_needs and any(t.needs for each in traces.values() for _, t in each)
    pool = (
        load_machines(machines, remark, has_needs or check_equipment)
        if machines is not None
        else []
    )
    with_inputs, needs_on = any(machine.bandwidth for machine in pool), pool if with_needs else None
    return _as_workflows(sources, traces, runtimes, remark, with_inputs, needs_on), pool


def _read_runnable(
    sources: Sequence[str], runtimes: Runtimes, remark: Remark, on_error: OnError | None = None
) -> dict[str, list[tuple[Path, Trace]]]:
    """Return each source's traces. One without runtimes counts as broken, given no default."""
    traces: dict[str, list[tuple[Path, Trace]]] = {}
    for source in dict.fromkeys(sources):
        traces[source], skip = [], on_error if Path(source).is_dir() else None
        for path, trace in read_source(source, remark, skip):
            if runtimes.default is not None or trace.has_runtimes:
                traces[source].append((path, trace))
                continue
            error = InvalidInputError(
                "no_runtimes",
                f"{path}: it has no runtimes, and a simulation needs them; "
                "give one for every task with --default-runtime SECONDS",
            )
            if skip is None:
                raise error
            skip(path, error)
        if not traces[source]:
            raise InvalidInputError("no_workflows", f"{source}: none of its workflows can be used")
    return traces


def _as_workflows(
    sources: Sequence[str],
    traces: dict[str, list[tuple[Path, Trace]]],
    runtimes: Runtimes,
    remark: Remark,
    with_inputs: bool,
    needs_on: Sequence[MachineSpec] | None,
) -> list[NamedDag]:
    counted = None if needs_on is None else declared_by(needs_on)
    said: set[tuple[Path, str]] = set()

    def workflow(path: Path, trace: Trace) -> NamedDag:
        with naming(path):
            dag = trace.workloads(runtimes.reference_speed, runtimes.default or 0.0, with_inputs)
        repairs = list(trace.repairs)
        if trace.missing_runtimes:
            repairs.append(f"those run for {runtimes.default or 0:g} s (--default-runtime)")
        if counted is not None and trace.needs:
            dag = with_recorded_needs(dag, trace.needs, counted, repairs.append)
        # The runs of one history would each repeat the same remarks.
        new = [repair for repair in repairs if (path, repair) not in said]
        said.update((path, repair) for repair in new)
        remark_on_repairs(path, new, remark)
        return NamedDag(trace.name or trace_name(path), dag)

    loaded = {source: [workflow(*each) for each in traces[source]] for source in traces}
    return [dag for source in sources for dag in loaded[source]]
