"""The limits on how many things one body may list."""

from typing import Any

from service.core.limits import MAX_EDGES, MAX_MACHINES, MAX_TASKS, require_at_most

MAX_SHARES = 10_000


def check_counts(body: Any) -> Any:
    """Refuse a parsed body that lists too many things, before its slow validation. Return it."""
    workflows, machines = _listed(body, "workflows"), _listed(body, "machines")
    tasks = [task for holder in (body, *workflows) for task in _listed(holder, "tasks")]
    # In `/dispatch`, an item of `tasks` has a list of its own.
    added = [task for holder in _listed(body, "tasks") for task in _listed(holder, "tasks")]
    additions = sum(_count(holder, "tasks") > 0 for holder in _listed(body, "tasks"))
    ready, advice = _listed(body, "ready"), "send fewer at a time"
    for what, count, limit in (
        ("machines", len(machines), MAX_MACHINES),
        ("events", _count(body, "events"), MAX_TASKS),
        ("tasks", max(len(tasks) - additions + len(added), len(workflows)), MAX_TASKS),
        ("ready tasks", len(ready), MAX_TASKS),
    ):
        require_at_most(count, limit, f"{what} in one request", advice)
    require_at_most(_count(body, "shares"), MAX_SHARES, "shares", "leave out the weights of 1")
    inline = (ask.get("task") for ask in (body, *tasks, *ready) if isinstance(ask, dict))
    holders = [*tasks, *added, *ready, *filter(None, inline), *machines, *_listed(body, "events")]
    for name in ("parents", "inputs", "labels", "candidates", "resources", "gpus"):
        count = sum(_count(holder, name) for holder in holders)
        require_at_most(count, MAX_EDGES, f"{name} in one request", advice)
    planned = sum(_count(w.get("plan"), "assignments") for w in workflows if isinstance(w, dict))
    require_at_most(planned, MAX_TASKS, "planned tasks in one request", advice)
    return body


def _listed(holder: Any, name: str) -> list[Any]:
    items = holder.get(name) if isinstance(holder, dict) else None
    return items if isinstance(items, list) else []


def _count(holder: Any, name: str) -> int:
    items = holder.get(name) if isinstance(holder, dict) else None
    return len(items) if isinstance(items, (list, dict)) else 0
