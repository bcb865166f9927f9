"""The soak's own record of what ran where, and its checks. It shares no code with the service."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from raise_client import bodies
from simulator_client.bench.operations.soak.workload import Need, Node, TaskPlan

Violation = Literal[
    "tasks started twice",
    "starts that overcommitted slots",
    "starts that overcommitted memory",
    "starts on wrong or busy GPUs",
    "tasks refused or cancelled",
    "workflows left unfinished",
    "disagreements with the service",
]
VIOLATIONS: tuple[Violation, ...] = get_args(Violation)
Ending = Literal["finished", "failed", "lost with their node"]
# A workflow's id and a task's.
Key = tuple[str, str]


class _Attempt(NamedTuple):
    key: Key
    need: Need
    gpus: tuple[int, ...]


@dataclass
class _Entry:
    need: Need
    # One, and one more for each attempt that the soak has made fail.
    starts_left: int = 1
    finished_on: str | None = None


class Ledger:
    """Holds a workflow until the service's view of it has been checked. The caller has a lock."""

    def __init__(self, nodes: Mapping[str, Node], remark: Callable[[str], object]) -> None:
        self._nodes, self._remark = nodes, remark
        self._workflows: dict[str, dict[str, _Entry]] = {}
        self._attempts: dict[str, list[_Attempt]] = {name: [] for name in nodes}
        self.violations = Counter[Violation]()
        self.first_violation: dict[Violation, str] = {}
        self.endings = Counter[Ending]()
        self.workflows_added = self.starts = 0
        # By resource: the starts after which their node had too little left for another such task.
        self.tight_starts = Counter[str]()

    def add_workflow(self, workflow_id: str, tasks: Iterable[TaskPlan]) -> None:
        self._workflows[workflow_id] = {task.id: _Entry(task.need) for task in tasks}
        self.workflows_added += 1

    def start(self, key: Key, node_id: str, gpus: tuple[int, ...]) -> None:
        entry = self._workflows.get(key[0], {}).get(key[1])
        if entry is None or entry.starts_left <= 0:
            self.violate("tasks started twice", f"{key} on {node_id}")
        if entry is None:
            return
        entry.starts_left -= 1
        self.starts += 1
        attempts, has, need = self._attempts[node_id], self._nodes[node_id].has, entry.need
        free_gpus = {*range(has.gpus)}.difference(*(each.gpus for each in attempts))
        attempts.append(_Attempt(key, need, gpus))
        slots_left = has.slots - sum(each.need.slots for each in attempts)
        memory_left = has.memory - sum(each.need.memory for each in attempts)
        checks: dict[Violation, bool] = {
            "starts that overcommitted slots": slots_left >= 0,
            "starts that overcommitted memory": memory_left >= 0,
            "starts on wrong or busy GPUs": len(gpus) == len(free_gpus & {*gpus}) == need.gpus,
        }
        for violation, holds in checks.items():
            if not holds:
                self.violate(violation, f"{key} on {node_id}, which then ran {attempts}")
        self.tight_starts["slots"] += slots_left < need.slots
        self.tight_starts["memory"] += memory_left < need.memory
        self.tight_starts["GPUs"] += len(free_gpus - {*gpus}) < need.gpus

    def end(self, key: Key, node_id: str, ending: Ending) -> None:
        attempts = self._attempts[node_id]
        attempts[:] = [each for each in attempts if each.key != key]
        self.endings[ending] += 1
        if entry := self._workflows.get(key[0], {}).get(key[1]):
            if ending == "finished":
                entry.finished_on = node_id
            else:
                entry.starts_left += 1

    def close_workflow(self, workflow_id: str, view: bodies.Workflow | None) -> None:
        """Compare a workflow that its engine has finished with the service's view of it."""
        ran_on = {name: each.finished_on for name, each in self._workflows.pop(workflow_id).items()}
        if never := [name for name, node_id in ran_on.items() if node_id is None]:
            self.violate("workflows left unfinished", f"{workflow_id} never finished {never}")
        elif view is None or view["status"] != "finished":
            status = view["status"] if view else "unknown"
            self.violate("disagreements with the service", f"it has {workflow_id} as {status}")
        else:
            told = {t["id"]: t["machine_id"] for t in view["tasks"] if t["status"] == "finished"}
            if differing := sorted(told.items() ^ ran_on.items(), key=str):
                self.violate("disagreements with the service", f"in {workflow_id}: {differing}")

    def close(self, status: bodies.Status | None) -> None:
        """Check that no workflow is left, and that the pool is empty and has counted them all."""
        for workflow_id in self._workflows:
            self.violate("workflows left unfinished", workflow_id)
        if status is None:
            self.violate("disagreements with the service", "it gave no status at the end")
            return
        checks = {
            "workflows": status["workflows"] == {"running": 0, "finished": self.workflows_added},
            "tasks_waiting": not status["tasks_waiting"],
            "machines": {m["id"]: m["queued"] for m in status["machines"] if m["state"] == "active"}
            == dict.fromkeys(self._nodes, 0),
            "resources": not any(each["used"] for each in status["resources"].values()),
            # There can be more, since an assignment is withdrawn if its engine never heard of it.
            "assignments": status["assignments"] >= self.starts,
        }
        for name, holds in checks.items():
            if not holds:
                self.violate("disagreements with the service", f"{name}: {dict(status)[name]}")

    def violate(self, violation: Violation, detail: str) -> None:
        self.violations[violation] += 1
        if violation not in self.first_violation:
            self.first_violation[violation] = detail
            self._remark(f"VIOLATION, {violation}: {detail}")
