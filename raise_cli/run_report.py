"""Prints the report of `simulate`, `replay` and `demo` as text."""

from typing import Any

from raise_cli import output

# Of these only the means are shown, to keep the second table short.
_PAPERS_RULES = ("eft-ranked", "heft", "peft", "est")


def print_report(report: dict[str, Any]) -> None:
    print("{workflows:,} workflows, {tasks:,} tasks, {machines:,} machines".format(**report))
    tested, eft = _name_of_tested(report), report["eft_mean_flowtime"]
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
    _print_measures(tested, report)
    answers = report["answers_by_policy"].items()
    print("Answered by:", ", ".join(f"{name} {number:,}" for name, number in answers))
    if "pool" in report:
        route = "/dispatch" if report["asking"] == "dispatch" else "/assign"
        latency = report["assign_latency_seconds"].items()
        print(f"{route} latency:", ", ".join(f"{name} {s * 1000:.2f} ms" for name, s in latency))
        print(
            "Pool {pool}: the service's own mean flowtime is {service_mean_flowtime:,.2f} s; "
            "windows learned: {learner_windows}".format(**report),
            flush=True,
        )


def _name_of_tested(report: dict[str, Any]) -> str:
    """Return the name of what was tested. Its rivals are always run in process."""
    asking = report["asking"]
    name = "/dispatch" if asking == "dispatch" else report["policy"]
    how = ["served"] * ("pool" in report) + [asking] * (asking not in ("single", "dispatch"))
    return name + (f" ({', '.join(how)})" if how else "")


def _print_measures(tested: str, report: dict[str, Any]) -> None:
    """Print the tails, deadlines and owners, if the scenario is a shared cluster's."""
    from simulator_client.replay.measures import measures_tables

    own = report["measures"]
    owners = own["mean_flowtime_by_owner"]
    has_terms = owners or own["deadlines"] or own["urgent_over_idle"]
    if not (has_terms or report["asking"] == "dispatch" or len(own["use"]) > 1):
        return
    rivals = {name: m for name, m in report["rule_measures"].items() if name not in _PAPERS_RULES}
    rows = {tested.removesuffix(" (served)"): own, **rivals}
    for table in measures_tables("policy", rows):
        output.print_table(*table)
    if owners:
        output.print_table(
            ("mean flowtime (s) of owner", *rows),
            [
                (owner, *(f"{m['mean_flowtime_by_owner'][owner]:,.0f}" for m in rows.values()))
                for owner in owners
            ],
        )
