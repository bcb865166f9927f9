"""The soak's nodes and workflows. Run times are about a second, and the service is told none."""

from random import Random
from typing import NamedTuple

from raise_client import bodies

GIB = 2**30
SHARES = {"genomics": 2.0, "vision": 1.0, "climate": 1.0}


class Need(NamedTuple):
    slots: int
    memory: int
    gpus: int = 0

    @property
    def resources(self) -> dict[str, float]:
        return {"memory": self.memory, "gpu": self.gpus}


class Node(NamedTuple):
    id: str
    kind: str
    has: Need
    speed: float

    def declaration(self) -> bodies.Machine:
        """Return the node as the service hears of it, which is without its speed."""
        has = self.has
        return {"id": self.id, "kind": self.kind, "slots": has.slots, "resources": has.resources}


class TaskPlan(NamedTuple):
    id: str
    type: str
    parents: tuple[str, ...]
    need: Need
    size: float
    # On a node of speed 1.
    seconds: float


class _Stage(NamedTuple):
    type: str
    widest: int
    need: Need
    seconds: float


# Each kind has at least two nodes, so every task can still run while one is lost.
NODES = {
    node.id: node
    for kind, count, has, speed in (
        ("cpu", 12, Need(16, 64 * GIB), 1.0),
        ("old", 4, Need(8, 16 * GIB), 0.6),
        ("large", 2, Need(32, 256 * GIB), 1.0),
        ("gpu", 4, Need(16, 96 * GIB, 4), 1.4),
    )
    for node in (Node(f"{kind}{number}", kind, has, speed) for number in range(count))
}

_PIPELINES = (
    (
        _Stage("split", 1, Need(1, GIB), 0.3),
        _Stage("align", 36, Need(4, 12 * GIB), 1.2),
        _Stage("sort", 18, Need(1, 24 * GIB), 0.8),
        _Stage("assemble", 1, Need(12, 128 * GIB), 0.8),
    ),
    (
        _Stage("decode", 48, Need(2, 4 * GIB), 0.8),
        _Stage("embed", 12, Need(2, 16 * GIB, 1), 1.0),
        _Stage("train", 2, Need(4, 32 * GIB, 2), 1.6),
        _Stage("score", 8, Need(1, 2 * GIB), 0.4),
    ),
    (
        _Stage("fetch", 60, Need(1, GIB), 1.0),
        _Stage("regrid", 30, Need(2, 8 * GIB), 1.5),
        _Stage("solve", 1, Need(16, 32 * GIB), 1.0),
    ),
)


def draw_tasks(random: Random) -> list[TaskPlan]:
    """Return the tasks of a new workflow, parents first."""
    tasks: list[TaskPlan] = []
    before: list[str] = []
    memory_quarters = random.choice((3, 5))
    for stage in random.choice(_PIPELINES):
        width = random.randint(max(1, stage.widest // 3), stage.widest)
        ids = [f"{stage.type}{number}" for number in range(width)]
        for number, task_id in enumerate(ids):
            parents = before[number::width] or before[-1:]
            size = random.uniform(0.5, 1.5)
            need = stage.need._replace(memory=stage.need.memory * memory_quarters // 4)
            seconds = stage.seconds * size * random.lognormvariate(0, 0.3)
            tasks.append(TaskPlan(task_id, stage.type, tuple(parents), need, size * GIB, seconds))
        before = ids
    return tasks
