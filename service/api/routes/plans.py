"""`POST /plan`, which makes cost plans."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import Field, model_validator

from service.api.schemas import answers
from service.api.schemas.counts import check_counts
from service.api.schemas.fields import Amounts, Id, Items, PoolName, Slots, StrictBody
from service.api.schemas.requests import TaskIn
from service.core.specs import MAX_SPEED, MIN_SPEED, MachineSpec
from service.planning import request as limits
from service.planning.answer import PlanAnswer
from service.planning.request import Billing, MethodName, PlanRequest, Rental
from service.settings import DEFAULT_POOL

MAX_TIME_LIMIT = 60.0


class RentalIn(StrictBody):
    id: Id
    speed: float = Field(
        ge=MIN_SPEED, le=MAX_SPEED, description="Workload that one slot does in a second."
    )
    price_per_hour: float = Field(ge=0, le=limits.MAX_PRICE)
    bandwidth: float | None = Field(None, ge=MIN_SPEED, le=MAX_SPEED, description="Bytes a second.")
    labels: Items[Id] | None = None
    slots: Slots = 1
    resources: Amounts

    def rental(self) -> Rental:
        labels = tuple(self.labels or ())
        machine = MachineSpec(
            self.id, self.speed, self.slots, labels, self.bandwidth, resources=self.resources
        )
        return Rental(machine, self.price_per_hour)


class PlanIn(StrictBody):
    tasks: Items[TaskIn] = Field(min_length=1, max_length=limits.MAX_TASKS)
    machines: Items[RentalIn] = Field(
        min_length=1,
        max_length=limits.MAX_MACHINES,
        description="Each is one machine. To offer several of a type, list each under its own id.",
    )
    billing: Billing = Field(
        limits.DEFAULT_BILLING,
        description="`span` pays for a machine from its first task's start to its last task's "
        "finish. `held` pays only while a task holds it.",
    )
    billing_unit: float = Field(
        limits.DEFAULT_BILLING_UNIT,
        ge=limits.MIN_BILLING_UNIT,
        le=limits.MAX_BILLING_UNIT,
        description="Seconds. A machine's leased time is rounded up to a multiple of it.",
    )
    deadline: float | None = Field(
        None, ge=0, le=limits.MAX_TARGET, description="Seconds from the workflow's start."
    )
    budget: float | None = Field(
        None, ge=0, le=limits.MAX_TARGET, description="In the currency of `price_per_hour`."
    )
    methods: Items[MethodName] = Field(list(limits.DEFAULT_METHODS), min_length=1, max_length=20)
    time_limit: float = Field(
        limits.DEFAULT_TIME_LIMIT,
        ge=limits.MIN_TIME_LIMIT,
        le=MAX_TIME_LIMIT,
        description="Seconds of search, at most.",
    )
    max_evaluations: int | None = Field(
        None, ge=1, le=10**12, description="Schedules that each method may score."
    )
    max_plans: int = Field(
        limits.DEFAULT_MAX_PLANS,
        ge=1,
        le=limits.MAX_PLANS,
        description="A longer front is thinned. It keeps its ends and the chosen plan.",
    )
    seed: int = Field(0, ge=0, lt=2**53)

    _check_counts = model_validator(mode="before")(check_counts)

    def checked(self) -> PlanRequest:
        request = PlanRequest(
            tasks=tuple(task.spec() for task in self.tasks),
            rentals=tuple(machine.rental() for machine in self.machines),
            methods=tuple(self.methods),
            **self.model_dump(exclude={"tasks", "machines", "methods"}),
        )
        request.checked_dag()
        return request


class _RefusesBeforeParsing(APIRoute):
    """Refuses a request while the queue is full, without spending the event loop on its body."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        parse_and_answer = super().get_route_handler()

        async def handle(request: Request) -> Response:
            request.app.state.plan_queue.refuse_if_full()
            return await parse_and_answer(request)

        return handle


router = APIRouter(route_class=_RefusesBeforeParsing)


@router.post(
    "/plan",
    response_model=PlanAnswer,
    responses={503: {"model": answers.Error, "description": "The queue is full. Try again."}},
)
async def plan(body: PlanIn, http: Request, pool: PoolName = DEFAULT_POOL) -> Response:
    """The trade-offs between makespan and cost. It reads and changes no pool.

    With `span` billing, or machines that have resources or several slots, some plan is always as
    fast and as cheap as a list schedule on any one machine, even past `max_plans` and `time_limit`.
    The same request gives the same plans, unless the time limit cuts the search short. A task
    without a workload gets the mean of the others. One request is planned at a time.
    """
    request = await asyncio.to_thread(body.checked)
    answer = await http.app.state.plan_queue.plan(request, http.is_disconnected)
    return Response(answer, media_type="application/json")
