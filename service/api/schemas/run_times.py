"""The body and the answer of `POST /run-times`."""

from pydantic import BaseModel, Field

from service.api.schemas.fields import Id, Items, StrictBody
from service.core.events import PastTask
from service.core.limits import MAX_TASKS_TAUGHT


class PastTaskIn(StrictBody):
    type: Id
    run_time: float = Field(ge=1e-6, le=1e9, description="Its seconds on a typical machine.")
    size: float | None = Field(None, ge=0, le=1e18)
    workflow_id: Id | None = Field(None, description="Tasks of one run share it.")

    def past_task(self) -> PastTask:
        return self.type, self.run_time, self.size, self.workflow_id


class RunTimesIn(StrictBody):
    tasks: Items[PastTaskIn] = Field(
        min_length=1,
        max_length=MAX_TASKS_TAUGHT,
        description="Oldest first. All tasks of one type must be in one request.",
    )


class RunTimesOut(BaseModel):
    learned: list[str]
    already_known: list[str] = Field(description="These types were left as they are.")
