"""The `bench` command."""

import json as json_text
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from raise_cli import options, output, workers
from raise_cli.scenario_flags import ScenarioFlags, takes_scenario_flags
from service.core.errors import InvalidInputError

_RESULTS_FORMAT = 1


@takes_scenario_flags
def bench(
    flags: ScenarioFlags,
    suite_names: Annotated[
        list[str] | None,
        typer.Option(
            "--suite",
            metavar="SUITE",
            help="dispatch, shared, structure, recorded, paper, loaded, held-out, baselines, "
            "ablations, learning, "
            "forecast, models, clusters, reference, dask-plugin, snakemake, airflow, "
            "histories, prediction, long-histories, planning, planning-latency, speed, throughput, "
            "scaling, release, console, isolation, readers, soak, memory, takeover, failover or "
            "backups. "
            "Repeatable. Without any, the scenario that the other flags describe.",
        ),
    ] = None,
    files: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="A folder with the suites' public workflow files.  [default: generated shapes]",
        ),
    ] = None,
    only: Annotated[
        str, typer.Option(metavar="TEXT", help="Run only the cases with this in their names.")
    ] = "",
    policies: Annotated[
        list[str] | None,
        typer.Option(
            "--policy",
            metavar="POLICY[:CHANGE,...]",
            help="In place of the suite's own, as in raise:architecture.members=1. Repeatable.",
        ),
    ] = None,
    model: options.ModelFolder = None,
    learning_budget: Annotated[
        int | None,
        typer.Option(min=1, metavar="DECISIONS", help="For each run of the learning suite."),
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(min=0.01, help="The least that a soak lasts on each store.  [default: 60]"),
    ] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Another checkout, to compare with.")
    ] = None,
    out: Annotated[
        Path, typer.Option(help="Gets results.json and report.html. The same command resumes.")
    ] = Path("raise-bench"),
    local_workers: options.Workers = None,
    dask: options.Dask = None,
    json: output.Json = False,
) -> None:
    """Compare policies with eft, on the suites or on your own workflows and machines."""
    workers.require_extra()
    from model_store import write_atomically
    from simulator_client.bench import report, runner, tables
    from simulator_client.bench.frame import Options

    given = {
        "--files": files,
        "-n": flags.workflows,
        "--seed": flags.seed,
        "--model": model,
        "--policy": policies,
        "--learning-budget": learning_budget,
        "--minutes": minutes,
        "--against": against,
    }
    runner.check_flags(suite_names or [], [flag for flag in given if given[flag] is not None])
    if suite_names and replace(flags, workflows=None, seed=None) != ScenarioFlags():
        raise InvalidInputError(
            "conflicting_flags",
            "a suite has its own workflows and machines; leave out --suite to run your own",
        )
    chosen = Options(
        files=files,
        workflows=flags.workflows,
        seed=flags.seed,
        policies=policies or (),
        model=model,
        learning_budget=learning_budget,
        minutes=minutes,
        against=against,
        workers=local_workers,
        out=out,
        start_workers=partial(workers.dask_executor, dask, local_workers),
        progress=output.progress,
        remark=output.remark,
    )
    broken: list[dict[str, str]] = []

    def leave_out(path: Path, error: InvalidInputError) -> None:
        output.remark(f"left out: {error.detail}")
        broken.append({"file": str(path), "problem": error.detail.removeprefix(f"{path}: ")})

    results = {
        "format_version": _RESULTS_FORMAT,
        "command": options.command_line(),
        "release": version("raise-scheduler"),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        **runner.run(suite_names or flags.scenario(leave_out), only, chosen),
        "broken_files": broken,
    }
    write_atomically(out / "results.json", json_text.dumps(results, indent=1).encode())
    write_atomically(out / "report.html", report.render(results).encode(errors="replace"))
    if json:
        output.print_json(results)
    else:
        if results["suites"] or results["learning"]:
            print("Mean flowtime over eft's, with 95% intervals:")
        for table in tables.main_tables(results):
            output.print_table(*table)
    output.remark(f"The report is {out / 'report.html'}")
    # The speed suite's targets are aims. The other suites' are limits.
    if any(f["met"] is False for each in results["measurements"].values() for f in each["figures"]):
        raise typer.Exit(1)
