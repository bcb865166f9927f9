"""Each route as a function that describes a call. Both clients make their methods from these."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Generic, TypeVar, get_args
from urllib.parse import quote

from raise_client import bodies
from raise_client._errors import InvalidRequestError

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Call(Generic[Answer]):
    method: str
    path: str
    body: bytes | None = None
    # In place of the client's own.
    timeout: float | None = None
    # How long the service may hold each attempt open.
    wait: float = 0.0
    query: Mapping[str, object] = field(default_factory=dict)


def document(method: Callable[..., Any], describe: Callable[..., Call[Any]]) -> None:
    """Give a method the name, docstring and signature of the function that it was made from."""
    signature = inspect.signature(describe)
    client = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__name__, method.__doc__ = describe.__name__, describe.__doc__
    method.__dict__["__signature__"] = signature.replace(
        parameters=[client, *signature.parameters.values()],
        return_annotation=get_args(signature.return_annotation)[0],
    )


def _plain(value: Any) -> Any:
    """Convert NumPy's values, mappings, sets and generators to what JSON can hold."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else list(value)


def post(path: str, fields: Mapping[str, object], timeout: float | None) -> Call[Any]:
    given = {name: value for name, value in fields.items() if value is not None}
    try:
        body = json.dumps(given, separators=(",", ":"), allow_nan=False, default=_plain)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(
            "invalid_request", f"the body of {path} cannot be sent as JSON: {error}"
        ) from error
    return Call("POST", path, body.encode(), timeout)


def declare_machines(
    machines: Iterable[bodies.Machine],
    *,
    clock: bodies.Clock | None = None,
    time: float | None = None,
    timeout: float | None = None,
) -> Call[bodies.Machines]:
    """Add or update machines. Machines that are not listed stay as they are."""
    return post("/machines", {"machines": machines, "clock": clock, "time": time}, timeout)


def submit_workflow(
    workflow_id: str,
    tasks: Iterable[bodies.Task],
    *,
    open: bool = False,
    plan: Mapping[str, Any] | None = None,
    owner: str | None = None,
    priority: float | None = None,
    deadline: float | None = None,
    time: float | None = None,
    timeout: float | None = None,
) -> Call[bodies.Workflow]:
    """Submit a workflow. An `open` one takes more tasks, and a cost `plan` fixes the machines."""
    fields = {"id": workflow_id, "tasks": tasks, "open": open, "plan": plan, "time": time}
    terms = {"owner": owner, "priority": priority, "deadline": deadline}
    return post("/workflows", {**fields, **terms}, timeout)


def add_tasks(
    workflow_id: str,
    tasks: Iterable[bodies.Task],
    *,
    time: float | None = None,
    timeout: float | None = None,
) -> Call[bodies.AddedTasks]:
    """Add tasks to an open workflow."""
    return post("/tasks", {"workflow_id": workflow_id, "tasks": tasks, "time": time}, timeout)


def assign(
    workflow_id: str | None,
    task_id: str,
    *,
    task: bodies.TaskDescription | None = None,
    explain: bool = False,
    time: float | None = None,
    timeout: float | None = None,
) -> Call[bodies.Assignment]:
    """Get a machine for a ready task. `task` describes one that was not submitted."""
    ask = {"workflow_id": workflow_id, "task_id": task_id, "task": task}
    return post("/assign", {**ask, "explain": explain, "time": time}, timeout)


def assign_batch(
    tasks: Iterable[bodies.Offer],
    *,
    defer: bool = False,
    lookahead: float = 0.0,
    explain: bool = False,
    time: float | None = None,
    timeout: float | None = None,
) -> Call[bodies.Batch]:
    """Place tasks that are ready together. `defer` leaves those that would only queue."""
    how = {"defer": defer, "lookahead": lookahead, "explain": explain}
    return post("/assign/batch", {"tasks": tasks, **how, "time": time}, timeout)


def dispatch(
    *,
    engine: str | None = None,
    after: int | None = None,
    clock: bodies.Clock | None = None,
    machines: Iterable[bodies.Machine] | None = None,
    workflows: Iterable[bodies.Submission] | None = None,
    tasks: Iterable[bodies.Addition] | None = None,
    events: Iterable[bodies.Event] | None = None,
    ready: Iterable[bodies.Offer] | None = None,
    lookahead: float = 0.0,
    wait: float = 0.0,
    explain: bool = False,
    time: float | None = None,
    timeout: float | None = None,
) -> Call[bodies.Dispatched]:
    """Say all that has happened, and get all that should start now.

    `after` is the `cursor` of the last answer that you acted on. With nothing to return, the call
    stays open for up to `wait` seconds, which do not count against its timeout.
    """
    caller = {"engine": engine, "after": after, "clock": clock, "time": time}
    work = {"workflows": workflows, "tasks": tasks, "events": events, "ready": ready}
    how = {"lookahead": lookahead, "wait": wait, "explain": explain}
    call = post("/dispatch", {**caller, "machines": machines, **work, **how}, timeout)
    # The service refuses any other `wait`, and says why.
    return replace(call, wait=float(wait)) if isinstance(wait, Real) and wait > 0 else call


def report(
    events: Iterable[bodies.Event], *, time: float | None = None, timeout: float | None = None
) -> Call[bodies.Receipt]:
    """Report what happened to tasks, workflows and machines."""
    return post("/events", {"events": events, "time": time}, timeout)


def sync(
    machines: Iterable[bodies.MachineState] | None,
    workflows: Iterable[bodies.WorkflowState],
    *,
    engine: str | None = None,
    clock: bodies.Clock | None = None,
    time: float | None = None,
    timeout: float | None = None,
) -> Call[bodies.Synced]:
    """Make the pool match this state. Unlisted machines are lost, and other work is cancelled.

    With `engine`, other engines' workflows stay as they are, and so do the machines if None.
    """
    fields = {"machines": machines, "workflows": workflows, "clock": clock, "time": time}
    return post("/sync", {**fields, "engine": engine}, timeout)


def _get(path: str, timeout: float | None, **query: object) -> Call[Any]:
    given = {name: value for name, value in query.items() if value is not None}
    # The service refuses any other `wait`, and says why.
    wait = float(seconds) if isinstance(seconds := given.get("wait"), Real) else 0.0
    return Call("GET", path, timeout=timeout, wait=max(0.0, wait), query=given)


def _escaped(id: str) -> str:
    # Dots too, or the id ".." would be read as a step in the path.
    return quote(id, safe="", errors="replace").replace(".", "%2E")


def workflow(
    workflow_id: str,
    *,
    task: str | None = None,
    status: str | None = None,
    q: str | None = None,
    limit: int | None = None,
    offset: int | None = None,
    wait: bodies.Wait | None = None,
    timeout: float | None = None,
) -> Call[bodies.Workflow]:
    """Get a running or recently ended workflow, with all of its tasks or those that match.

    `wait` is the seconds to wait for a new forecast of its finish, or "auto" for up to 5.
    """
    tasks = {"task": task, "status": status, "q": q, "limit": limit, "offset": offset}
    return _get(f"/workflows/{_escaped(workflow_id)}", timeout, wait=wait, **tasks)


def workflows(
    *,
    status: bodies.WorkflowStatus | None = None,
    owner: str | None = None,
    q: str | None = None,
    deadline: bodies.DeadlineStatus | None = None,
    sort: bodies.WorkflowOrder | None = None,
    limit: int | None = None,
    next: str | None = None,
    wait: bodies.Wait | None = None,
    timeout: float | None = None,
) -> Call[bodies.Workflows]:
    """List a page of workflows, newest first. `q` is in their ids, and `next` the page before's."""
    filters = {"status": status, "owner": owner, "q": q, "deadline": deadline}
    return _get("/workflows", timeout, sort=sort, limit=limit, next=next, wait=wait, **filters)


def attention(
    *, wait: bodies.Wait | None = None, timeout: float | None = None
) -> Call[bodies.Attention]:
    """Get the deadlines at risk, the work that cannot go on, and the machines in trouble."""
    return _get("/attention", timeout, wait=wait)


def set_shares(
    shares: Mapping[str, float], *, timeout: float | None = None
) -> Call[bodies.PoolSettings]:
    """Replace the owners' weights. An owner that is not listed has 1."""
    return post("/pool", {"shares": shares}, timeout)


def pool_settings(*, timeout: float | None = None) -> Call[bodies.PoolSettings]:
    """Get the pool's clock and its owners' weights."""
    return Call("GET", "/pool", timeout=timeout)


def status(*, timeout: float | None = None) -> Call[bodies.Status]:
    """Get the pool's machines, queues, flowtime, estimates, model and learner."""
    return Call("GET", "/status", timeout=timeout)


def gain(*, timeout: float | None = 60.0) -> Call[bodies.Gain]:
    """Estimate the latest finished workflows' flowtime, had the service placed their tasks."""
    return Call("GET", "/gain", timeout=timeout)


def plan(
    tasks: Iterable[bodies.Task],
    machines: Iterable[bodies.Rental],
    *,
    billing: bodies.Billing | None = None,
    billing_unit: float | None = None,
    deadline: float | None = None,
    budget: float | None = None,
    methods: Iterable[str] | None = None,
    time_limit: float | None = None,
    max_evaluations: int | None = None,
    max_plans: int | None = None,
    seed: int | None = None,
    timeout: float | None = 300.0,
) -> Call[bodies.Plans]:
    """Find the trade-offs between makespan and cost for a workflow on rented machines."""
    prices = {"machines": machines, "billing": billing, "billing_unit": billing_unit}
    choice = {"deadline": deadline, "budget": budget, "max_plans": max_plans}
    search = {"methods": methods, "time_limit": time_limit, "max_evaluations": max_evaluations}
    return post("/plan", {"tasks": tasks, **prices, **choice, **search, "seed": seed}, timeout)


def delete_pool(*, timeout: float | None = None) -> Call[bodies.Deleted]:
    """Remove the pool for good, with its workflows, estimates and models."""
    return Call("DELETE", "/pool", timeout=timeout)


def request(
    path: str, body: Mapping[str, object] | None = None, *, timeout: float | None = None
) -> Call[Any]:
    """Call any other route of the pool: with POST if there is a body, and otherwise with GET."""
    return Call("GET", path, timeout=timeout) if body is None else post(path, body, timeout)
