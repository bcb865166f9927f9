"""Draws a planner's answer: the Pareto front, and the chosen plan's Gantt chart."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from service.core.errors import InvalidInputError
from service.planning.answer import Plan, PlanAnswer, PlannedTask
from service.planning.front import knee
from service.planning.request import PlanRequest
from simulator_client.pictures import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TYPES_COLOURED = 16
# An axis whose values span more than this factor is logarithmic.
_WIDE_SPAN = 8
# The height of a machine's lane, where lanes are 1 apart.
_LANE = 0.8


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
    used = {assignment.machine_id for assignment in chosen.assignments}
    most_slots = max(each.machine.slots for each in request.rentals if each.machine.id in used)
    chart_height = min(14.0, max(2.6, 0.8 + 0.28 * len(used) * most_slots**0.5))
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


class _Bar(NamedTuple):
    """Neighbouring slots of one machine, while one task holds them."""

    task: PlannedTask
    first_slot: int
    slots: int


def _bars(request: PlanRequest, plan: Plan) -> dict[str, list[_Bar]]:
    """Return the bars of each machine in use. A task takes the lowest slots that are free."""
    slots_of = {task.id: task.slots for task in request.tasks}
    free_at = {each.machine.id: np.zeros(each.machine.slots) for each in request.rentals}
    bars: dict[str, list[_Bar]] = {machine_id: [] for machine_id in free_at}
    for task in plan.assignments:
        free = free_at[task.machine_id]
        taken = np.sort(np.argsort(free > task.start, kind="stable")[: slots_of[task.task_id]])
        free[taken] = np.maximum(free[taken], task.finish)
        for run in np.split(taken, np.flatnonzero(np.diff(taken) > 1) + 1):
            bars[task.machine_id].append(_Bar(task, int(run[0]), len(run)))
    return {machine_id: own for machine_id, own in bars.items() if own}


def _gantt(axes: Axes, request: PlanRequest, plan: Plan) -> None:
    """Draw a lane for each machine, in which a task is as high as its share of the slots."""
    bars = _bars(request, plan)
    slots = {each.machine.id: each.machine.slots for each in request.rentals}
    lanes = {machine_id: lane for lane, machine_id in enumerate(bars)}
    kind_of = style.common_types(request.tasks, _TYPES_COLOURED)
    handles, kinds = [], list(dict.fromkeys(kind_of[each.task_id] for each in plan.assignments))
    for number, kind in enumerate(kinds):
        own = [bar for lane in bars.values() for bar in lane if kind_of[bar.task.task_id] == kind]
        tasks, firsts, counts = zip(*own, strict=True)
        slot_heights = _LANE / np.array([slots[task.machine_id] for task in tasks])
        drawn = axes.barh(
            [lanes[task.machine_id] - _LANE / 2 for task in tasks] + slot_heights * firsts,
            [task.finish - task.start for task in tasks],
            height=slot_heights * counts,
            left=[task.start for task in tasks],
            align="edge",
            color=style.colour(number),
            edgecolor="white",
            linewidth=0.5 if len(plan.assignments) < 300 else 0,
        )
        handles.append(drawn)
    labels = [style.printable(kind[-30:]) for kind in kinds]
    if request.billing == "span":
        firsts = tuple(lane[0].task.start for lane in bars.values())
        lasts = np.array([max(bar.task.finish for bar in lane) for lane in bars.values()])
        rows = list(lanes.values())
        handles.append(axes.barh(rows, lasts - firsts, _LANE, firsts, color="0.88", zorder=0))
        labels.append("leased, but idle")
    names = [
        style.printable(each[-30:]) + f", {slots[each]} slots" * (slots[each] > 1) for each in lanes
    ]
    axes.set_yticks(range(len(lanes)), names)
    axes.set(xlabel="seconds", ylim=(len(lanes) - 0.5, -0.5))
    axes.legend(handles, labels, fontsize=8, **style.LEGEND_BESIDE)
