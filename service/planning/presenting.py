"""Turns a front into an answer: the chosen plan, the plans to list, and their tasks' times."""

import numpy as np

from service.planning.answer import MethodRun, Plan, PlanAnswer, PlanChoice, PlannedTask
from service.planning.evaluator import Timeline, evaluate
from service.planning.front import Front, covering, thinned
from service.planning.problem import Problem
from service.planning.request import PlanRequest
from service.policies.arrays import Doubles, Ints

# Three hours at 0.1 must fit a budget of 0.3, and read as 0.3.
_TOLERANCE = 1e-12
_COST_DIGITS = 13


def present(
    request: PlanRequest, problem: Problem, front: Front, runs: list[MethodRun]
) -> PlanAnswer:
    choice = None
    if request.deadline is not None or request.budget is not None:
        choice = _choose(front.points, request.deadline, request.budget)
    listed = _listed(front, request.max_plans, [choice.index] if choice else [])
    if choice:
        choice.index = listed.index(choice.index)
    plans = [_plan(request, problem, front, position) for position in listed]
    return PlanAnswer(plans=plans, choice=choice, searches=runs)


def _listed(front: Front, count: int, chosen: list[int]) -> list[int]:
    """Return the positions of `count` plans, or of more if the front's required points need it."""
    points = front.points
    if len(front.required):
        required = covering(points, front.required, chosen)
        preferred = covering(points, front.preferred, {*required, 0, len(points) - 1})
        return [
            *map(int, thinned(points, count, required if len(preferred) > count else preferred))
        ]
    listed: list[int] = thinned(points, count).tolist()
    if {*chosen} <= {*listed}:
        return listed
    return sorted({*chosen, *thinned(points, count - 1).tolist()})


def _choose(points: Doubles, deadline: float | None, budget: float | None) -> PlanChoice:
    """Choose the cheapest point within a deadline, or the fastest within a budget alone.

    If none fits, choose the one whose worse overrun is the smallest share of its limit.
    """
    limits = np.array([np.inf if limit is None else limit for limit in (deadline, budget)])
    over = np.where(points * (1 - _TOLERANCE) > limits, points - limits, 0)
    fitting = np.flatnonzero(~over.any(1))
    if met := len(fitting) > 0:
        index = fitting[0 if deadline is None else -1]
    else:
        index = (over / np.maximum(limits, 1e-100)).max(1).argmin()
    seconds, money = over[index].tolist()
    return PlanChoice(index=int(index), met=met, over_deadline=seconds, over_budget=_rounded(money))


def _plan(request: PlanRequest, problem: Problem, front: Front, position: int) -> Plan:
    order, machines = front.orders[position], _on_first_twins(problem, front.machines[position])
    timeline = Timeline.empty(problem)
    makespan, cost = evaluate(problem, order, machines, timeline)
    starts, finishes = timeline.start.tolist(), timeline.finish.tolist()
    machine_ids = [request.rentals[machine].machine.id for machine in machines.tolist()]
    assignments = [
        PlannedTask(
            task_id=request.tasks[task].id,
            machine_id=machine_ids[task],
            start=starts[task],
            finish=finishes[task],
        )
        for task in sorted(order.tolist(), key=starts.__getitem__)
    ]
    method = front.methods[position]
    return Plan(makespan=makespan, cost=_rounded(cost), method=method, assignments=assignments)


def _on_first_twins(problem: Problem, machines: Ints) -> Ints:
    """Swap twins, so that a plan with two machines of a type uses the first two."""
    types = problem.types
    renamed, used = np.empty(len(types), np.int64), np.unique(machines)
    for kind in {types[machine] for machine in used}:
        alike = np.flatnonzero(np.equal(types, kind))
        taken = np.intersect1d(alike, used)
        renamed[taken] = alike[: len(taken)]
    return renamed[machines]


def _rounded(cost: float) -> float:
    return float(f"{cost:.{_COST_DIGITS}g}")
