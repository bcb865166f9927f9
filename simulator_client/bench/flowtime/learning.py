"""The learning suite: whether the service's own learner helps, and whether it ever hurts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec import structs

from service.core.dag import Dag
from service.core.specs import Input, MachineSpec, TaskSpec
from service.models.loading import Model
from service.simulation.scenario import Scenario
from simulator_client.bench.flowtime.scenarios import PAPER_FILES, load, papers_workflows
from simulator_client.bench.frame import Options, Result, fingerprint
from simulator_client.files.machines import paper_machines
from simulator_client.workloads import shifts
from simulator_client.workloads.arrivals import NamedDag, poisson_arrivals
from simulator_client.workloads.sources import DEFAULT_SHAPES

_SEEDS = (1, 2, 3)
_WORKFLOWS, _DISPATCHED_WORKFLOWS, _TASKS_OF_A_WORKFLOW = 2000, 500, 28
# Two rounds, since a round's search simulates some two million tasks.
_DISPATCH_BUDGET = 3_000_000
# Machines, workflows, arrivals an hour and budget.
_Design = tuple[list[MachineSpec], list[NamedDag], float, int]
_UNTRAINED = "from untrained"
_BANDWIDTH = 20e6
_STAND_IN_BYTES = 20e6


class Experiment(NamedTuple):
    name: str
    seed: int
    scenario: Scenario
    # Learning stops at the first verdict after this many decisions, live and replayed together.
    budget: int
    starts_untrained: bool


def experiments(options: Options) -> list[Experiment]:
    dags, machines = papers_workflows(options), paper_machines(6, 4)
    networked = [structs.replace(machine, bandwidth=_BANDWIDTH) for machine in machines]
    designs: dict[str, _Design] = {
        _UNTRAINED: (machines, dags, 36, 72_000),
        "shift to labels": (*_with_licensed_work(machines, dags), 18, 72_000),
        "shift to transfers": (networked, _data_heavy_workflows(options), 150, 90_000),
        "no shift": (machines, dags, 36, 36_000),
    }
    asked = [
        Experiment(
            name,
            seed,
            Scenario(pool, poisson_arrivals(work, options.workflows or _WORKFLOWS, [rate], seed)),
            options.learning_budget or budget,
            starts_untrained=name == _UNTRAINED,
        )
        for name, (pool, work, rate, budget) in designs.items()
        for seed in options.seeds(_SEEDS)
    ]
    return asked + _dispatched(options, designs["shift to labels"], designs["shift to transfers"])


def _dispatched(options: Options, labels: _Design, transfers: _Design) -> list[Experiment]:
    """Return the five shifts for `/dispatch`. They were fixed before any of them was run."""
    tasks = _TASKS_OF_A_WORKFLOW * (options.workflows or _DISPATCHED_WORKFLOWS)

    def of_design(design: _Design, seed: int, tasks: int) -> Scenario:
        machines, work, rate, _ = design
        arrivals = poisson_arrivals(work, tasks // _TASKS_OF_A_WORKFLOW, [rate], seed)
        return Scenario(machines, arrivals, asking="dispatch")

    draws: dict[str, Callable[[int, int], Scenario]] = {
        "labels": partial(of_design, labels),
        "transfers": partial(of_design, transfers),
        "mice and elephants": shifts.mice_and_elephants,
        "whole-node jobs": shifts.whole_node_jobs,
        "one very fast machine": shifts.one_very_fast_machine,
    }
    budget = options.learning_budget or _DISPATCH_BUDGET
    return [
        Experiment(f"/dispatch, {name}", seed, draw(seed, tasks), budget, starts_untrained=False)
        for name, draw in draws.items()
        for seed in options.seeds(_SEEDS)
    ]


def _with_licensed_work(
    machines: list[MachineSpec], dags: list[NamedDag]
) -> tuple[list[MachineSpec], list[NamedDag]]:
    """Restrict the two short workflows to two middling machines.

    Training for `/assign` has no labels, and teaches that such machines suit long tasks with slack.
    """
    middling = [machine for machine in machines if machine.speed == 48]
    licensed = [structs.replace(machine, labels=("licence",)) for machine in middling[:2]]
    short = [
        NamedDag(name, Dag(structs.replace(spec, labels=("licence",)) for spec in dag.specs))
        for name, dag in dags[:2]
    ]
    return [*licensed, *(m for m in machines if m not in middling)], [*short, *dags[2:]]


def _data_heavy_workflows(options: Options) -> list[NamedDag]:
    """Return workflows that spend much of their time moving data, unlike any in training."""
    dags = load(options, PAPER_FILES[:2], DEFAULT_SHAPES[:2], with_inputs=True)
    if options.files:
        return dags

    def reading_its_parents(spec: TaskSpec) -> TaskSpec:
        return structs.replace(
            spec, inputs=tuple(Input(_STAND_IN_BYTES, task) for task in spec.parents)
        )

    return [NamedDag(name, Dag(map(reading_its_parents, dag.specs))) for name, dag in dags]


def run(chosen: Sequence[Experiment], models: dict[str, Model], options: Options) -> list[Result]:
    jobs, titles = {}, {}
    for label, model in models.items():
        for name, seed, scenario, budget, starts_untrained in chosen:
            untrained_seed = seed if starts_untrained else None
            settings = [part.profile.model_dump_json() for part in model.parts.values()]
            key = (
                fingerprint(scenario),
                label,
                model.checksum,
                str(settings),
                budget,
                untrained_seed,
            )
            jobs[key] = partial(_learn_on, scenario, model, budget, untrained_seed)
            titles[key] = {"name": name, "policy": label, "seed": seed}
    runs = options.run_all("learning", jobs)
    results = [{**titles[key], **runs[key]} for key in jobs]
    return sorted(results, key=lambda result: (result["name"], result["policy"]))


def _learn_on(scenario: Scenario, model: Model, budget: int, untrained_seed: int | None) -> Result:
    from simulator_client.bench.flowtime.learning_run import (
        learn_on,  # Only the workers need torch.
    )

    return learn_on(scenario, model, budget, untrained_seed)
