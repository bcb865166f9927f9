"""Small workflows, pools and models for tests."""

import numpy as np
import torch

from model_store import Manifest, ModelStore
from service.core.dag import Dag
from service.core.events import MachinesDeclared, TaskAssigned, TaskFinished, WorkflowSubmitted
from service.core.placement import PlacementContext
from service.core.pool import Pool
from service.core.specs import MachineSpec, TaskSpec
from service.models.profiles import Profile
from service.policies.architecture import Architecture
from service.policies.base import Policy
from service.policies.dispatch.features import COST_TERMS
from service.policies.ensemble.dispatch_policy import DispatchEnsemble
from service.policies.ensemble.networks import EnsembleNetworks, weights_of
from service.policies.features.layouts import FEATURE_VERSION
from service.scheduling.filters import apply_filters
from service.simulation.in_process import simulate
from service.simulation.scenario import Scenario
from simulator_client.files.machines import paper_machines
from simulator_client.workloads.arrivals import poisson_arrivals
from simulator_client.workloads.sources import DEFAULT_SHAPES, Runtimes, load_workflows


def dag(**tasks):
    """`dag(a=4, b=(2, "a"))`: each task's workload, then its parents."""
    specs = []
    for task_id, value in tasks.items():
        workload, *parents = value if isinstance(value, tuple) else (value,)
        specs.append(TaskSpec(task_id, workload, None, tuple(parents)))
    return Dag(specs)


def machines(**speeds):
    return tuple(MachineSpec(name, speed) for name, speed in speeds.items())


def pool_with(workflow, **speeds):
    """A pool in which `workflow` arrived as "w" at time 0. It takes the hints as true."""
    pool = Pool(learns_estimates=False)
    pool.apply(MachinesDeclared("virtual", machines(**speeds)))
    pool.apply(WorkflowSubmitted(0.0, "w", workflow))
    return pool


def context_for(pool, task_id, now=0.0):
    context = PlacementContext(pool, pool.workflow("w"), pool.workflow("w").task(task_id), now)
    apply_filters(context)
    return context


def place(pool, task_id, machine_id, now=0.0):
    _, *times = context_for(pool, task_id, now).option_on(machine_id)
    assignment_id = f"a{pool.assignment_count + 1}"
    pool.apply(TaskAssigned(now, assignment_id, "w", task_id, machine_id, *times, "test", None))
    return pool.workflow("w").task(task_id)


def finish(pool, task_id, time):
    return pool.apply(TaskFinished(time, "w", task_id))


def stream(count, rate=54, seed=5, pool=None, shapes=DEFAULT_SHAPES):
    dags = load_workflows(shapes, Runtimes(), print)
    return Scenario(pool or paper_machines(6, 4), poisson_arrivals(dags, count, [rate], seed))


class Spy(Policy):
    """Calls `look(choice, decision)` at each of a policy's decisions."""

    def __init__(self, policy, look):
        self.name, self.policy, self.look = policy.name, policy, look

    def for_waiting(self, rule, pool, now):
        return Spy(self.policy.for_waiting(rule, pool, now), self.look)

    def sort_key(self, *arguments):
        return self.policy.sort_key(*arguments)

    def decide(self, context):
        decision = self.policy.decide(context)
        self.look(context, decision)
        return decision


def decisions_of(policy, scenario):
    decisions = []
    simulate(scenario, Spy(policy, lambda *seen: decisions.append(seen[-1])))
    return decisions


def untrained_networks(architecture, seed=0):
    torch.manual_seed(seed)
    return EnsembleNetworks(architecture)


def scrambled_networks(architecture, seed=0):
    """Every weight matters in these, and their members disagree."""
    networks = untrained_networks(architecture, seed)
    with torch.no_grad():
        for parameter in networks.parameters():
            parameter.normal_(0, 1.6 / np.sqrt(max(parameter.shape[-1], 8)))
    return networks


def publish(folder, networks, **settings):
    profile = Profile(architecture=networks.architecture, **settings)
    manifest = Manifest(
        kind="raise",
        feature_version=FEATURE_VERSION,
        settings=profile.model_dump(),
        seed=0,
        command="a test",
    )
    return ModelStore(folder).publish(manifest, weights_of(networks))


def ruined(weights):
    """Actors that want the opposite of what they did."""
    return {n: -w if n.startswith("actors.") and ".head.3." in n else w for n, w in weights.items()}


def dispatcher(seed=0, spread=0.0, members=5, **options):
    """The rule as an ensemble, or with a `spread` one whose actors have gone wild."""
    architecture = Architecture(
        features="dispatch", members=members, actor_hidden=8, critic_hidden=8
    )
    networks = untrained_networks(architecture, seed)
    with torch.no_grad():
        for parameter in networks.parameters():
            parameter.add_(torch.randn_like(parameter) * spread)
    ensemble = DispatchEnsemble(architecture, weights_of(networks), 1, **options)
    ensemble.networks = networks
    return ensemble


def with_rates(model, order=None, **rates):
    """The model's dispatching weights, with these logarithms of rates for the terms of a cost."""
    weights = {name: array.copy() for name, array in model.parts["dispatch"].weights.items()}
    for name, array in weights.items():
        if name.startswith("actors.") and (".machine." in name or ".order." in name):
            array[:] = 0
        if name.endswith("machine.second.bias"):
            array[:] = [rates.get(term, 0) for term in COST_TERMS]
        if name.endswith("order.second.bias") and order:
            array[:] = order
    return weights
