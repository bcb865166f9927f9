"""`simulate` and `replay`."""

import secrets
from contextlib import closing
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raise_cli import options, output
from raise_cli.scenario_flags import ScenarioFlags, takes_scenario_flags
from service.core.errors import InvalidInputError

if TYPE_CHECKING:
    from simulator_client.replay.runs import Run


@takes_scenario_flags
def simulate(
    flags: ScenarioFlags,
    policy: options.Policy = "raise",
    model: options.ModelFolder = None,
    changes: options.Changes = None,
    compare: options.Compare = None,
    flowtimes: options.FlowtimesFile = None,
    json: options.Json = False,
) -> None:
    """Run a stream of workflows in process, beside eft and the lower bound."""
    from service.models.loading import load_policy
    from simulator_client.replay.runs import rivals_named, run_in_process

    rivals = rivals_named(compare or [])
    scenario = flags.scenario()
    deciding = load_policy(policy, model, changes or ())
    with output.progress() as show:
        run = run_in_process(scenario, deciding, rivals, show)
    present(run, json, flowtimes)


@takes_scenario_flags
def replay(
    flags: ScenarioFlags,
    url: options.Url = options.DEFAULT_URL,
    pool: Annotated[
        str | None, typer.Option(help="An unused pool to replay in.  [default: a new name]")
    ] = None,
    api_key: options.ApiKey = None,
    speedup: Annotated[
        float | None,
        typer.Option(help="Pace it at this multiple of real time.  [default: no waiting]"),
    ] = None,
    compare: options.Compare = None,
    flowtimes: options.FlowtimesFile = None,
    json: options.Json = False,
) -> None:
    """Drive a running service over HTTP, and report flowtime and latency."""
    from simulator_client.replay.pool_client import PoolClient
    from simulator_client.replay.runs import rivals_named, run_over_http

    if speedup is not None and not (isfinite(speedup) and speedup > 0):
        raise InvalidInputError("invalid_speedup", f"--speedup is {speedup}; it must be above 0")
    rivals = rivals_named(compare or [])
    scenario = flags.scenario()
    client = PoolClient(url, pool or new_pool_name("replay"), api_key)
    with closing(client), output.progress() as show:
        run = run_over_http(scenario, client, rivals, show, speedup)
    present(run, json, flowtimes)


def new_pool_name(purpose: str) -> str:
    return f"{purpose}-{secrets.token_hex(4)}"


def present(run: "Run", json: bool, flowtimes: Path | None = None) -> None:
    if json:
        output.print_json(run.report)
    else:
        _print_report(run.report)
    if flowtimes:
        run.write_flowtimes(flowtimes)


def _print_report(report: dict[str, Any]) -> None:
    print("{workflows:,} workflows, {tasks:,} tasks, {machines:,} machines".format(**report))
    eft = report["eft_mean_flowtime"]
    # The policies beside it are always run in process, and asked one task at a time.
    how = ["served"] * ("pool" in report) + [report["asking"]] * (report["asking"] != "single")
    tested = report["policy"] + (f" ({', '.join(how)})" if how else "")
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
