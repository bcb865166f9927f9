"""Runs a scenario against a scheduler, with the engine that asks as the scenario says."""

from collections.abc import Callable

from service.simulation.engines.asking import AskingEngine
from service.simulation.engines.dispatching import DispatchingEngine
from service.simulation.scenario import Outcome, Scenario
from service.simulation.scheduler import Scheduler


def run(
    scenario: Scenario, scheduler: Scheduler, on_workflow_done: Callable[[], None] | None = None
) -> Outcome:
    """Run to the end. At equal times an arrival goes first, then a finish, then an incident."""
    if scenario.shares:
        scheduler.set_shares(scenario.shares)
    engine = DispatchingEngine if scenario.asking == "dispatch" else AskingEngine
    return engine(scenario, scheduler).run(on_workflow_done)
