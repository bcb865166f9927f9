"""The `plan` command."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from raise_cli import options, output
from service.core.errors import InvalidInputError
from service.planning.request import (
    BILLING_NAMES,
    DEFAULT_BILLING,
    DEFAULT_BILLING_UNIT,
    DEFAULT_MAX_PLANS,
    DEFAULT_METHODS,
    DEFAULT_TIME_LIMIT,
    MAX_MACHINES,
    MAX_PLANS,
    METHOD_NAMES,
    NETWORK_NAMES,
    PlanRequest,
    Rental,
)
from simulator_client.files.traces.trace import REFERENCE_SPEED

if TYPE_CHECKING:
    from service.planning.answer import Plan, PlanAnswer
    from service.planning.planner import Planner

_TYPES_SHOWN = 6
_Name = TypeVar("_Name", bound=str)


def plan(
    source: Annotated[
        str,
        typer.Argument(metavar="WORKFLOW", help="A workflow file, or a shape such as montage:50."),
    ],
    machines: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A cloud's price list, or machines with a speed and a price_per_hour.  "
            "[default: six EC2 types]",
        ),
    ] = None,
    instances: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_MACHINES,
            help="How many of each type may be leased, where no count says.  "
            "[default: 4, or 1 with a machines file that is no price list]",
        ),
    ] = None,
    billing: Annotated[
        str,
        typer.Option(
            metavar="held|span",
            help="Pay for a machine while a task holds it, or as in a cloud, from its first "
            "task's start to its last task's finish.",
        ),
    ] = DEFAULT_BILLING,
    billing_unit: Annotated[
        float, typer.Option(metavar="SECONDS", help="Leases are rounded up to a multiple of this.")
    ] = DEFAULT_BILLING_UNIT,
    deadline: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Choose the cheapest plan within it.")
    ] = None,
    budget: Annotated[
        float | None, typer.Option(metavar="MONEY", help="Choose the fastest plan within it.")
    ] = None,
    methods: Annotated[
        list[str] | None,
        typer.Option(
            "--method",
            metavar="METHOD",
            help=f"{', '.join(METHOD_NAMES)}. Repeatable.  [default: {', '.join(DEFAULT_METHODS)}]",
        ),
    ] = None,
    time_limit: Annotated[
        float, typer.Option(metavar="SECONDS", help="For the search. The methods share it.")
    ] = DEFAULT_TIME_LIMIT,
    max_evaluations: Annotated[
        int | None, typer.Option(min=1, help="Schedules that each method may score.")
    ] = None,
    max_plans: Annotated[
        int, typer.Option(min=1, max=MAX_PLANS, help="A longer front is thinned to this many.")
    ] = DEFAULT_MAX_PLANS,
    model: Annotated[
        Path | None, typer.Option(help="A folder that `train` wrote for tfp-rl or rl-np.")
    ] = None,
    draw: Annotated[
        Path | None,
        typer.Option(
            metavar="IMAGE", help="Draw the front and a Gantt chart to a .png, .svg or .pdf."
        ),
    ] = None,
    default_runtime: options.DefaultRuntime = None,
    reference_speed: options.ReferenceSpeed = REFERENCE_SPEED,
    seed: Annotated[int, typer.Option(min=0, help="Decides all that is random.")] = 0,
    json: output.Json = False,
) -> None:
    """Find the trade-offs between makespan and cost for a workflow on rented machines."""
    from raise_cli import plan_machines
    from simulator_client.files.histories import snakemake
    from simulator_client.pictures import plan_drawing
    from simulator_client.workloads.sources import Runtimes

    if Path(source).is_dir() and not snakemake.workdir_of(Path(source)):
        raise InvalidInputError("one_workflow", f"{source} is a folder; plan takes one workflow")
    if draw:
        plan_drawing.check_can_draw(draw)
    runtimes = Runtimes(default_runtime, reference_speed)
    request = PlanRequest(
        tasks=(),
        rentals=(),
        billing=_one_of(BILLING_NAMES, billing, "billing"),
        billing_unit=billing_unit,
        methods=tuple(_one_of(METHOD_NAMES, name, "method") for name in methods or DEFAULT_METHODS),
        time_limit=time_limit,
        max_evaluations=max_evaluations,
        max_plans=max_plans,
        deadline=deadline,
        budget=budget,
        seed=seed,
    )
    (name, dag), rentals = plan_machines.load(
        source, runtimes, machines, instances, billing_unit, request.billing
    )
    request = replace(request, tasks=dag.specs, rentals=tuple(rentals))
    request.checked_dag()
    planner = _planner(request, model)
    output.remark(
        f"Planning {len(dag):,} tasks on {len(rentals)} machines for up to {time_limit:g} s"
    )
    answer = planner.plan(request)

    if json:
        output.print_json({**answer.model_dump(), "machines": [each.as_json() for each in rentals]})
    else:
        _print(answer, rentals)
    if draw:
        plan_drawing.draw_plans(request, answer, name, draw)


def _one_of(names: tuple[_Name, ...], given: str, flag: str) -> _Name:
    for name in names:
        if name == given.lower():
            return name
    raise InvalidInputError(
        f"unknown_{flag}", f"--{flag} {given!r} is unknown; use one of {', '.join(names)}"
    )


def _planner(request: PlanRequest, model: Path | None) -> "Planner":
    from service.planning.planner import Planner
    from service.planning.tfp_rl.rollouts import NetworkMethod

    if model is None:
        return Planner()
    networks = [name for name in NETWORK_NAMES if name in request.methods]
    if len(networks) != 1:
        raise InvalidInputError(
            "conflicting_flags", "--model needs exactly one of tfp-rl and rl-np among the methods"
        )
    return Planner({networks[0]: NetworkMethod.load(networks[0], model)})


def _print(answer: "PlanAnswer", rentals: list[Rental]) -> None:
    choice, types = answer.choice, _machine_types(rentals)
    rows = []
    for index, each in enumerate(answer.plans):
        label = f"{index} *" if choice and index == choice.index else str(index)
        fleet = _describe_fleet(each, types)
        rows.append((label, f"{each.makespan:,.2f}", f"{each.cost:,.6g}", each.method, fleet))
    output.print_table(("plan", "makespan (s)", "cost", "method", "machines"), rows)
    if choice is None:
        return
    chosen = answer.plans[choice.index]
    result = (
        f"plan {choice.index}, which takes {chosen.makespan:,.2f} s and costs {chosen.cost:,.6g}"
    )
    if choice.met:
        print(f"Chosen: {result}.")
    else:
        over = {"s over the deadline": choice.over_deadline, "over the budget": choice.over_budget}
        misses = [f"{amount:,.6g} {words}" for words, amount in over.items() if amount]
        print(f"No plan found fits. The closest is {result}: {' and '.join(misses)}.")


def _machine_types(rentals: list[Rental]) -> dict[str, str]:
    """Return each machine's type: `big` for `big-1` and `big-2`, if all of that name are alike."""
    types = {rental.machine.id: rental.machine.id for rental in rentals}
    families: dict[str, list[Rental]] = {}
    for rental in rentals:
        families.setdefault(rental.machine.id.rpartition("-")[0], []).append(rental)
    for stem, family in families.items():
        kinds = {
            (each.price_per_hour, each.machine.speed, each.machine.slots, each.machine.resources)
            for each in family
        }
        if stem and len(family) > 1 and len(kinds) == 1:
            types |= {each.machine.id: stem for each in family}
    return types


def _describe_fleet(chosen: "Plan", types: dict[str, str]) -> str:
    used = {assignment.machine_id for assignment in chosen.assignments}
    counts = Counter(kind for machine_id, kind in types.items() if machine_id in used)
    parts = [f"{count} {kind}" for kind, count in counts.items()]
    return ", ".join(parts) if len(parts) <= _TYPES_SHOWN else f"{len(used)} machines"
