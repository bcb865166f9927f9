"""`bench`."""

import json as json_text
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from raise_cli import options, output, workers
from raise_cli.scenario_flags import ScenarioFlags, takes_scenario_flags
from service.core.errors import InvalidInputError

if TYPE_CHECKING:
    from simulator_client.bench.flowtime.learning import Experiment
    from simulator_client.bench.flowtime.scenarios import Suite

_RESULTS_FORMAT = 1


@takes_scenario_flags
def bench(
    flags: ScenarioFlags,
    suite_names: Annotated[
        list[str] | None,
        typer.Option(
            "--suite",
            metavar="SUITE",
            help="paper, loaded, held-out, baselines, ablations, learning, speed or scaling. "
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
    out: Annotated[
        Path, typer.Option(help="Gets results.json and report.html. The same command resumes.")
    ] = Path("raise-bench"),
    local_workers: options.Workers = None,
    dask: options.Dask = None,
    json: options.Json = False,
) -> None:
    """Compare policies with eft, on the suites or on your own workflows and machines."""
    workers.require_extra()
    if suite_names == ["speed"] and (files or policies or model or flags != ScenarioFlags()):
        raise InvalidInputError(
            "conflicting_flags",
            "the speed suite has its own workloads and the shipped model; give only --only",
        )
    from model_store import write_atomically
    from service.models.loading import Model
    from simulator_client.bench import report, tables
    from simulator_client.bench.flowtime import learning as learning_suite
    from simulator_client.bench.flowtime.close_up import close_up
    from simulator_client.bench.flowtime.comparison import compare
    from simulator_client.bench.flowtime.entrants import Entrant, learning_model, model_folders
    from simulator_client.bench.speed import scaling
    from simulator_client.bench.speed.suite import measure
    from simulator_client.bench.speed.workloads import Sizes, Workloads

    suites, experiments, speed_parts = _chosen(
        flags, suite_names or [], files, only, learning_budget
    )
    labels = [list(dict.fromkeys(["eft", *(policies or suite.policies)])) for suite in suites]
    folders = model_folders(policies or ["raise"], model)
    entrants = {label: Entrant.named(label, folders) for each in labels for label in each}
    learners = {
        label: learning_model(label, folders) for label in policies or ["raise"] if experiments
    }
    results: dict[str, Any] = {
        "format_version": _RESULTS_FORMAT,
        "command": options.command_line(),
        "release": version("raise-scheduler"),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "stand_ins": bool(suite_names and not files and (suites or experiments)),
        **{"suites": [], "learning": [], "close_up": None, "speed": None},
    }
    kept = out / "runs"
    kept.mkdir(parents=True, exist_ok=True)
    if suites or experiments:
        with workers.dask_executor(dask, local_workers) as executor, output.progress() as show:
            results["suites"] = [
                compare(suite, [entrants[label] for label in its_labels], kept, executor, show)
                for suite, its_labels in zip(suites, labels, strict=True)
            ]
            results["learning"] = learning_suite.run_experiments(
                experiments, learners, kept, executor, show
            )
    if suites:
        cases = suites[0].cases
        results["close_up"] = close_up(cases[len(cases) // 2], list(entrants.values()))
    if speed_parts:
        # Last, once the workers have gone and the machine is quiet.
        results["speed"] = measure(speed_parts, Workloads(Model.load(), Sizes()), output.remark)
    if "scaling" in (suite_names or ()):
        chosen = [case for name, case in scaling.cases().items() if only in name]
        results["scaling"] = {"figures": [figure.plain() for case in chosen for figure in case]}

    write_atomically(out / "results.json", json_text.dumps(results, indent=1).encode())
    write_atomically(out / "report.html", report.render(results).encode(errors="replace"))
    if json:
        output.print_json(results)
    else:
        if suites or experiments:
            print("Mean flowtime over eft's, with 95% intervals:")
        for table in tables.main_tables(results):
            output.print_table(*table)
    output.remark(f"The report is {out / 'report.html'}")


def _chosen(
    flags: ScenarioFlags, names: list[str], files: Path | None, only: str, budget: int | None
) -> tuple[list["Suite"], list["Experiment"], list[str]]:
    from simulator_client.bench.flowtime import learning as learning_suite
    from simulator_client.bench.flowtime.scenarios import Inputs, SuiteName, build_suite, own_suite
    from simulator_client.bench.speed import scaling
    from simulator_client.bench.speed.suite import PARTS

    known: dict[str, SuiteName] = {name: name for name in get_args(SuiteName)}
    for name in set(names) - set(known):
        raise InvalidInputError(
            "unknown_suite", f"no suite {name!r}; there are: {', '.join(known)}"
        )
    if names and replace(flags, workflows=None, seed=None) != ScenarioFlags():
        raise InvalidInputError(
            "conflicting_flags",
            "a suite has its own workflows and machines, and takes only -n and --seed; "
            "leave out --suite to run your own",
        )
    if (files and not names) or (budget and "learning" not in names):
        needs = "--learning-budget needs --suite learning" if budget else "--files needs --suite"
        raise InvalidInputError("conflicting_flags", needs)

    inputs = Inputs(files, flags.workflows, flags.seed, output.remark)
    suites = [
        build_suite(known[name], inputs)
        for name in dict.fromkeys(names)
        if name not in ("learning", "speed", "scaling")
    ]
    experiments = learning_suite.experiments(inputs, budget) if "learning" in names else []
    if not names:
        suites = [own_suite(flags.scenario())]
    titles = [case.name for suite in suites for case in suite.cases] + [e.name for e in experiments]
    parts = [*PARTS] if "speed" in names else []
    titles += [*parts, *(scaling.cases() if "scaling" in names else ())]
    if not any(only in title for title in titles):
        listed = "; ".join(dict.fromkeys(titles))
        raise InvalidInputError("unknown_case", f"no case has {only!r} in its name: {listed}")
    suites = [s._replace(cases=[case for case in s.cases if only in case.name]) for s in suites]
    return (
        [s for s in suites if s.cases],
        [e for e in experiments if only in e.name],
        [part for part in parts if only in part],
    )
