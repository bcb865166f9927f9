"""The bodies of the answers that are meant for operators."""

from typing import Literal

from pydantic import BaseModel, Field

from service.api.schemas.answers import MachineOut
from service.core.task import TaskStatus

# The gravest first. Lost machines come late, since a pool that scales can have a thousand.
MachineProblem = Literal[
    "failing", "expired", "overdue", "fails_type", "slow", "lost", "cordoned", "draining"
]
ProblemKind = Literal[
    "deadline_missed", "deadline_at_risk", "unplaceable", "silent_engine", "model", MachineProblem
]


class AccessOut(BaseModel):
    name: str = Field(description="What the log calls this key.")
    needs_key: bool = Field(description="Whether the service has keys at all.")
    may_write: bool = Field(description="False for any key that is sent as a browser's password.")
    owner: str | None = Field(description="The only owner whose workflows it reaches.")
    pools: list[str] = Field(description="The existing pools that it may use.")


class ProblemOut(BaseModel):
    """Something that an operator should look at. The kinds that are not plain from their names:

    - `silent_engine`: the workflow's engine has stopped calling, or has left a ready task unasked
      for 5 minutes while nothing of the workflow runs.
    - `model`: the model loses to a rule, which answers.
    - `failing`: the machine has failed three different tasks in a row.
    - `expired`: its `available_until` has passed.
    - `overdue`: a task on it has run for three times its 90th percentile and at least 10 s, or for
      a day if its run time is unknown.
    - `fails_type`: tasks of some type keep failing on it.
    - `slow`: its learned speed is under half of the declared one.
    - `lost`: it was lost in the last day.
    """

    kind: ProblemKind
    detail: str
    workflow_id: str | None = None
    machine_id: str | None = None


class AttentionOut(BaseModel):
    now: float
    counts: dict[ProblemKind, int]
    problems: list[ProblemOut] = Field(description="The gravest first, and up to 10 of each kind.")


class MachineTaskOut(BaseModel):
    """A task on a machine. A team's key gets no ids of other owners' tasks."""

    workflow_id: str | None
    task_id: str | None
    start: float
    finish: float


class HeldTaskOut(MachineTaskOut):
    """Its finish is expected, and so is its start until it runs."""

    slots: int
    resources: dict[str, float]
    overdue: bool


class ListedMachine(MachineOut):
    problems: list[ProblemOut]
    running_count: int
    queued_count: int = Field(description="Tasks that are placed here, and have yet to start.")
    running: list[HeldTaskOut] = Field(description="In a list of machines, only the first three.")
    reserved: list[HeldTaskOut] = Field(description="Tasks in the line for which room is kept.")


class MachineListOut(BaseModel):
    now: float
    total: int = Field(description="How many machines match.")
    machines: list[ListedMachine]


class MachineDetailOut(ListedMachine):
    now: float
    queue: list[HeldTaskOut] = Field(description="The tasks that `queued_count` counts, in order.")
    finished: list[MachineTaskOut] = Field(description="Its part of the pool's latest 600 tasks.")


class BarOut(BaseModel):
    task_id: str
    status: TaskStatus
    machine_id: str | None
    start: float
    finish: float
    critical: bool


class TimelineOut(BaseModel):
    """Times after `now` are expected."""

    now: float
    total: int = Field(description="The tasks that have a time. `tasks` has up to 400, by start.")
    tasks: list[BarOut]
    critical_path: list[BarOut] = Field(
        description="The last task to finish, after the parent that it waits for longest, and so "
        "on back. Of a longer path, the last 200."
    )
    critical_path_length: int
