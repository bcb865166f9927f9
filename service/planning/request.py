"""A planning request and its limits. The server checks it without importing the planner."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, get_args

from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.specs import MachineSpec, TaskSpec

NetworkName = Literal["tfp-rl", "rl-np"]
MethodName = Literal["moheft", NetworkName, "nsga2", "ecmsmoo", "local-search"]
NETWORK_NAMES: tuple[NetworkName, ...] = get_args(NetworkName)
METHOD_NAMES: tuple[MethodName, ...] = get_args(MethodName)
DEFAULT_METHODS: tuple[MethodName, ...] = ("moheft", "local-search")

DEFAULT_BILLING_UNIT = 3600.0
DEFAULT_TIME_LIMIT = 2.5
DEFAULT_MAX_PLANS = 50

MAX_TASKS = 2000
MAX_EDGES = 20_000
MAX_MACHINES = 200
MAX_PLANS = 200
# With the core's limits on workloads and speeds, these keep every cost finite.
MAX_PRICE = 1e12
MIN_BILLING_UNIT = 1e-3
MAX_BILLING_UNIT = 1e9
MIN_TIME_LIMIT = 1e-3
MAX_TARGET = 1e100


@dataclass(frozen=True, slots=True)
class Rental:
    """One machine that may be leased. It runs one task at a time."""

    machine: MachineSpec
    price_per_hour: float

    def __post_init__(self) -> None:
        if not 0 <= self.price_per_hour <= MAX_PRICE:
            raise InvalidInputError(
                "invalid_price",
                f"machine {self.machine.id!r} has price_per_hour {self.price_per_hour}; "
                f"give a number from 0 to {MAX_PRICE:g}",
            )

    def as_json(self) -> dict[str, object]:
        """Return the machine in the form that `POST /plan` takes."""
        return {
            "id": self.machine.id,
            "speed": self.machine.speed,
            "price_per_hour": self.price_per_hour,
            "bandwidth": self.machine.bandwidth,
        }

    def may_run(self, task: TaskSpec) -> bool:
        return (task.candidates is None or self.machine.id in task.candidates) and all(
            label in self.machine.labels for label in task.labels
        )


@dataclass(frozen=True)
class PlanRequest:
    tasks: tuple[TaskSpec, ...]
    rentals: tuple[Rental, ...]
    billing_unit: float = DEFAULT_BILLING_UNIT
    methods: tuple[MethodName, ...] = DEFAULT_METHODS
    # Seconds of search, which the methods share.
    time_limit: float = DEFAULT_TIME_LIMIT
    # For each method. None is as many as the problem's size calls for.
    max_evaluations: int | None = None
    max_plans: int = DEFAULT_MAX_PLANS
    deadline: float | None = None
    budget: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value, least, most in (
            ("billing_unit", self.billing_unit, MIN_BILLING_UNIT, MAX_BILLING_UNIT),
            ("time_limit", self.time_limit, MIN_TIME_LIMIT, MAX_TARGET),
            ("deadline", self.deadline, 0, MAX_TARGET),
            ("budget", self.budget, 0, MAX_TARGET),
        ):
            if value is not None and not least <= value <= most:
                raise InvalidInputError(
                    f"invalid_{name}",
                    f"{name} is {value}; give a number from {least:g} to {most:g}",
                )

    def checked_dag(self) -> Dag:
        """Return the task graph, or raise InvalidInputError if it cannot be planned."""
        edges = sum(len(task.parents) for task in self.tasks)
        for name, count, limit in (
            ("tasks", len(self.tasks), MAX_TASKS),
            ("parents", edges, MAX_EDGES),
            ("machines", len(self.rentals), MAX_MACHINES),
        ):
            if count > limit:
                raise InvalidInputError(
                    "plan_too_large",
                    f"{name}: there are {count:,} in all, and a plan takes at most {limit:,}",
                )
        if not self.rentals:
            raise InvalidInputError("no_machines", "machines: there are none; give at least one")
        [(machine_id, uses)] = Counter(each.machine.id for each in self.rentals).most_common(1)
        if uses > 1:
            raise InvalidInputError(
                "duplicate_machine",
                f"duplicate machine id {machine_id!r}; give each machine its own id",
            )
        dag = Dag(self.tasks)
        for task in self.tasks:
            self._check_placeable(task)
        return dag

    def _check_placeable(self, task: TaskSpec) -> None:
        if task.slots > 1:
            raise InvalidInputError(
                "invalid_slots",
                f"task {task.id!r} needs {task.slots} slots, and a planned machine runs one task "
                "at a time; leave out slots",
            )
        if not any(rental.may_run(task) for rental in self.rentals):
            raise InvalidInputError(
                "unplaceable_task",
                f"no machine fits the labels and candidates of task {task.id!r}; "
                "add such a machine or remove them",
            )
