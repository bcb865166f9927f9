"""A planning request and its limits. The server checks it without importing the planner."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.resources import SLOTS, covers, in_words
from service.core.specs import MachineSpec, TaskSpec

NetworkName = Literal["tfp-rl", "rl-np"]
MethodName = Literal["moheft", NetworkName, "nsga2", "ecmsmoo", "local-search"]
NETWORK_NAMES: tuple[NetworkName, ...] = get_args(NetworkName)
METHOD_NAMES: tuple[MethodName, ...] = get_args(MethodName)
DEFAULT_METHODS: tuple[MethodName, ...] = ("moheft", "local-search")
# A machine is paid for while a task holds it, or from its first start to its last finish.
Billing = Literal["held", "span"]
BILLING_NAMES: tuple[Billing, ...] = get_args(Billing)

DEFAULT_BILLING: Billing = "held"
DEFAULT_BILLING_UNIT = 3600.0
DEFAULT_TIME_LIMIT = 2.5
DEFAULT_MAX_PLANS = 50

MAX_TASKS = 2000
MAX_EDGES = 20_000
MAX_MACHINES = 200
MAX_PLANS = 200
# The names that tasks need, beside slots. Each one adds to the time of every evaluation.
MAX_RESOURCES = 8
# With the core's limits on workloads and speeds, these keep every cost finite.
MAX_PRICE = 1e12
MIN_BILLING_UNIT = 1e-3
MAX_BILLING_UNIT = 1e9
MIN_TIME_LIMIT = 1e-3
MAX_TARGET = 1e100


@dataclass(frozen=True, slots=True)
class Rental:
    """One machine that may be leased."""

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
        equipment = {
            "slots": self.machine.slots if self.machine.slots > 1 else None,
            "resources": dict(self.machine.resources),
            "labels": list(self.machine.labels),
        }
        return {
            "id": self.machine.id,
            "speed": self.machine.speed,
            "price_per_hour": self.price_per_hour,
            "bandwidth": self.machine.bandwidth,
            **{name: value for name, value in equipment.items() if value},
        }

    def has_room_for(self, task: TaskSpec) -> bool:
        return task.slots <= self.machine.slots and (
            not task.resources or covers(dict(self.machine.resources), task.resources)
        )

    def may_run(self, task: TaskSpec) -> bool:
        """Return whether the task's labels and candidates allow this machine."""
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
    billing: Billing = DEFAULT_BILLING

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

    @property
    def has_baselines(self) -> bool:
        """Whether list schedules on each single type join the front.

        A request without slots, resources or span billing gets its methods' plans alone, since
        its answer must stay the same from one release to the next.
        """
        machines = (rental.machine for rental in self.rentals)
        return self.billing == "span" or any(m.slots > 1 or m.resources for m in machines)

    def checked_dag(self) -> Dag:
        """Return the task graph, or raise InvalidInputError if it cannot be planned."""
        check_size(self.tasks, len(self.rentals))
        if not self.rentals:
            raise InvalidInputError("no_machines", "machines: there are none; give at least one")
        [(machine_id, uses)] = Counter(each.machine.id for each in self.rentals).most_common(1)
        if uses > 1:
            raise InvalidInputError(
                "duplicate_machine",
                f"duplicate machine id {machine_id!r}; give each machine its own id",
            )
        dag = Dag(self.tasks)
        check_placeable(self.tasks, self.rentals)
        return dag


def check_size(tasks: Sequence[TaskSpec], machine_count: int) -> None:
    resources = {name for task in tasks for name, _ in task.resources}
    for name, count, limit in (
        ("tasks", len(tasks), MAX_TASKS),
        ("parents", sum(len(task.parents) for task in tasks), MAX_EDGES),
        ("machines", machine_count, MAX_MACHINES),
        ("resources that tasks need", len(resources), MAX_RESOURCES),
    ):
        if count > limit:
            raise InvalidInputError(
                "plan_too_large",
                f"{name}: there are {count:,} in all, and a plan takes at most {limit:,}",
            )


def check_placeable(tasks: Sequence[TaskSpec], rentals: Sequence[Rental]) -> None:
    """Refuse the first task that fits no machine, and say what the machines lack."""
    fitting = set()
    for task in tasks:
        if task.need not in fitting:
            if not any(each.may_run(task) and each.has_room_for(task) for each in rentals):
                raise _unplaceable(task, rentals)
            fitting.add(task.need)


def _unplaceable(task: TaskSpec, rentals: Sequence[Rental]) -> InvalidInputError:
    if task.slots > 1 and all(rental.machine.slots == 1 for rental in rentals):
        return InvalidInputError(
            "invalid_slots",
            f"task {task.id!r} needs {task.slots} slots, and every machine has one; "
            "give the machines their slots, or leave out the task's",
        )
    allowed = [rental.machine for rental in rentals if rental.may_run(task)]
    if not allowed:
        return InvalidInputError(
            "unplaceable_task",
            f"no machine fits the labels and candidates of task {task.id!r}; "
            "add such a machine or remove them",
        )
    needs = {SLOTS: task.slots, **dict(task.resources)}
    amounts = [{SLOTS: machine.slots, **dict(machine.resources)} for machine in allowed]
    most = {name: max(each.get(name, 0) for each in amounts) for name in needs}
    short = [name for name in needs if most[name] < needs[name]]
    wanted = " and ".join(in_words(name, needs[name]) for name in short or needs)
    machine = "machine" if len(allowed) == len(rentals) else "machine that it may run on"
    lack = " or ".join(f"over {in_words(n, most[n])}" if most[n] else f"any {n!r}" for n in short)
    return InvalidInputError(
        "unplaceable_task",
        f"task {task.id!r} needs {wanted}, and no {machine} has {lack or 'all of that'}; "
        "add a machine that does, or ask for less",
    )
