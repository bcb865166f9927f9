"""The flags that describe a scenario, which `simulate`, `replay` and `bench` share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from raise_cli import options, output
from service.core.errors import InvalidInputError
from service.simulation.scenario import Asking, Scenario
from simulator_client.files.traces.trace import REFERENCE_SPEED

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
    ] = "6x4"
    workflows: Annotated[
        int | None,
        typer.Option(
            "--workflows", "-n", min=1, help="How many workflows arrive.  [default: 1000]"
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
    ask: Annotated[Asking, typer.Option(help="How the engine asks for machines.")] = "single"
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

    def scenario(self) -> Scenario:
        from simulator_client.workloads import distortions

        if not 0 <= self.failure_rate <= 0.9:
            raise InvalidInputError("invalid_failure_rate", "--failure-rate must be from 0 to 0.9")
        seed = self.seed or 0
        scenario = replace(
            self._exact(), asking=self.ask, failure_rate=self.failure_rate, seed=seed
        )
        if self.noise:
            scenario = distortions.with_noise(scenario, self.noise, seed)
        if self.slow:
            scenario = distortions.with_slow_machines(scenario, dict(map(_factor, self.slow)))
        if self.hide in ("workloads", "both"):
            scenario = distortions.without_workloads(scenario)
        if self.hide in ("speeds", "both"):
            scenario = distortions.without_speeds(scenario)
        return scenario

    def _exact(self) -> Scenario:
        from simulator_client.files.machines import load_machines
        from simulator_client.workloads.arrivals import poisson_arrivals
        from simulator_client.workloads.recorded_arrivals import recorded_arrivals
        from simulator_client.workloads.sources import DEFAULT_SHAPES, Runtimes, load_workflows

        if self.arrivals and self.rates:
            raise InvalidInputError("conflicting_flags", "give --arrivals or --rate, not both")
        machines = load_machines(self.machines, output.remark)
        dags = load_workflows(
            self.sources or DEFAULT_SHAPES,
            Runtimes(self.default_runtime, self.reference_speed),
            output.remark,
            with_inputs=any(machine.bandwidth for machine in machines),
        )
        if self.arrivals:
            recorded = recorded_arrivals(self.arrivals, dags, self.seed, output.remark)
            return Scenario(machines, recorded[: self.workflows])
        count, rates = self.workflows or _DEFAULT_WORKFLOWS, self.rates or [_DEFAULT_RATE]
        return Scenario(machines, poisson_arrivals(dags, count, rates, self.seed))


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


def _factor(text: str) -> tuple[str, float]:
    machine_id, _, factor = text.rpartition("=")
    try:
        return machine_id, float(factor)
    except ValueError:
        raise InvalidInputError(
            "invalid_speed", f"cannot read --slow {text!r}; write MACHINE=FACTOR, as in s96-1=0.25"
        ) from None
