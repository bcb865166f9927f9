"""The events that `/events` and `/dispatch` take."""

from typing import Annotated, Literal, Self

from msgspec import UNSET, structs
from pydantic import Field, model_validator
from pydantic_core import PydanticCustomError

from service.api.schemas.fields import GpuIndices, Id, Seconds, StrictBody, Time
from service.core.reports import Report

_OPERATORS_DEFAULT = "The default is false, unless an operator cancels the work of `/dispatch`."


class _Event(StrictBody):
    time: Time | None = None

    def report(self) -> Report:
        return Report(**self.__dict__)


class TaskEventIn(_Event):
    workflow_id: Id
    task_id: Id
    assignment_id: Id | None = None
    machine_id: Id | None = Field(None, description="Where it really ran.")


class _TaskSeenEvent(TaskEventIn):
    gpus: GpuIndices | None = None

    def report(self) -> Report:
        gpus = None if self.gpus is None else tuple(sorted(self.gpus))
        return structs.replace(super().report(), gpus=gpus)


class TaskQueuedIn(_TaskSeenEvent):
    """The engine has put the task in a machine's queue by itself."""

    type: Literal["task_queued"]
    machine_id: Id = Field(description="Where the engine has put it.")


class TaskStartedIn(_TaskSeenEvent):
    """The task runs. Without this event, a task is taken to start when its turn comes."""

    type: Literal["task_started"]


class TaskEndedIn(TaskEventIn):
    """An attempt has ended, and its machine is free.

    Only a finish teaches the estimates. After a failure, ask for the task again, or cancel it.
    """

    type: Literal["task_finished", "task_failed"]
    started_at: Time | None = None
    run_time: Seconds | None = Field(None, description="Without fetching its inputs.")


class TaskCancelledIn(TaskEventIn):
    """The task will not finish. Its children are not cancelled.

    A cancel is an operator's unless it comes through the `/dispatch` of the workflow's own engine,
    has an `assignment_id`, or is about a task of a cancelled workflow.
    """

    type: Literal["task_cancelled"]
    still_running: bool | None = Field(
        None, description=f"It holds its machine until its next event. {_OPERATORS_DEFAULT}"
    )


class TaskResetIn(TaskEventIn):
    """The task must run again, as when its result is lost.

    This reopens a finished workflow, and takes a waiting task out of the line.
    """

    type: Literal["task_reset"]


class WorkflowClosedIn(_Event):
    """An open workflow gets no more tasks."""

    type: Literal["workflow_closed"]
    workflow_id: Id


class WorkflowCancelledIn(_Event):
    """Cancels every unfinished task, for good.

    With `still_running` false, it also frees the room of a finished workflow's cancelled tasks.
    """

    type: Literal["workflow_cancelled"]
    workflow_id: Id
    still_running: bool | None = Field(
        None, description=f"Running tasks hold their machines meanwhile. {_OPERATORS_DEFAULT}"
    )


class WorkflowChangedIn(_Event):
    """Changes the priority, the deadline or both."""

    type: Literal["workflow_changed"]
    workflow_id: Id
    priority: float | None = None
    deadline: Time | None = Field(None, description="Null removes it. Left out, it stays.")

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if self.priority is None and "deadline" not in self.model_fields_set:
            raise PydanticCustomError("missing", "give priority, deadline or both")
        return self

    def report(self) -> Report:
        deadline = self.deadline if "deadline" in self.model_fields_set else UNSET
        return structs.replace(super().report(), deadline=deadline)


class MachineEventIn(_Event):
    """A machine's state has changed.

    A draining or cordoned machine keeps its queue and gets no more. No declaration or sync lifts a
    cordon. A lost machine's tasks are listed in `place_again`, and declaring it brings it back.
    """

    type: Literal["machine_draining", "machine_lost", "machine_cordoned", "machine_uncordoned"]
    machine_id: Id


class MachineRestartedIn(_Event):
    """The machine's queue is gone, and `place_again` lists those tasks."""

    type: Literal["machine_restarted"]
    machine_id: Id
    time: Time = Field(
        description="Required, since nothing else tells a repeat from a new restart."
    )


EventIn = Annotated[
    TaskQueuedIn
    | TaskStartedIn
    | TaskEndedIn
    | TaskCancelledIn
    | TaskResetIn
    | WorkflowClosedIn
    | WorkflowCancelledIn
    | WorkflowChangedIn
    | MachineEventIn
    | MachineRestartedIn,
    Field(discriminator="type"),
]
