"""The reference suite: the simulator's flowtimes under the rules, against published ones."""

import csv
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from service.core.errors import InvalidInputError
from service.policies.rules import EFT, RULES
from service.simulation.in_process import simulate
from service.simulation.scenario import Scenario
from simulator_client.bench.figures import Figure
from simulator_client.bench.flowtime.scenarios import PAPER_WORKFLOWS, papers_workflows
from simulator_client.bench.frame import Cases, Options, Result, find_file, fingerprint
from simulator_client.files.machines import load_machines
from simulator_client.workloads.arrivals import poisson_arrivals

# Each rule's column of scenarios.csv, and the difference allowed, in percent.
_COLUMNS = {
    "eft": ("eft", 0.1),
    "heft": ("published_heft", 1),
    "peft": ("published_peft", 1),
    "est": ("published_est", 1),
}


def cases(options: Options) -> Cases:
    if not (folder := options.files):
        raise InvalidInputError(
            "missing_file",
            "the reference suite needs --files FOLDER, with the workflows and reference figures",
        )
    rows = read_rows(folder, "scenarios.csv")
    return {
        "each flowtime": _each_flowtime(folder, read_rows(folder, "eft_6x4_200.csv")),
        **{f"rule {rule}": _means(rule, rows, folder, options) for rule in _COLUMNS},
    }


def scenario(folder: Path, machines: str, rates: str, count: int) -> Scenario:
    dags = papers_workflows(Options(files=folder))
    arrivals = poisson_arrivals(dags, count, [float(rate) for rate in rates.split()])
    return Scenario(load_machines(machines, print), arrivals)


def read_rows(folder: Path, name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(find_file(folder, name).read_text().splitlines()))


def _each_flowtime(folder: Path, rows: list[dict[str, str]]) -> Iterator[Figure]:
    found = simulate(scenario(folder, "6x4", "9", len(rows)), EFT).flowtimes
    errors = (abs((a or 0) - float(row["flowtime"])) for a, row in zip(found, rows, strict=True))
    yield Figure(f"largest difference in {len(rows)} flowtimes", max(errors), "s", target=1e-9)


def _means(
    rule: str, rows: list[dict[str, str]], folder: Path, options: Options
) -> Iterator[Figure]:
    column, allowed = _COLUMNS[rule]
    jobs = {}
    for row in (row for row in rows if row[column]):
        stream = scenario(folder, row["machines"], row["rates_per_hour"], PAPER_WORKFLOWS)
        jobs[rule, fingerprint(stream), float(row[column])] = partial(_mean, stream, rule)
    runs = options.run_all(rule, jobs)
    largest = max(100 * abs(run["mean"] / expected - 1) for (*_, expected), run in runs.items())
    yield Figure(f"{rule}: largest difference in {len(runs)} means", largest, "%", target=allowed)


def _mean(stream: Scenario, rule: str) -> Result:
    return {"mean": simulate(stream, RULES[rule]).mean_flowtime}
