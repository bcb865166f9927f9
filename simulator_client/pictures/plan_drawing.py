"""Draws a planner's answer: the Pareto front, and the chosen plan's Gantt chart."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from service.core.errors import InvalidInputError
from service.planning.answer import Plan, PlanAnswer
from service.planning.front import knee
from service.planning.request import PlanRequest
from simulator_client.pictures import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TYPES_COLOURED = 16
# An axis whose values span more than this factor is logarithmic.
_WIDE_SPAN = 8


def check_can_draw(path: Path) -> None:
    """Refuse a path that cannot be drawn to, before the search has taken its time."""
    style.check_image_format(path)
    if path.is_dir() or not path.parent.is_dir():
        raise InvalidInputError("invalid_path", f"--draw {path} is not in a folder that exists")


def draw_plans(request: PlanRequest, answer: PlanAnswer, title: str, path: Path) -> None:
    """Draw the front and the chosen plan, which is the knee's without a deadline or a budget."""
    points = np.array([(plan.makespan, plan.cost) for plan in answer.plans])
    index = answer.choice.index if answer.choice else knee(points)
    chosen = answer.plans[index]
    lanes = len({assignment.machine_id for assignment in chosen.assignments})
    chart_height = min(14.0, max(2.6, 0.8 + 0.28 * lanes))
    with style.figure(figsize=(11, 4.2 + chart_height), layout="constrained") as figure:
        above, below = figure.subplots(2, height_ratios=[4.2, chart_height])
        _front(above, request, answer.plans, index)
        above.set_title(f"{style.printable(title)}: {len(request.tasks):,} tasks")
        _gantt(below, request, chosen)
        below.set_title(f"Plan {index}: {chosen.makespan:,.1f} s, cost {chosen.cost:,.6g}")
        figure.savefig(path, dpi=110)


def _front(axes: Axes, request: PlanRequest, plans: list[Plan], chosen: int) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    makespans, costs = np.array([(plan.makespan, plan.cost) for plan in plans]).T
    axes.step(makespans, costs, where="post", color="0.75", zorder=1)
    for method in dict.fromkeys(plan.method for plan in plans):
        found = [plan.method == method for plan in plans]
        axes.scatter(makespans[found], costs[found], s=28, label=method, zorder=2)
    axes.plot(makespans[chosen], costs[chosen], "ko", ms=13, mfc="none", label=f"plan {chosen}")
    if request.deadline:
        axes.axvline(request.deadline, color="tab:red", linestyle="--", label="deadline")
    if request.budget:
        axes.axhline(request.budget, color="tab:red", linestyle=":", label="budget")
    for values, axis, set_scale in (
        (makespans, axes.xaxis, axes.set_xscale),
        (costs, axes.yaxis, axes.set_yscale),
    ):
        if 0 < _WIDE_SPAN * values.min() < values.max():
            set_scale("log")
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="makespan (s)", ylabel="cost")
    axes.legend(**style.LEGEND_BESIDE)


def _gantt(axes: Axes, request: PlanRequest, plan: Plan) -> None:
    used = {assignment.machine_id for assignment in plan.assignments}
    machine_ids = [each.machine.id for each in request.rentals if each.machine.id in used]
    kind_of = style.common_types(request.tasks, _TYPES_COLOURED)
    handles, kinds = [], list(dict.fromkeys(kind_of[each.task_id] for each in plan.assignments))
    for number, kind in enumerate(kinds):
        tasks = [each for each in plan.assignments if kind_of[each.task_id] == kind]
        bars = axes.barh(
            [machine_ids.index(each.machine_id) for each in tasks],
            [each.finish - each.start for each in tasks],
            left=[each.start for each in tasks],
            color=style.colour(number),
            edgecolor="white",
            linewidth=0.5 if len(plan.assignments) < 300 else 0,
        )
        handles.append(bars)
    axes.set_yticks(range(len(machine_ids)), [style.printable(each[-30:]) for each in machine_ids])
    axes.set(xlabel="seconds", ylim=(len(machine_ids) - 0.5, -0.5))
    labels = [style.printable(kind[-30:]) for kind in kinds]
    axes.legend(handles, labels, fontsize=8, **style.LEGEND_BESIDE)
