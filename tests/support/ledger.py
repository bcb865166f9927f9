"""What really happens on a cluster, kept apart from the service, which is checked against it."""

from collections import Counter
from dataclasses import dataclass
from fractions import Fraction

GIB = 2**30
MACHINES = [
    {"id": "small", "speed": 2, "slots": 2, "resources": {"memory": 4 * GIB}},
    {"id": "large", "speed": 1, "slots": 8, "resources": {"memory": 512 * GIB, "licence": 1}},
    {"id": "gpu4", "speed": 1, "slots": 4, "resources": {"memory": 16 * GIB, "gpu": 4}},
    {"id": "gpu2", "slots": 3, "resources": {"memory": 8 * GIB, "gpu": 2}, "labels": ["ssd"]},
    {"id": "plain", "speed": 0.5, "kind": "old", "labels": ["ssd"]},
]


def amounts(described):
    """Of a task or a machine. They are exact, as written."""
    listed = {"slots": described.get("slots", 1), **described.get("resources", {})}
    return Counter({name: Fraction(str(amount)) for name, amount in listed.items()})


def can_run(machine, task):
    has_labels = {*task.get("labels", ())} <= {*machine.get("labels", ())}
    is_candidate = machine["id"] in task.get("candidates", [machine["id"]])
    return has_labels and is_candidate and amounts(task) <= amounts(machine)


@dataclass(eq=False)
class Run:
    """One attempt at a task."""

    task: dict
    assignment: dict
    # It was not told to start now, and so takes its turn in its machine's own queue.
    may_queue: bool
    seconds: float
    start: float | None = None
    has_ended: bool = False

    @property
    def machine_id(self):
        return self.assignment["machine_id"]

    @property
    def gpus(self):
        return {*self.assignment.get("gpus", ())}


class Ledger:
    def __init__(self, machines):
        self.machines = {machine["id"]: machine for machine in machines}
        self.lost, self.draining, self.cordoned = set(), set(), set()
        # A run stays until the service has been told of its end.
        self.runs = []
        self.issued, self.started = {}, set()

    def takes_work(self, machine_id):
        return machine_id not in self.lost | self.draining | self.cordoned

    def could_run(self, task):
        return any(self.takes_work(name) and can_run(m, task) for name, m in self.machines.items())

    def on(self, machine_id):
        return [run for run in self.runs if run.machine_id == machine_id]

    def check_issued(self, run):
        """Check an assignment as it leaves the service, whether or not it reaches its engine."""
        answer, machine = run.assignment, self.machines[run.machine_id]
        is_new = answer["assignment_id"] not in self.issued
        assert self.issued.setdefault(answer["assignment_id"], answer) == answer, "it has changed"
        if is_new:
            assert self.takes_work(run.machine_id), f"the machine takes no work: {answer}"
            assert can_run(machine, run.task), f"the machine does not suit it: {answer}"
            assert len(run.gpus) == amounts(run.task)["gpu"], f"the wrong count of GPUs: {answer}"
            assert all(index < amounts(machine)["gpu"] for index in run.gpus), "no such GPU"
            if not run.may_queue:
                self._require_room(run, self.on(run.machine_id))

    def add(self, run):
        assignment_id = run.assignment["assignment_id"]
        assert assignment_id not in self.started, f"started twice: {run.assignment}"
        self.started.add(assignment_id)
        if not run.may_queue:
            self._require_room(run, [r for r in self.on(run.machine_id) if not r.may_queue])
        self.runs.append(run)

    def start_what_can(self, now):
        """Start the runs that were told to, and the queued ones whose turn and room have come."""
        for machine_id in self.machines:
            live, is_blocked = [run for run in self.on(machine_id) if not run.has_ended], False
            for run in (run for run in live if run.start is None):
                if run.may_queue:
                    others = [each for each in live if each.start is not None]
                    is_blocked = is_blocked or not self._has_room(run, others)
                if not (run.may_queue and is_blocked):
                    run.start = now
                    yield run

    def clear(self, machine_id):
        """End all that is on a machine. Return the runs that this cuts short."""
        cut_short = [run for run in self.on(machine_id) if not run.has_ended]
        self.runs = [run for run in self.runs if run.machine_id != machine_id]
        for run in cut_short:
            run.has_ended = True
        return cut_short

    def _has_room(self, run, others):
        held = sum((amounts(each.task) for each in others), amounts(run.task))
        is_within = held <= amounts(self.machines[run.machine_id])
        return is_within and not any(run.gpus & each.gpus for each in others)

    def _require_room(self, run, others):
        beside = [(each.task, each.assignment) for each in others]
        assert not any(run.gpus & each.gpus for each in others), f"a GPU is held twice: {beside}"
        assert self._has_room(run, others), f"overcommitted by {run.assignment}, beside {beside}"
