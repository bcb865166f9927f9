"""Which keys may call which routes. A route that is not listed here refuses every limited key.

A new route also needs its kind in `tests/api/test_keys.py`. A new body needs an example in
`openapi.py`, and a case in `team_limits.py` if teams may send it.
"""

from collections.abc import Mapping
from enum import Enum, auto

from service.api.keys import Caller
from service.core.errors import ForbiddenError


class Reach(Enum):
    """What a route reads or changes."""

    # Nothing of any pool.
    NO_POOL = auto()
    # The pool in `?pool=`. The route itself keeps a team's key to its owner's work.
    OWN_WORK = auto()
    # The pool in `?pool=`, whoever's work it is.
    WHOLE_POOL = auto()
    ALL_POOLS = auto()


_ROUTES: Mapping[Reach, tuple[str, ...]] = {
    Reach.NO_POOL: (
        "GET /",
        "GET /static/{id}",
        "GET /docs",
        "GET /openapi.json",
        "GET /access",
        "POST /plan",
    ),
    Reach.OWN_WORK: (
        "POST /dispatch",
        "POST /assign",
        "POST /assign/batch",
        "POST /events",
        "POST /machines",
        "POST /workflows",
        "POST /tasks",
        "POST /sync",
        "GET /workflows",
        "GET /workflows/{id}",
        "GET /timeline",
        "GET /machines",
        "GET /machines/{id}",
        "GET /status",
        "GET /attention",
        "GET /overview",
        "GET /pool",
        "GET /models",
    ),
    Reach.WHOLE_POOL: (
        "POST /pool",
        "POST /run-times",
        "DELETE /pool",
        "GET /gain",
        "POST /models/pin",
        "POST /models/unpin",
        "POST /models/rollback",
    ),
}
_REACH_OF = {route: reach for reach, routes in _ROUTES.items() for route in routes}
_WITH_AN_ID = ("/workflows/", "/machines/", "/static/")


def route_of(method: str, path: str) -> str:
    """Return a request's route as the docs write it, such as "GET /workflows/{id}"."""
    if path.startswith(_WITH_AN_ID):
        path = path[: path.index("/", 1)] + "/{id}"
    return f"{method} {path}"


def require_access(caller: Caller, route: str, pool: str) -> None:
    """Refuse a key that is limited to other pools, or to less than the route reaches."""
    if caller.pools is None and caller.owner is None:
        return
    reach = _REACH_OF.get(route, Reach.ALL_POOLS)
    if reach is Reach.NO_POOL:
        return
    if caller.owner is not None and reach is not Reach.OWN_WORK:
        raise owner_refusal(caller, f"call {route[:200]}")
    if reach is Reach.ALL_POOLS or not caller.may_use(pool):
        what = f"call {route[:200]}" if reach is Reach.ALL_POOLS else f"use the pool {pool[:256]!r}"
        pools = ", ".join(map(repr, sorted(caller.pools or ())))
        raise ForbiddenError("forbidden", f"this key cannot {what}; its pools are {pools}")


def owner_refusal(caller: Caller, what: str) -> ForbiddenError:
    return ForbiddenError(
        "forbidden",
        f"this key is for the workflows of owner {caller.owner!r}, and cannot {what}; "
        "ask an operator",
    )
