"""The fields of this service's own JSON. As in the API, a body's unknown field is refused."""

from typing import Annotated

from msgspec import Meta, Struct

from service.core.specs import MAX_SLOTS, MAX_WORKLOAD
from simulator_client.files.histories.shapes import Amount, Name

_Time = Annotated[float, Meta(ge=-1e15, le=1e15)]
_Quantity = Annotated[float, Meta(ge=0, le=MAX_WORKLOAD)]
_Slots = Annotated[int, Meta(ge=1, le=MAX_SLOTS)]


class _Body(Struct, forbid_unknown_fields=True, gc=False):
    pass


class Machine(_Body):
    id: Name
    speed: float | None = None
    slots: _Slots = 1
    labels: tuple[str, ...] | None = None
    bandwidth: float | None = None
    available_until: _Time | None = None
    resources: dict[str, Amount] | None = None
    kind: str | None = None
    draining: bool = False


class Input(_Body):
    size: _Quantity
    task_id: str | None = None
    machine_id: str | None = None
    id: str | None = None


class Entry(Struct, gc=False):
    """An entry of a task's `history`."""

    time: _Time
    event: str
    machine_id: str | None = None


class Task(Struct, gc=False):
    """A task in an answer, which has many more fields."""

    id: Name
    workload: _Quantity | None = None
    type: str | None = None
    parents: tuple[str, ...] | None = None
    slots: _Slots = 1
    labels: tuple[str, ...] | None = None
    candidates: tuple[str, ...] | None = None
    inputs: tuple[Input, ...] | None = None
    resources: dict[str, Amount] | None = None
    size: _Quantity | None = None
    status: str | None = None
    machine_id: str | None = None
    started_at: _Time | None = None
    finished_at: _Time | None = None
    gpus: object = None
    history: tuple[Entry, ...] = ()


class DeclaredTask(Task, forbid_unknown_fields=True):
    pass


class _Terms(Struct, gc=False):
    id: Name | None = None
    owner: str | None = None
    priority: float = 0.0
    deadline: _Time | None = None


class Workflow(_Terms, kw_only=True, forbid_unknown_fields=True):
    """The body of `POST /workflows`, or a workflow in `/dispatch` or `/sync`."""

    tasks: list[DeclaredTask]
    time: _Time | None = None
    open: bool = False
    plan: object = None


class WorkflowAnswer(_Terms, kw_only=True):
    """The answer of `GET /workflows/{id}`."""

    tasks: list[Task]
    submitted_at: _Time
    flowtime: Amount | None = None
    task_count: int = 0


class Addition(_Body):
    workflow_id: Name
    tasks: list[DeclaredTask]
    time: _Time | None = None


class Call(Struct):
    """What a body of `/dispatch` or `/sync` has beside its workflows."""

    machines: list[Machine] | None = None
    tasks: list[Addition] | None = None
    events: list[object] | None = None
    time: _Time | None = None
