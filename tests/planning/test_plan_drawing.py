from itertools import combinations

import pytest
from matplotlib.figure import Figure

from service.api.routes.plans import PlanIn
from simulator_client.pictures.plan_drawing import draw_plans
from support.plan_checks import random_instances_body
from support.planning import AMPLE, PLANNER


def test_tasks_that_share_a_machine_are_drawn_side_by_side(monkeypatch, tmp_path):
    body, figures = random_instances_body(0, 20, 2, density=0.05), []
    request = PlanIn(**body, **AMPLE, max_evaluations=100, budget=1e9).checked()
    answer = PLANNER.plan(request)
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    draw_plans(request, answer, "instances", tmp_path / "plan.svg")

    chart = figures[0].axes[1]
    bars, spans = ([bar.get_bbox() for bar in each] for each in chart.containers)
    assert not any(a.padded(-1e-9).overlaps(b) for a, b in combinations(bars, 2))
    slots = {each["id"]: each["slots"] for each in (*body["tasks"], *body["machines"])}
    tasks = answer.plans[0].assignments
    area = sum((t.finish - t.start) * slots[t.task_id] / slots[t.machine_id] for t in tasks)
    assert sum(bar.width * bar.height for bar in bars) == pytest.approx(area * spans[0].height)
    assert len(spans) == len({task.machine_id for task in tasks})
    assert chart.get_yticklabels()[0].get_text().endswith(" slots")
