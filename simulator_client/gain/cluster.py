"""Works out a history's machines: their sizes, and their speeds where those clearly differ.

Where the record lists no machines, each host is as large as the most that ran on it at once, so a
host that was never full comes out too small. Without hosts, the cluster is one machine of that
size. A task keeps to the hosts of its partition or queue.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import ceil
from statistics import median

import numpy as np
from msgspec import structs
from pydantic import ByteSize

from service.core.limits import MAX_MACHINES
from service.core.resources import GPU, MEMORY, amount_of, resources_from
from service.core.specs import MAX_SLOTS, MachineSpec
from simulator_client.files.histories.history import History, TaskRecord
from simulator_client.gain.speeds import fitted_speeds

# If tasks with room waited longer than this, the room was somebody else's.
LONGEST_STARTUP = 120.0

# With neither hosts nor times in the record.
_GUESSED_MACHINES = 4
# Times may be rounded to seconds, so a peak must outlast that.
_ROUNDING = 1.0
# Hosts that ran so few tasks each, and are so many, were made for their tasks, as pods are.
_TASKS_A_POD, _LEAST_PODS = 2, 20
_KINDS_SHOWN = 4


@dataclass
class Cluster:
    """The machines, each with the speed that it really has."""

    machines: list[MachineSpec]
    # As the record shows them, which is what its waits are judged by.
    recorded: list[MachineSpec]
    assumptions: list[str] = field(default_factory=list)

    # What a prediction rests on, where the speeds are not given.
    condition: str = ""


def needs_of(task: TaskRecord) -> tuple[float, float, float]:
    """Return the cores, memory and GPUs that it held."""
    return task.cores or 1, task.memory or 0.0, task.gpus


def work_out_cluster(history: History, given: list[MachineSpec] | None = None) -> Cluster:
    tasks = [task for run in history.runs for task in run.tasks]
    by_host = _by_host(history, tasks)
    cluster = _from_record(history, by_host, tasks)
    if given:
        cluster.machines = _with_labels_of(given, cluster.recorded)
        cluster.assumptions = [f"The machines are those of --machines: {_sizes(given)}."]
    if any(machine.speed for machine in cluster.machines):
        known = median(machine.speed for machine in cluster.machines if machine.speed)
        cluster.machines = [structs.replace(m, speed=m.speed or known) for m in cluster.machines]
        ids = {machine.id for machine in cluster.machines}
        is_unequal = len({machine.speed for machine in cluster.machines}) > 1
        if is_unequal and any(t.machine not in ids and t.workload is None for t in tasks):
            cluster.assumptions.append(
                "The record does not say on which of these each task ran, so the scatter within a "
                "type is put down to their speeds, as far as those explain it."
            )
        return cluster
    speeds = fitted_speeds(history.runs, {m.id for m in cluster.machines if m.id in by_host})
    if [*by_host] == [None] and not history.machines:
        cluster.condition = "if all machines are equally fast"
    cluster.machines = [structs.replace(m, speed=speeds.get(m.id, 1.0)) for m in cluster.machines]
    if speeds:
        cluster.condition = "if the machines' speeds differ as they seem to"
        slowest, fastest = min(1.0, *speeds.values()), max(1.0, *speeds.values())
        cluster.assumptions.append(
            f"Speeds range from {slowest:.2f} to {fastest:.2f} of the usual, going by how long "
            "each type took on each machine."
        )
    elif len(cluster.machines) > 1:
        cluster.assumptions.append("All machines are equally fast; the record shows nothing else.")
    return cluster


def _with_labels_of(given: list[MachineSpec], recorded: list[MachineSpec]) -> list[MachineSpec]:
    """Give each machine the partitions and queues that the record shows it to be in."""
    labels = {machine.id: machine.labels for machine in recorded}
    return [
        structs.replace(each, labels=tuple(sorted({*each.labels, *labels.get(each.id, ())})))
        for each in given
    ]


def _by_host(history: History, tasks: list[TaskRecord]) -> dict[str | None, list[TaskRecord]]:
    by_host: defaultdict[str | None, list[TaskRecord]] = defaultdict(list)
    for task in tasks:
        by_host[task.machine].append(task)
    are_pods = history.placer != "batch" and len(tasks) < _TASKS_A_POD * len(by_host)
    if len(by_host) > MAX_MACHINES or (are_pods and len(by_host) >= _LEAST_PODS):
        return {None: tasks}
    return dict(by_host)


def _from_record(
    history: History, by_host: dict[str | None, list[TaskRecord]], tasks: list[TaskRecord]
) -> Cluster:
    declared = {machine.id: machine for machine in history.machines}
    machines = [_at_least(machine, by_host.get(machine.id, [])) for machine in declared.values()]
    if not all(amount_of(machine.resources, MEMORY) for machine in declared.values()):
        # Its size is unknown, and the largest task's would let only one of those run at a time.
        machines = [
            structs.replace(m, resources=tuple(each for each in m.resources if each[0] != MEMORY))
            for m in machines
        ]
    assumptions = [f"The record lists the machines: {_sizes(machines)}."] if machines else []
    hosts = sorted(host for host in by_host if host is not None and host not in declared)
    if seen := [_as_large_as_used(host, by_host[host]) for host in hosts]:
        assumptions.append(
            f"Each machine is as large as the most that ran on it at once: {_sizes(seen)}."
        )
    machines += seen
    if (unplaced := by_host.get(None, [])) and not machines:
        machines = _without_hosts(unplaced, assumptions)
    elif unplaced:
        # Some machine must have had room for each of them.
        largest = max(range(len(machines)), key=lambda index: machines[index].slots)
        if not declared:
            machines[largest] = _at_least(machines[largest], unplaced)
    assumptions[-1] += " Give --machines to correct this."
    return Cluster(machines, machines, assumptions)


def _without_hosts(tasks: list[TaskRecord], assumptions: list[str]) -> list[MachineSpec]:
    if all(task.start is None for task in tasks):
        sized = (
            _at_least(MachineSpec(f"machine-{n + 1}"), tasks) for n in range(_GUESSED_MACHINES)
        )
        machines = [*sized]
        assumptions.append(f"The record has no machines or times. A guess: {_sizes(machines)}.")
        return machines
    by_labels: defaultdict[tuple[str, ...], list[TaskRecord]] = defaultdict(list)
    for task in tasks:
        by_labels[task.labels].append(task)
    machines = []
    for labels, each in by_labels.items():
        name, peak = "+".join(labels) or "cluster", _peak(each)
        count = ceil(peak[0] / MAX_SLOTS)
        part = _machine(name, peak[0] / count, peak[1] / count, peak[2] / count)
        ids = [name] if count == 1 else [f"{name}-{n + 1}" for n in range(count)]
        machines += [structs.replace(_at_least(part, each), id=each_id) for each_id in ids]
    assumptions.append(
        "The record names no hosts, so the cluster is as large as the most that ran at once, "
        f"and equally fast throughout: {_sizes(machines)}. If its machines differ in speed, there "
        "is more to gain than is predicted."
    )
    return machines


def _as_large_as_used(host: str, tasks: list[TaskRecord]) -> MachineSpec:
    return _at_least(_machine(host, *_peak(tasks)), tasks)


def _machine(name: str, cores: float, memory: float, gpus: float) -> MachineSpec:
    resources = resources_from({MEMORY: ceil(memory), GPU: ceil(gpus)}, f"the machine {name!r}")
    return MachineSpec(name, slots=min(max(1, ceil(cores)), MAX_SLOTS), resources=resources)


def _at_least(machine: MachineSpec, tasks: list[TaskRecord]) -> MachineSpec:
    """Return the machine with room for each of these tasks, and with their labels."""
    own = machine.slots, amount_of(machine.resources, MEMORY), machine.gpu_count
    grown = _machine(machine.id, *map(max, zip(own, *{*map(needs_of, tasks)}, own, strict=True)))
    resources = tuple(sorted({**dict(machine.resources), **dict(grown.resources)}.items()))
    labels = {*machine.labels, *(label for task in tasks for label in task.labels)}
    return structs.replace(
        machine, slots=grown.slots, resources=resources, labels=tuple(sorted(labels))
    )


def _peak(tasks: list[TaskRecord]) -> tuple[float, float, float]:
    """Return the most cores, memory and GPUs that the tasks held at once."""
    timed = [(t.start, t.end, *needs_of(t)) for t in tasks if t.start is not None and t.end]
    if not timed:
        return 1, 0.0, 0
    table = np.array(timed)
    starts, ends, needs = table[:, 0], table[:, 1], table[:, 2:]
    # Even the task that waited least held its room for that long before it started.
    waits = (t.start - t.submit for t in tasks if t.start is not None and t.submit is not None)
    if 0 < (least := min(waits, default=0.0)) <= LONGEST_STARTUP:
        starts = starts - least
    slack = min(_ROUNDING, float(np.median(ends - starts)) / 10)
    times = np.concatenate([np.maximum(ends - slack, starts), starts])
    # At one moment, ends come before starts.
    held = np.concatenate([-needs, needs])[np.argsort(times, kind="stable")].cumsum(axis=0)
    cores, memory, gpus = held.max(axis=0).round().tolist()
    return max(cores, 1), memory, gpus


def size_in_words(memory: float) -> str:
    return ByteSize(round(memory)).human_readable(separator=" ").replace(".0 ", " ")


def machine_in_words(machine: MachineSpec) -> str:
    parts = [f"{machine.slots:,} core{'s' * (machine.slots > 1)}"]
    if memory := amount_of(machine.resources, MEMORY):
        parts.append(size_in_words(memory))
    if gpus := machine.gpu_count:
        parts.append(f"{gpus:,} GPU{'s' * (gpus > 1)}")
    return ", ".join(parts)


def _sizes(machines: list[MachineSpec]) -> str:
    kinds = Counter(map(machine_in_words, machines)).most_common()
    shown = [f"{count:,} of {words}" for words, count in kinds[:_KINDS_SHOWN]]
    if others := sum(count for _, count in kinds[_KINDS_SHOWN:]):
        shown.append(f"{others:,} others")
    return "; ".join(shown)
