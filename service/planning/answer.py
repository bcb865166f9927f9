"""The answer of `POST /plan` and of `plan --json`."""

from pydantic import BaseModel, Field


class PlannedTask(BaseModel):
    task_id: str
    machine_id: str
    start: float = Field(description="Seconds from the workflow's start.")
    finish: float


class Plan(BaseModel):
    makespan: float = Field(description="Seconds.")
    cost: float = Field(description="In the currency of `price_per_hour`.")
    method: str = Field(description="The first method that found a plan this good.")
    assignments: list[PlannedTask] = Field(
        description="By start, which is the order to queue them."
    )


class PlanChoice(BaseModel):
    index: int = Field(description="Of the chosen plan in `plans`.")
    met: bool = Field(
        description="If not, no plan found keeps the limits, and this is the closest."
    )
    over_deadline: float = Field(description="Seconds, or 0.")
    over_budget: float = Field(description="Money, or 0.")


class MethodRun(BaseModel):
    method: str
    evaluations: int
    seconds: float


class PlanAnswer(BaseModel):
    plans: list[Plan] = Field(description="From fastest to cheapest. None dominates another.")
    choice: PlanChoice | None = Field(description="With a `deadline` or a `budget`.")
    searches: list[MethodRun]
