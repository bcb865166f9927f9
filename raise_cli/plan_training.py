"""The `train` command's part for the planning networks."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from raise_cli import output
from service.models.profiles import with_changes
from service.planning.request import NetworkName, PlanRequest, Rental, check_size
from service.planning.tfp_rl.settings import PLANNER_PROFILES

if TYPE_CHECKING:
    from model_store import StoredModel
    from service.planning.tfp_rl.a3c import PlannerRun
    from simulator_client.workloads.sources import Runtimes


def prepare(
    name: NetworkName,
    changes: list[str] | None,
    sources: list[str] | None,
    machines: str | None,
    runtimes: "Runtimes",
    seed: int,
) -> "PlannerRun":
    """Check the input and return the run. Nothing is written, and torch is loaded last."""
    from raise_cli.plan_machines import read_machines
    from simulator_client.files.catalogue import DEFAULT_INSTANCES, paper_catalogue
    from simulator_client.workloads.planning_curriculum import PlanningCurriculum
    from simulator_client.workloads.sources import load_workflows

    profile = with_changes(PLANNER_PROFILES[name], changes or [])
    rentals: list[Rental] = []
    if machines:
        rentals, prices = read_machines(Path(machines), runtimes, 1)
        if prices:
            check_size((), len(prices.types))
            rentals = prices.rentals(prices.types, DEFAULT_INSTANCES)
    specs = [rental.machine for rental in rentals or paper_catalogue()]
    named = load_workflows(sources or [], runtimes, output.remark, with_inputs=True, needs_on=specs)
    dags = [dag for _, dag in named]
    for dag in dags:
        PlanRequest(dag.specs, tuple(rentals or paper_catalogue())).checked_dag()

    from service.planning.tfp_rl.a3c import PlannerRun

    return PlannerRun(profile, PlanningCurriculum(dags, rentals), seed)


def train(
    name: NetworkName, run: "PlannerRun", workers: int | None, work_dir: Path, command: str
) -> "StoredModel":
    from service.planning.tfp_rl.training import train_network

    with output.progress() as show:
        return train_network(name, run, workers or os.cpu_count() or 1, work_dir, command, show)
