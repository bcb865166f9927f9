"""How much a service takes. Each limit is well above real use, and bounds memory and pauses."""

from service.core.errors import InvalidInputError

MAX_TASKS = 250_000
MAX_EDGES = 2_000_000
MAX_MACHINES = 10_000
MAX_POOL_SLOTS = 1_000_000
MAX_POOLS = 1000
MAX_TASKS_TAUGHT = 500
# For each unfinished task that a pool may have, it may have this many parents, inputs and the like.
REFERENCES_A_TASK = 10


def require_at_most(count: int, limit: int, what: str, advice: str) -> None:
    if count > limit:
        raise InvalidInputError(
            "limit_exceeded", f"that makes {count:,} {what}, and the limit is {limit:,}; {advice}"
        )


def require_a_small_enough_workflow(tasks: int, edges: int) -> None:
    require_at_most(tasks, MAX_TASKS, "tasks in one workflow", "split it")
    require_at_most(edges, MAX_EDGES, "dependencies in one workflow", "split it")
