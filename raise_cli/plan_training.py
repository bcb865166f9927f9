"""The `train` command's part for the planning networks."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from raise_cli import output
from service.models.profiles import with_changes
from service.planning.request import NetworkName, PlanRequest, check_size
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
    from simulator_client.files.catalogue import DEFAULT_INSTANCES, load_rentals, paper_catalogue
    from simulator_client.files.price_lists import read_price_list
    from simulator_client.workloads.planning_curriculum import PlanningCurriculum
    from simulator_client.workloads.sources import load_workflows

    profile = with_changes(PLANNER_PROFILES[name], changes or [])
    rentals = []
    if machines:
        prices = read_price_list(Path(machines), runtimes.reference_speed, output.remark)
        if prices:
            check_size((), len(prices.types))
            rentals = prices.rentals(prices.types, DEFAULT_INSTANCES)
        else:
            rentals = load_rentals(Path(machines), 1, output.remark)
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
