"""What a run is judged by, beside its mean flowtime.

A workflow's time alone is its flowtime by itself on the idle cluster under `fastest-fit`, so it
does not depend on the scheduler that is measured. `urgent_over_idle` is the urgent workflows'
summed flowtimes over their summed times alone.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

import numpy as np

from service.simulation.baselines import times_alone
from service.simulation.scenario import Outcome, Scenario
from simulator_client.workloads.load import weighted_amounts


def measures_tables(
    title: str, rows: Mapping[str, Mapping[str, Any]]
) -> Iterator[tuple[list[str], list[list[str]]]]:
    """Yield two tables of each scheduler's measures, as headings and rows: times, and then use."""
    for cells_of in (_time_cells, _use_cells):
        cells = {name: cells_of(measures) for name, measures in rows.items()}
        headings = [title, *next(iter(cells.values()))]
        yield headings, [[name, *row.values()] for name, row in cells.items()]


def _time_cells(measures: Mapping[str, Any]) -> dict[str, str]:
    cells = {
        "mean (s)": f"{measures['mean_flowtime']:,.0f}",
        "p95": f"{measures['p95_flowtime']:,.0f}",
        "slowest": f"{measures['slowest_flowtime']:,.0f}",
    }
    if measures["urgent_over_idle"] is not None:
        cells["urgent/idle"] = f"{measures['urgent_over_idle']:.2f}"
    if measures["deadlines"]:
        cells["missed"] = "{deadlines_missed:,} of {deadlines:,}".format(**measures)
    return cells


def _use_cells(measures: Mapping[str, Any]) -> dict[str, str]:
    return {f"{name} used": f"{share:.0%}" for name, share in measures["use"].items()}


class Yardstick:
    """Measures the outcomes of one scenario. A workflow with a priority above 0 is urgent."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._dags = {arrival.workflow_id: arrival.dag for arrival in scenario.arrivals}
        urgent = [n for n, arrival in enumerate(scenario.arrivals) if arrival.priority > 0]
        self._alone = dict(zip(urgent, times_alone(scenario, urgent), strict=True))

    def measure(self, outcome: Outcome) -> dict[str, Any]:
        """Return the figures as JSON. Cancelled workflows count only towards `use`."""
        arrivals = self._scenario.arrivals
        seconds = {n: each for n, each in enumerate(outcome.flowtimes) if each is not None}
        by_owner: defaultdict[str, list[float]] = defaultdict(list)
        missed = []
        for number, flowtime in seconds.items():
            arrival = arrivals[number]
            if arrival.owner is not None:
                by_owner[arrival.owner].append(flowtime)
            if arrival.deadline is not None:
                missed.append(flowtime > arrival.deadline - arrival.time)
        urgent = [number for number in self._alone if number in seconds]
        alone = sum(self._alone[number] for number in urgent)
        return {
            "mean_flowtime": outcome.mean_flowtime,
            "p95_flowtime": float(np.percentile([*seconds.values()], 95)),
            "slowest_flowtime": max(seconds.values()),
            "deadlines": len(missed),
            "deadlines_missed": sum(missed),
            "urgent_over_idle": sum(seconds[n] for n in urgent) / alone if alone else None,
            "mean_flowtime_by_owner": {name: fmean(by_owner[name]) for name in sorted(by_owner)},
            "use": self._use(outcome),
        }

    def _use(self, outcome: Outcome) -> dict[str, float]:
        """Return the share of each resource that tasks held, from the first arrival to the end."""
        span = outcome.attempts[-1].end - self._scenario.arrivals[0].time
        capacity = weighted_amounts((machine, span) for machine in self._scenario.machines)
        held = weighted_amounts(
            (dag.specs[dag.positions[attempt.task_id]], attempt.end - attempt.start)
            for attempt in outcome.attempts
            for dag in [self._dags[attempt.workflow_id]]
        )
        return {name: held.get(name, 0.0) / n if n else 0.0 for name, n in capacity.items()}
