"""The results as tables of text, for the terminal and for the report."""

from collections.abc import Iterator

from simulator_client.bench.figures import Table
from simulator_client.bench.flowtime.summaries import with_margin
from simulator_client.bench.frame import Result


def suite_table(suite: Result) -> Table:
    """Tabulate each policy's mean flowtime over `eft`'s, with its 95% margin."""
    labels = [label for label in suite["geometric_means"] if label != "eft"]
    cases = suite["cases"]
    has_published = any(case["best_published"] for case in cases)
    bounds = ["lower_bound", *["best_published"] * has_published]
    headings = [
        suite["name"],
        "an hour",
        "load",
        "eft (s)",
        *labels,
        *(b.replace("_", " ") for b in bounds),
    ]
    rows = []
    for case in cases:
        eft = case["policies"]["eft"]["mean_flowtime"]
        rows.append(
            [
                case["name"],
                _number(case["workflows_an_hour"]) or "-",
                "-" if case["load"] is None else f"{case['load']:.2f}",
                f"{eft:,.2f}",
                *(_ratio(case["policies"][label]) for label in labels),
                *(f"{case[bound] / eft:.4f}" if eft else "-" for bound in bounds),
            ]
        )
    means = [f"{suite['geometric_means'][label]:.4f}" for label in labels]
    return Table(headings, [*rows, ["geometric mean", "", "", "", *means, *[""] * len(bounds)]])


def tail_table(suite: Result) -> Table:
    """Tabulate each policy's 99th percentile of flowtime over `eft`'s."""
    labels = [label for label in suite["geometric_means"] if label != "eft"]
    rows = []
    for case in suite["cases"]:
        eft = case["policies"]["eft"]["p99_flowtime"]
        tails = (case["policies"][label]["p99_flowtime"] for label in labels)
        rows.append(
            [case["name"], f"{eft:,.2f}", *(f"{t / eft:.3f}" if eft else "-" for t in tails)]
        )
    return Table([suite["name"], "eft (s)", *labels], rows)


def learning_table(runs: list[Result]) -> Table:
    headings = ["learning", "policy", "seed", "decisions", "promotions"]
    headings += ["then over eft or the rule", "then over frozen", "whole stream over frozen"]
    rows = []
    for run in runs:
        afterwards = run.get("afterwards", {})
        rows.append(
            [
                run["name"],
                run["policy"],
                str(run["seed"]),
                f"{run['decisions_learned']:,}",
                str(run["promotions"]),
                *(_ratio(afterwards.get(name)) for name in ("over_eft", "over_frozen")),
                _ratio(run["whole"]["over_frozen"]),
            ]
        )
    return Table(headings, rows)


def main_tables(results: Result) -> Iterator[Table]:
    yield from map(suite_table, results["suites"])
    if results["learning"]:
        yield learning_table(results["learning"])
    for name, result in measured(results).items():
        yield from measurement_tables(name, result)


def measured(results: Result) -> dict[str, Result]:
    """Return the results of the suites that give figures, by name."""
    return ({"speed": results["speed"]} if results["speed"] else {}) | dict(results["measurements"])


def measurement_tables(name: str, result: Result) -> Iterator[Table]:
    """Return a suite's own tables, and then one of its figures."""
    yield from (Table(**table) for table in result["tables"])
    rows = []
    for figure in result["figures"]:
        value = f"{_number(figure['value'])} {figure['unit']}"
        times = "x less" if figure["times"] == "less" else "x"
        ratio = "" if figure["ratio"] is None else f"{figure['ratio']:.3f}{times}"
        verdict = "met" if figure["met"] else "MISSED"
        target = "" if figure["target"] is None else f"{figure['target']:g}: {verdict}"
        rows.append(
            [figure["name"], value, _number(figure["beside"]), ratio, target, figure["note"]]
        )
    if rows:
        yield Table([name, "measured", "beside", "ratio", "target", "note"], rows)


def _number(value: float | None) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else f"{value:,.{3 if value < 1 else 2 * (value < 100)}f}"


def _ratio(comparison: Result | None) -> str:
    return "-" if comparison is None else with_margin(comparison, 4)
