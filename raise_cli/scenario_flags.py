"""The flags that describe a scenario, which `simulate`, `replay` and `bench` share."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from raise_cli import options, output
from service.core.errors import InvalidInputError
from service.simulation.scenario import Asking, Scenario
from simulator_client.files.traces.trace import REFERENCE_SPEED

if TYPE_CHECKING:
    from simulator_client.files.walking import OnError

_DEFAULT_MACHINES = "6x4"
_DEFAULT_WORKFLOWS = 1000
_DEFAULT_RATE = 9.0


@dataclass
class ScenarioFlags:
    sources: options.Sources = None
    machines: Annotated[
        str,
        typer.Option(
            metavar="AxB|FILE",
            help="B machines of each of A speeds, or a YAML, JSON or CSV file of machines.",
        ),
    ] = _DEFAULT_MACHINES
    workflows: Annotated[
        int | None,
        typer.Option(
            "--workflows",
            "-n",
            min=1,
            help="How many workflows arrive.  [default: 1000, or with --site 150]",
        ),
    ] = None
    rates: Annotated[
        list[float] | None,
        typer.Option(
            "--rate",
            help="Workflows an hour. Repeat it for rates that follow each other.  [default: 9]",
        ),
    ] = None
    arrivals: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Real arrival times, in place of --rate.")
    ] = None
    default_runtime: options.DefaultRuntime = None
    reference_speed: options.ReferenceSpeed = REFERENCE_SPEED
    seed: Annotated[
        int | None, typer.Option(min=0, help="Draw another stream than the benchmark's.")
    ] = None
    ask: Annotated[
        Asking | None,
        typer.Option(
            help="How the engine asks for machines.  [default: single, or with --site dispatch]"
        ),
    ] = None
    noise: Annotated[
        float, typer.Option(metavar="SIGMA", help="Real runtimes are off by log-normal noise.")
    ] = 0.0
    hide: Annotated[
        Literal["workloads", "speeds", "both"] | None,
        typer.Option(help="Keep these hints from the scheduler."),
    ] = None
    slow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MACHINE=FACTOR", help="Silently scale a speed: s96-1=0.25. Repeatable."
        ),
    ] = None
    failure_rate: Annotated[float, typer.Option(help="The chance that an attempt fails.")] = 0.0
    site: Annotated[
        Literal["lab", "genomics", "training"] | None,
        typer.Option(help="A generated shared cluster with its pipelines, in place of your own."),
    ] = None
    load: Annotated[
        float | None,
        typer.Option(
            help="In place of --rate: offer this share of the busiest resource's capacity.  "
            "[default: 0.8 with --site]"
        ),
    ] = None
    recorded: Annotated[
        bool | None,
        typer.Option(
            "--recorded/--no-recorded",
            help="Use the cores, memory and GPUs in workflow files, and the owners, priorities and "
            "deadlines in --arrivals.  [default: the first three, and all with --ask dispatch]",
            show_default=False,
        ),
    ] = None
    needs: Annotated[
        list[str] | None,
        typer.Option(
            "--need",
            metavar="TYPE:NAME=AMOUNT,...",
            help="What tasks of a type hold: 'train*:cores=4,memory=24GiB,gpu=1,label=ssd'. "
            "Repeatable.",
        ),
    ] = None
    owners: Annotated[
        list[str] | None,
        typer.Option(
            "--owner",
            metavar="NAME[=WEIGHT]",
            help="Each workflow goes to one of these at random. Repeatable.",
        ),
    ] = None
    urgent: Annotated[
        float, typer.Option(metavar="SHARE", help="This share of the workflows gets a priority.")
    ] = 0.0
    deadlines: Annotated[
        float, typer.Option(metavar="SHARE", help="This share of the workflows gets a deadline.")
    ] = 0.0
    deadline_factor: Annotated[
        float, typer.Option(help="A deadline is this many times the workflow's time alone.")
    ] = 2.0

    @property
    def asking(self) -> Asking:
        return self.ask or ("dispatch" if self.site else "single")

    def scenario(self, on_error: "OnError | None" = None) -> Scenario:
        """Build the scenario. A folder's broken files go to `on_error`, if it is given."""
        from simulator_client.workloads import distortions

        self._check()
        seed = self.seed or 0
        exact = self._of_site(self.site) if self.site else self._of_files(on_error)
        scenario = replace(exact, asking=self.asking, failure_rate=self.failure_rate, seed=seed)
        if self.noise:
            scenario = distortions.with_noise(scenario, self.noise, seed)
        if self.slow:
            scenario = distortions.with_slow_machines(scenario, dict(map(_factor, self.slow)))
        if self.hide in ("workloads", "both"):
            scenario = distortions.without_workloads(scenario)
        if self.hide in ("speeds", "both"):
            scenario = distortions.without_speeds(scenario)
        scenario = self._with_terms(scenario)
        options.warn_of_default_speed(self.reference_speed, self.machines)
        return scenario

    def _check(self) -> None:
        if not 0 <= self.failure_rate <= 0.9:
            raise InvalidInputError("invalid_failure_rate", "--failure-rate must be from 0 to 0.9")
        for flag, value, least, most in (
            ("--urgent", self.urgent, 0, 1),
            ("--deadlines", self.deadlines, 0, 1),
            ("--deadline-factor", self.deadline_factor, 0.01, 1e6),
            ("--load", 1 if self.load is None else self.load, 0.001, 1000),
        ):
            if not least <= value <= most:
                raise InvalidInputError(
                    "invalid_flag", f"{flag} is {value:g}; give {least:g} to {most:,.0f}"
                )
        paces = {"--arrivals": self.arrivals, "--rate": self.rates, "--load": self.load}
        if len(given := [flag for flag in paces if paces[flag]]) > 1:
            raise InvalidInputError("conflicting_flags", f"give {given[0]} or {given[1]}, not both")
        has_own = self.sources or self.needs or self.machines != _DEFAULT_MACHINES
        if self.site and (has_own or self.arrivals or self.rates):
            raise InvalidInputError(
                "conflicting_flags",
                "--site has its own machines, workflows and needs, and takes --load for their pace",
            )

    def _of_site(self, name: str) -> Scenario:
        from simulator_client.workloads.shared_nodes import RUNS, SITES, URGENT_LOAD, shared_nodes

        load, runs = self.load or URGENT_LOAD, self.workflows or RUNS
        return shared_nodes(self.seed or 0, load, SITES[name], runs)

    def _of_files(self, on_error: "OnError | None") -> Scenario:
        from simulator_client.workloads import needs
        from simulator_client.workloads.arrivals import poisson_arrivals
        from simulator_client.workloads.load import seconds_of_capacity
        from simulator_client.workloads.recorded_arrivals import recorded_arrivals
        from simulator_client.workloads.sources import DEFAULT_SHAPES, Runtimes, load_with_machines

        by_type = [needs.TypeNeed.parse(text) for text in self.needs or ()]
        as_recorded = self.asking == "dispatch" if self.recorded is None else self.recorded
        dags, machines = load_with_machines(
            self.sources or DEFAULT_SHAPES,
            self.machines,
            Runtimes(self.default_runtime, self.reference_speed),
            output.remark,
            with_needs=self.recorded is not False,
            check_equipment=as_recorded or bool(by_type),
            on_error=on_error,
        )
        dags = needs.with_type_needs(dags, by_type) if by_type else dags
        needs.require_a_machine_for_each(dags, machines)
        if self.arrivals:
            recorded = recorded_arrivals(self.arrivals, dags, self.seed, output.remark, as_recorded)
            return Scenario(machines, recorded[: self.workflows])
        count, rates = self.workflows or _DEFAULT_WORKFLOWS, self.rates or [_DEFAULT_RATE]
        if self.load:
            if not (seconds := seconds_of_capacity([dag for _, dag in dags], machines)):
                raise InvalidInputError("invalid_flag", "no task takes any time; give --rate")
            rates = [3600 * self.load / seconds]
        return Scenario(machines, poisson_arrivals(dags, count, rates, self.seed))

    def _with_terms(self, scenario: Scenario) -> Scenario:
        from simulator_client.workloads import terms

        if self.owners:
            scenario = terms.with_owners(scenario, dict(map(_weight, self.owners)), scenario.seed)
        count = len(scenario.arrivals)
        urgent, dated = terms.drawn_apart(count, self.urgent, self.deadlines, scenario.seed)
        scenario = terms.with_priority(scenario, urgent)
        scenario = terms.with_deadlines(scenario, dated, self.deadline_factor)
        has_terms = any(a.owner or a.priority or a.deadline is not None for a in scenario.arrivals)
        if has_terms and self.asking == "inline":
            raise InvalidInputError(
                "conflicting_flags",
                "--ask inline sends no workflow, and so no owner, priority or deadline; "
                "use --ask dispatch",
            )
        if has_terms and self.asking == "single":
            output.remark(
                "With --ask single each task is queued as it comes, whatever its owner, priority "
                "or deadline. Try --ask dispatch."
            )
        return scenario


def takes_scenario_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each field of `ScenarioFlags`, gathered in its first argument."""

    @wraps(command)
    def with_flags(**arguments: Any) -> None:
        shared = {field.name: arguments.pop(field.name) for field in fields(ScenarioFlags)}
        command(ScenarioFlags(**shared), **arguments)

    _, *own = inspect.signature(command).parameters.values()
    parameters = [*inspect.signature(ScenarioFlags).parameters.values(), *own]
    with_flags.__dict__["__signature__"] = inspect.Signature(parameters)
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def _weight(text: str) -> tuple[str, float]:
    name, _, weight = text.rpartition("=") if "=" in text else (text, "", "1")
    with suppress(ValueError):
        if name and 1e-6 <= float(weight) <= 1e6:
            return name, float(weight)
    raise InvalidInputError(
        "invalid_flag", f"cannot read --owner {text!r}; write NAME, or NAME=WEIGHT above 0"
    )


def _factor(text: str) -> tuple[str, float]:
    machine_id, _, factor = text.rpartition("=")
    try:
        return machine_id, float(factor)
    except ValueError:
        raise InvalidInputError(
            "invalid_speed", f"cannot read --slow {text!r}; write MACHINE=FACTOR, as in s96-1=0.25"
        ) from None
