"""`simulate` and `replay`."""

from __future__ import annotations

import secrets
from contextlib import closing
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raise_cli import options, output
from service.core.errors import InvalidInputError
from simulator_client.traces.trace import REFERENCE_SPEED

if TYPE_CHECKING:
    from service.simulation.scenario import Scenario
    from simulator_client.runs import Run

_DEFAULT_WORKFLOWS = 1000
_DEFAULT_RATE = 9.0


def simulate(
    sources: options.Sources = None,
    machines: options.Machines = "6x4",
    workflows: options.WorkflowCount = None,
    rates: options.Rates = None,
    arrivals: options.Arrivals = None,
    default_runtime: options.DefaultRuntime = None,
    reference_speed: options.ReferenceSpeed = REFERENCE_SPEED,
    seed: options.StreamSeed = None,
    policy: options.Policy = "raise",
    model: options.ModelFolder = None,
    compare: options.Compare = None,
    flowtimes: options.FlowtimesFile = None,
    json: options.Json = False,
) -> None:
    """Run a stream of workflows in process, beside eft and the lower bound."""
    from service.learning.models import Model
    from service.policies.rules import RULES
    from simulator_client.runs import rules_named, run_in_process

    rules = rules_named(compare or [])
    scenario = build_scenario(
        sources, machines, workflows, rates, arrivals, default_runtime, reference_speed, seed
    )
    deciding = RULES.get(policy) or Model.load(model).ensemble()
    with output.progress() as show:
        run = run_in_process(scenario, deciding, rules, show)
    present(run, json, flowtimes)


def replay(
    sources: options.Sources = None,
    url: options.Url = options.DEFAULT_URL,
    pool: Annotated[
        str | None, typer.Option(help="An unused pool to replay in.  [default: a new name]")
    ] = None,
    api_key: options.ApiKey = None,
    speedup: Annotated[
        float | None,
        typer.Option(help="Pace it at this multiple of real time.  [default: no waiting]"),
    ] = None,
    machines: options.Machines = "6x4",
    workflows: options.WorkflowCount = None,
    rates: options.Rates = None,
    arrivals: options.Arrivals = None,
    default_runtime: options.DefaultRuntime = None,
    reference_speed: options.ReferenceSpeed = REFERENCE_SPEED,
    seed: options.StreamSeed = None,
    compare: options.Compare = None,
    flowtimes: options.FlowtimesFile = None,
    json: options.Json = False,
) -> None:
    """Drive a running service over HTTP, and report flowtime and latency."""
    from simulator_client.http_scheduler import PoolClient
    from simulator_client.runs import rules_named, run_over_http

    if speedup is not None and not (isfinite(speedup) and speedup > 0):
        raise InvalidInputError("invalid_speedup", f"--speedup is {speedup}; it must be above 0")
    rules = rules_named(compare or [])
    scenario = build_scenario(
        sources, machines, workflows, rates, arrivals, default_runtime, reference_speed, seed
    )
    client = PoolClient(url, pool or new_pool_name("replay"), api_key)
    with closing(client), output.progress() as show:
        run = run_over_http(scenario, client, rules, show, speedup)
    present(run, json, flowtimes)


def new_pool_name(purpose: str) -> str:
    return f"{purpose}-{secrets.token_hex(4)}"


def build_scenario(
    sources: list[str] | None,
    machines: str,
    workflows: int | None,
    rates: list[float] | None,
    arrivals: Path | None = None,
    default_runtime: float | None = None,
    reference_speed: float = REFERENCE_SPEED,
    seed: int | None = None,
) -> Scenario:
    from service.simulation.scenario import Scenario
    from simulator_client.arrivals import poisson_arrivals
    from simulator_client.machines import load_machines
    from simulator_client.recorded_arrivals import recorded_arrivals
    from simulator_client.sources import DEFAULT_SHAPES, Runtimes, load_workflows

    if arrivals and rates:
        raise InvalidInputError("conflicting_flags", "give --arrivals or --rate, not both")
    pool = load_machines(machines, output.remark)
    runtimes = Runtimes(default_runtime, reference_speed)
    dags = load_workflows(sources or DEFAULT_SHAPES, runtimes, output.remark)
    if arrivals:
        return Scenario(pool, recorded_arrivals(arrivals, dags, seed, output.remark)[:workflows])
    count = workflows or _DEFAULT_WORKFLOWS
    return Scenario(pool, poisson_arrivals(dags, count, rates or [_DEFAULT_RATE], seed))


def present(run: Run, json: bool, flowtimes: Path | None = None) -> None:
    if json:
        output.print_json(run.report)
    else:
        _print_report(run.report)
    if flowtimes:
        run.write_flowtimes(flowtimes)


def _print_report(report: dict[str, Any]) -> None:
    print("{workflows:,} workflows, {tasks:,} tasks, {machines:,} machines".format(**report))
    eft = report["eft_mean_flowtime"]
    # A served rule can differ from the same rule here: over HTTP, tasks come one at a time.
    tested = report["policy"] + (" (served)" if "pool" in report else "")
    means = {
        tested: report["mean_flowtime"],
        **report["rules"],
        "lower bound": report["lower_bound"],
    }
    output.print_table(
        ("policy", "mean flowtime (s)", "over eft's"),
        [
            (name, f"{mean:,.2f}", f"{mean / eft:.3f}" if eft else "-")
            for name, mean in means.items()
        ],
    )
    answers = report["answers_by_policy"].items()
    print("Answered by:", ", ".join(f"{name} {number:,}" for name, number in answers))
    if "pool" in report:
        latency = report["assign_latency_seconds"].items()
        print("/assign latency:", ", ".join(f"{name} {s * 1000:.2f} ms" for name, s in latency))
        print(
            "Pool {pool}: the service's own mean flowtime is {service_mean_flowtime:,.2f} s; "
            "windows learned: {learner_windows}".format(**report),
            flush=True,
        )
