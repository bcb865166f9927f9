"""The report's plots, each as an SVG image in a data URL."""

import base64
import io
import warnings

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from simulator_client.bench.frame import Result

_WIDTH_INCHES = 9.5
_MOST_MACHINE_LABELS = 40
_MARKERS = "os^Dv<>PXh"


def flowtime_plot(suite: Result) -> str:
    """Plot each policy's ratio to `eft`, with a row for each case from the lightest load down."""
    cases = sorted(suite["cases"], key=lambda case: case["load"] or 0)
    labels = [label for label in suite["geometric_means"] if label != "eft"]
    figure, [axes] = _figure(1.4 + len(cases) * (0.2 + 0.08 * len(labels)))
    for number, label in enumerate(labels):
        results = [case["policies"][label] for case in cases]
        offset = 0.7 * ((number + 0.5) / len(labels) - 0.5)
        axes.errorbar(
            [result["ratio"] for result in results],
            [row + offset for row in range(len(cases))],
            xerr=[r["interval"][1] - r["ratio"] if r["interval"] else 0 for r in results],
            fmt=_MARKERS[number % len(_MARKERS)],
            markersize=4,
            label=label,
        )
    bounds = [c["lower_bound"] / (c["policies"]["eft"]["mean_flowtime"] or 1) for c in cases]
    axes.plot(bounds, range(len(cases)), "k|", markersize=14, label="lower bound")
    axes.axvline(1, color="grey", linestyle="--", label="eft")
    names = [f"{c['name']} (load {c['load']:.2f})" if c["load"] else c["name"] for c in cases]
    axes.set_yticks(range(len(cases)), names, parse_math=False)
    axes.set_ylim(len(cases) - 0.5, -0.5)
    if axes.get_xlim()[1] > 2:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("mean flowtime over eft's, with 95% intervals")
    figure.legend(loc="outside right upper", frameon=False)
    return _data_url(figure)


def learning_plot(runs: list[Result]) -> str:
    """Plot what the gate measured of each candidate. A filled point was promoted."""
    names = list(dict.fromkeys(run["name"] for run in runs))
    figure, panels = _figure(3.2, columns=len(names))
    for name, axes in zip(names, panels, strict=True):
        for run in (run for run in runs if run["name"] == name and run["verdicts"]):
            verdicts = run["verdicts"]
            decisions = [0, *(verdict["decisions_learned"] / 1000 for verdict in verdicts)]
            ratios = [
                verdicts[0]["incumbent_over_eft"],
                *(v["candidate_over_eft"] for v in verdicts),
            ]
            label = f"{run['policy']}, seed {run['seed']}"
            [line] = axes.plot(decisions, ratios, "o-", markerfacecolor="white", label=label)
            promoted = [i + 1 for i, v in enumerate(verdicts) if v["outcome"] == "promoted"]
            axes.plot(decisions, ratios, "o", color=line.get_color(), markevery=promoted)
            axes.legend(fontsize="x-small", frameon=False)
        axes.axhline(1, color="grey", linestyle="--")
        axes.set(title=name, xlabel="thousand decisions learned")
    panels[0].set_ylabel("candidate over eft")
    return _data_url(figure)


def latency_plot(close_up: Result) -> str:
    latency = close_up["decision_seconds"]
    figure, [axes] = _figure(1.1 + 0.3 * len(latency))
    for name, height, colour in (("p99", 0.7, "lightsteelblue"), ("p50", 0.4, "steelblue")):
        milliseconds = [1000 * each[name] for each in latency.values()]
        axes.barh(list(latency), milliseconds, height, color=colour, label=name)
    axes.invert_yaxis()
    axes.set_xlabel("milliseconds for one decision, in process")
    figure.legend(loc="outside right upper", frameon=False)
    return _data_url(figure)


def gantt_plot(close_up: Result) -> str:
    machines, schedules = close_up["machines"], close_up["schedules"]
    row_of = {machine: row for row, machine in enumerate(machines)}
    figure, panels = _figure(1.5 + 0.14 * min(len(machines), 50), columns=len(schedules))
    for (label, attempts), axes in zip(schedules.items(), panels, strict=True):
        workflows, machine_ids, starts, ends = zip(*attempts, strict=True)
        axes.barh(
            [row_of[machine] for machine in machine_ids],
            [end - start for start, end in zip(starts, ends, strict=True)],
            left=starts,
            color=colormaps["tab20"](workflows),
        )
        axes.set(title=label, xlabel="seconds", ylim=(-1, len(machines)))
        axes.sharex(panels[0])
    step = -(-len(machines) // _MOST_MACHINE_LABELS)
    # Ids are users' text, and a dollar sign in one is not mathematics.
    panels[0].set_yticks(range(0, len(machines), step), machines[::step], parse_math=False, size=7)
    return _data_url(figure)


def _figure(height: float, columns: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure((_WIDTH_INCHES, height), layout="constrained")
    return figure, list(figure.subplots(1, columns, sharey=True, squeeze=False)[0])


def _data_url(figure: Figure) -> str:
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
