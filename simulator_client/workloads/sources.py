"""The workflows that a command's arguments name: files, folders and generated shapes."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import isfinite
from pathlib import Path

import numpy as np

from service.core.errors import InvalidInputError
from service.core.specs import MachineSpec
from simulator_client.files.errors import Remark, naming
from simulator_client.files.traces.loading import read_traces, trace_name
from simulator_client.files.traces.trace import REFERENCE_SPEED, Trace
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
    source: str, remark: Remark, on_error: Callable[[InvalidInputError], None] | None = None
) -> Iterable[tuple[Path, Trace]]:
    """Return the traces of a file, a folder or a shape. A shape is the same every time."""
    shape = _SHAPE.fullmatch(source)
    if shape is None or Path(source).exists():
        return read_traces(Path(source), remark, on_error)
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
    loaded: dict[str, list[NamedDag]] = {}
    for source in dict.fromkeys(sources):
        loaded[source] = []
        for path, trace in read_source(source, remark):
            if runtimes.default is None and not trace.has_runtimes:
                raise InvalidInputError(
                    "no_runtimes",
                    f"{path}: it has no runtimes, and a simulation needs them; "
                    "give one for every task with --default-runtime SECONDS",
                )
            with naming(path):
                dag = trace.workloads(
                    runtimes.reference_speed, runtimes.default or 0.0, with_inputs
                )
            repairs = list(trace.repairs)
            if trace.missing_runtimes:
                repairs.append(f"those run for {runtimes.default or 0:g} s (--default-runtime)")
            if needs_on and trace.needs:
                dag = with_recorded_needs(dag, trace.needs, declared_by(needs_on), repairs.append)
            remark_on_repairs(path, repairs, remark)
            loaded[source].append(NamedDag(trace_name(path), dag))
    return [dag for source in sources for dag in loaded[source]]
