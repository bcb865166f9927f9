"""The commands that run a scenario: `simulate`, `replay` and `demo`."""

import secrets
import signal
import threading
from contextlib import closing, suppress
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raise_cli import options, output, remote
from raise_cli.run_report import print_report
from raise_cli.scenario_flags import ScenarioFlags, takes_scenario_flags
from service.core.errors import InvalidInputError

if TYPE_CHECKING:
    from simulator_client.replay.runs import Run

_SHARED_DEMO = ScenarioFlags(site="lab", workflows=60, urgent=0.1, deadlines=0.2)
_PAPER_DEMO = ScenarioFlags(workflows=300, rates=[36.0], seed=1)


@takes_scenario_flags
def simulate(
    flags: ScenarioFlags,
    policy: options.Policy = "raise",
    model: options.ModelFolder = None,
    changes: options.Changes = None,
    compare: options.Compare = None,
    flowtimes: options.FlowtimesFile = None,
    json: output.Json = False,
) -> None:
    """Run a stream of workflows in process, beside eft and the lower bound."""
    from service.models.loading import load_policy
    from simulator_client.replay.runs import rivals_named, run_in_process

    rivals = rivals_named(compare or [], flags.asking)
    scenario = flags.scenario()
    deciding = load_policy(policy, model, changes or ())
    with output.progress() as show:
        run = run_in_process(scenario, deciding, rivals, show)
    _print_run(run, json, flowtimes)


@takes_scenario_flags
def replay(
    flags: ScenarioFlags,
    url: remote.Url = remote.DEFAULT_URL,
    pool: Annotated[
        str | None, typer.Option(help="An unused pool to replay in.  [default: a new name]")
    ] = None,
    api_key: remote.ApiKey = None,
    speedup: Annotated[
        float | None,
        typer.Option(help="Pace it at this multiple of real time.  [default: no waiting]"),
    ] = None,
    compare: options.Compare = None,
    flowtimes: options.FlowtimesFile = None,
    json: output.Json = False,
) -> None:
    """Drive a running service over HTTP, and report flowtime and latency."""
    from simulator_client.replay.pool_client import PoolClient
    from simulator_client.replay.runs import rivals_named, run_over_http

    if speedup is not None and not (isfinite(speedup) and speedup > 0):
        raise InvalidInputError("invalid_speedup", f"--speedup is {speedup}; it must be above 0")
    rivals = rivals_named(compare or [], flags.asking)
    scenario = flags.scenario()
    client = PoolClient(url, pool or _new_pool_name("replay"), api_key)
    with closing(client), output.progress() as show:
        run = run_over_http(scenario, client, rivals, show, speedup)
    _print_run(run, json, flowtimes)


def demo(
    workflows: Annotated[
        int | None,
        typer.Option(
            "--workflows",
            "-n",
            min=1,
            help="How many workflows arrive.  [default: 60, or with --paper 300]",
        ),
    ] = None,
    paper: Annotated[
        bool,
        typer.Option("--paper", help="Show the learned policy on the paper's cluster, by /assign."),
    ] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 0,
    keep: Annotated[bool, typer.Option("--keep", help="Stay up afterwards, until Ctrl-C.")] = False,
    json: output.Json = False,
) -> None:
    """Start a service, replay a shared cluster's workflows against it, and print the result."""
    from service.policies.rules import RULES
    from simulator_client.replay.local_service import temporary_service
    from simulator_client.replay.pool_client import PoolClient
    from simulator_client.replay.runs import rivals_named, run_over_http

    flags = _PAPER_DEMO if paper else _SHARED_DEMO
    scenario = replace(flags, workflows=workflows or flags.workflows).scenario()
    rivals = rivals_named(list(RULES), flags.asking)
    # SIGTERM must unwind as Ctrl-C does, so that the service's folder is removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A learner needs PyTorch, and would make the decisions depend on how fast it runs.
    with temporary_service(port, [] if keep else ["--learner", "off"]) as (url, _, _):
        output.remark(f"The service is up at {url}")
        client = PoolClient(url, _new_pool_name("demo"))
        with closing(client), output.progress() as show:
            run = run_over_http(scenario, client, rivals, show)
        _print_run(run, json)
        if keep:
            output.remark(f"See {url}/?pool={client.pool} and {url}/docs. Ctrl-C ends it.")
            with suppress(KeyboardInterrupt):
                threading.Event().wait()


def _new_pool_name(purpose: str) -> str:
    return f"{purpose}-{secrets.token_hex(4)}"


def _print_run(run: "Run", json: bool, flowtimes: Path | None = None) -> None:
    if json:
        output.print_json(run.report)
    else:
        print_report(run.report)
    if flowtimes:
        run.write_flowtimes(flowtimes)
