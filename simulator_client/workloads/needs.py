"""Gives tasks their cores, memory, GPUs and labels: as a file records them, or by their types."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec import structs

from raise_client._files import values
from raise_client._files.amounts import byte_size, whole_number
from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.resources import GPU, MEMORY, SLOTS, in_words, resources_from
from service.core.specs import MachineSpec, TaskSpec
from service.scheduling.filters import can_run
from simulator_client.files.errors import Remark, broken, naming
from simulator_client.files.traces.trace import Needs
from simulator_client.workloads.arrivals import NamedDag

_USUAL_NAMES = dict.fromkeys(("cores", "cpus", "slots"), SLOTS) | {"gpus": GPU, "mem": MEMORY}


class TypeNeed(NamedTuple):
    """What the tasks need whose type matches a pattern."""

    pattern: str
    amounts: Needs
    labels: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "TypeNeed":
        """Read a `--need`, such as `train*:cores=4,memory=24GiB,gpu=1,label=ssd`."""
        pattern, _, listed = text.rpartition(":")
        pairs = [[part.strip() for part in item.partition("=")] for item in listed.split(",")]
        if not pattern or not all(name and value for name, _, value in pairs):
            raise broken(
                f"cannot read --need {text!r}; write TYPE:NAME=AMOUNT, as in "
                "'train*:cores=4,memory=24GiB,gpu=1,label=ssd'"
            )
        amounts: Needs = {}
        for given, _, value in (pair for pair in pairs if pair[0] != "label"):
            name, place = _USUAL_NAMES.get(given, given), f"--need {text!r}: {given}"
            read = byte_size if name == MEMORY else values.number
            with naming(None):
                if name == SLOTS:
                    amounts[name] = whole_number(value, place, least=1) or 1
                else:
                    amounts[name] = read(value, place) or 0
        resources_from({n: a for n, a in amounts.items() if n != SLOTS}, f"--need {text!r}")
        return cls(pattern, amounts, tuple(value for name, _, value in pairs if name == "label"))

    def matches(self, spec: TaskSpec) -> bool:
        kind = spec.type or ""
        return kind == self.pattern or fnmatchcase(kind, self.pattern)


def declared_by(machines: Iterable[MachineSpec]) -> set[str]:
    """Return the resources that a pool counts. With one slot a machine, it counts no cores."""
    return {
        name
        for machine in machines
        for name in (*dict(machine.resources), *[SLOTS] * (machine.slots > 1))
    }


def with_recorded_needs(
    dag: Dag, needs: Mapping[str, Needs], counted: set[str], remark: Remark
) -> Dag:
    """Give each task what its file records of the `counted` resources, and name the others."""
    left_out = {
        "cores" if name == SLOTS else name
        for amounts in needs.values()
        for name, amount in amounts.items()
        if name not in counted and amount > (name == SLOTS)
    }
    if left_out:
        remark(f"its tasks' {' and '.join(sorted(left_out))}: ignored, as no machine declares any")
    return Dag(
        _with(spec, {name: n for name, n in needs.get(spec.id, {}).items() if name in counted})
        for spec in dag.specs
    )


def with_type_needs(dags: Sequence[NamedDag], needs: Sequence[TypeNeed]) -> list[NamedDag]:
    """Give the matching tasks each need in turn. A pattern that matches none is an error."""
    distinct = dict.fromkeys(dag for _, dag in dags)
    by_type = {spec.type or "": spec for dag in distinct for spec in dag.specs}
    for need in needs:
        if not any(map(need.matches, by_type.values())):
            raise InvalidInputError(
                "unknown_type",
                f"--need: no task has the type {need.pattern!r}; "
                f"some are: {', '.join(list(by_type)[:12])}",
            )

    def changed(spec: TaskSpec) -> TaskSpec:
        for need in needs:
            spec = _with(spec, need.amounts, need.labels) if need.matches(spec) else spec
        return spec

    new = {dag: Dag(map(changed, dag.specs)) for dag in distinct}
    return [NamedDag(name, new[dag]) for name, dag in dags]


def require_a_machine_for_each(dags: Sequence[NamedDag], machines: Sequence[MachineSpec]) -> None:
    """Refuse now what would otherwise stop the simulation at its end."""
    tasks = {spec.need: (name, spec) for name, dag in dict.fromkeys(dags) for spec in dag.specs}
    for name, spec in tasks.values():
        if not any(can_run(spec, machine) for machine in machines):
            amounts = [in_words(*each) for each in ((SLOTS, spec.slots), *spec.resources)]
            amounts += [f"the label {label!r}" for label in spec.labels]
            raise InvalidInputError(
                "no_machine_fits",
                f"task {spec.id!r} of {name} needs {' and '.join(amounts)}, and no machine has all "
                "that; add one to --machines, change --need, or pass --no-recorded",
            )


def _with(spec: TaskSpec, amounts: Needs, labels: tuple[str, ...] = ()) -> TaskSpec:
    if not (amounts or labels):
        return spec
    merged = {SLOTS: spec.slots, **dict(spec.resources), **amounts}
    slots = max(1, int(merged.pop(SLOTS)))
    labels = tuple(dict.fromkeys(spec.labels + labels))
    return structs.replace(spec, slots=slots, resources=resources_from(merged), labels=labels)
