"""The query parameters of the routes that take more than `pool`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from service.api.schemas.answers import DeadlineStatus
from service.core.task import TaskStatus
from service.core.workflow import WorkflowStatus
from service.settings import DEFAULT_POOL

WorkflowOrder = Literal["newest", "oldest", "id", "priority", "deadline", "finish", "flowtime"]
MachineFilter = Literal["problem", "active", "cordoned", "draining", "lost"]
MachineOrder = Literal["problems", "id", "busy", "speed"]
_Wait = Annotated[
    Annotated[float, Field(ge=0, le=60)] | Literal["auto"],
    Field(description="Seconds to wait for a new forecast. `auto` is up to 5, if one should come."),
]
_Text = Annotated[str, Field(max_length=4096)]


class _Query(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    pool: str = Field(DEFAULT_POOL, min_length=1, max_length=256)

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, query: dict[str, Any]) -> dict[str, Any]:
        """A form sends `status=` for a filter that is not set."""
        return {name: value for name, value in query.items() if value != "" or name == "pool"}


class WorkflowsQuery(_Query):
    status: WorkflowStatus | None = None
    owner: str | None = None
    q: _Text = Field("", description="Text in the id, in upper or lower case.")
    deadline: DeadlineStatus | None = Field(None, description="Those with this `deadline_status`.")
    sort: WorkflowOrder = "newest"
    limit: int = Field(100, ge=1, le=1000)
    next: str | None = Field(None, description="The `next` of the page before.")
    wait: _Wait = "auto"


class TasksQuery(_Query):
    task: _Text | None = Field(None, description="Only the task with this id.")
    status: TaskStatus | Literal["not_started"] | None = Field(None, description="Of the tasks.")
    q: _Text = Field("", description="Text in a task's id or type, in upper or lower case.")
    limit: int | None = Field(None, ge=0, description="The most tasks to list.")
    offset: int = Field(0, ge=0, description="The tasks to skip.")
    # Programs that were written before forecasts expect this route to answer at once.
    wait: _Wait = 0


class TimelineQuery(_Query):
    workflow_id: _Text
    wait: _Wait = "auto"


class AttentionQuery(_Query):
    wait: _Wait = "auto"


class MachinesQuery(_Query):
    q: _Text = Field("", description="Text in the id, kind or labels, in upper or lower case.")
    state: MachineFilter | None = None
    sort: MachineOrder = "problems"
    limit: int = Field(100, ge=1, le=1000)
    offset: int = Field(0, ge=0, description="The machines to skip.")


class MachineQuery(_Query):
    limit: int = Field(100, ge=1, le=1000, description="The most running tasks, and queued ones.")
    offset: int = Field(0, ge=0, description="The tasks to skip, in each of the two lists.")


_QUERIES: dict[str, type[_Query]] = {
    "GET /workflows": WorkflowsQuery,
    "GET /workflows/{id}": TasksQuery,
    "GET /timeline": TimelineQuery,
    "GET /attention": AttentionQuery,
    "GET /machines": MachinesQuery,
    "GET /machines/{id}": MachineQuery,
}
PARAMETERS = {route: tuple(query.model_fields) for route, query in _QUERIES.items()}
