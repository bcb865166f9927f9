"""`demo`."""

import signal
import threading
from contextlib import closing, suppress
from typing import Annotated

import typer

from raise_cli import options, output
from raise_cli.scenario_flags import ScenarioFlags
from raise_cli.scenarios import new_pool_name, present
from simulator_client.replay.local_service import temporary_service

_RATE_PER_HOUR = 36.0
_STREAM_SEED = 1


def demo(
    workflows: Annotated[
        int, typer.Option("--workflows", "-n", min=1, help="How many workflows arrive.")
    ] = 300,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 0,
    keep: Annotated[bool, typer.Option("--keep", help="Stay up afterwards, until Ctrl-C.")] = False,
    json: options.Json = False,
) -> None:
    """Start a service, replay generated workflows against it over HTTP, and print the result."""
    from service.policies.rules import RULES
    from simulator_client.replay.pool_client import PoolClient
    from simulator_client.replay.runs import run_over_http

    scenario = ScenarioFlags(
        workflows=workflows, rates=[_RATE_PER_HOUR], seed=_STREAM_SEED
    ).scenario()
    # So that the folder is removed on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A learner needs PyTorch, and would make the decisions depend on how fast it runs.
    flags = [] if keep else ["--learner", "off"]
    with temporary_service(port, flags) as (url, _, _):
        output.remark(f"The service is up at {url}")
        client = PoolClient(url, new_pool_name("demo"))
        with closing(client), output.progress() as show:
            run = run_over_http(scenario, client, list(RULES.values()), show)
        present(run, json)
        if keep:
            output.remark(f"See {url}/?pool={client.pool} and {url}/docs. Ctrl-C ends it.")
            with suppress(KeyboardInterrupt):
                threading.Event().wait()
