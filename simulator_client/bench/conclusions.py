"""What a run of `bench` found, in sentences. The report starts with these."""

from collections.abc import Iterator
from statistics import fmean

from simulator_client.bench.frame import Result
from simulator_client.bench.tables import measured


def conclusions(results: Result) -> Iterator[str]:
    yield from map(_of_comparison, results["suites"])
    if runs := results["learning"]:
        ratio = fmean(run["whole"]["over_frozen"]["ratio"] for run in runs)
        yield (
            f"With online learning, mean flowtime was {_beside(ratio, 'the frozen model')}, "
            f"in the mean of {len(runs)} runs."
        )
    for name, result in measured(results).items():
        yield _of_figures(name, result["figures"])


def _of_comparison(suite: Result) -> str:
    """Judge the suite's first policy: on a user's scenario as it was given, or on all the cases."""
    label = next((label for label in suite["geometric_means"] if label != "eft"), "eft")
    if suite["name"] != "yours":
        cases, ratio = suite["cases"], suite["geometric_means"][label]
        rates = sorted({_rate(case) for case in cases if case["workflows_an_hour"]}, key=float)
        span = " to ".join(dict.fromkeys(rates[:1] + rates[-1:]))
        return (
            f"In the suite {suite['name']}, the mean flowtime under {label} is "
            f"{_beside(ratio, 'eft')}, as a geometric mean of {len(cases)} cases"
            + (f" at {span} workflows an hour." if span else ".")
        )
    case = next((each for each in suite["cases"] if each["name"] == "as given"), suite["cases"][0])
    ours, eft = case["policies"][label], case["policies"]["eft"]
    arriving = "all arriving at once"
    if case["workflows_an_hour"]:
        arriving = f"at {_rate(case)} workflows an hour, a load of {case['load']:.2f}"
    interval = ours["interval"]
    doubt = ""
    if interval is None:
        doubt = " There are too few workflows to tell that from chance."
    elif interval[0] <= 1 <= interval[1]:
        doubt = " That is within the margin of error, so no gain is shown."
    return (
        f"The mean flowtime under {label} is {_beside(ours['ratio'], 'eft')}: "
        f"{ours['mean_flowtime']:,.1f} s against {eft['mean_flowtime']:,.1f} s, "
        f"for {case['workflows']:,} workflows {arriving}.{doubt}"
    )


def _of_figures(suite: str, figures: list[Result]) -> str:
    judged = [figure for figure in figures if figure["met"] is not None]
    if not judged:
        return f"The suite {suite} has no targets. Its figures are below."
    missed = [figure["name"] for figure in judged if not figure["met"]]
    verdict = f"The suite {suite} met {len(judged) - len(missed)} of its {len(judged)} targets."
    return f"{verdict} It missed: {'; '.join(missed)}." if missed else verdict


def _rate(case: Result) -> str:
    rate = case["workflows_an_hour"]
    return f"{rate:.3g}" if rate < 100 else f"{rate:.0f}"


def _beside(ratio: float, other: str) -> str:
    if abs(ratio - 1) < 0.0005:
        return f"the same as under {other}"
    return f"{abs(ratio - 1):.1%} {'lower' if ratio < 1 else 'higher'} than under {other}"
