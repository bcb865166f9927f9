"""One planner for the tests that plan in process."""

from service.api.routes.plans import PlanIn
from service.planning.planner import Planner

PLANNER = Planner()
# No test here ends by the clock.
AMPLE = {"time_limit": 60}


def plan(body, **options):
    return PLANNER.plan(PlanIn(**{**AMPLE, **body, **options}).checked()).model_dump()


def points_of(answer):
    return [(each["makespan"], each["cost"]) for each in answer["plans"]]
