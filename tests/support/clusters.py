"""Small shared clusters, and a check of a schedule that shares no code with the simulator."""

from collections import Counter

from service.core.dag import Dag
from service.core.specs import MachineSpec, TaskSpec
from service.simulation.scenario import (
    Arrival,
    Cancellation,
    Join,
    LostResult,
    MachineIncident,
    Outage,
    Scenario,
    SpeedChange,
)

GPU_NODE = MachineSpec("gpu", 1, 8, resources=(("gpu", 3), ("memory", 10)))


def gpu_tasks(count, **resources):
    amounts = tuple(sorted(resources.items()))
    return Dag(TaskSpec(f"t{n}", 10, resources=amounts) for n in range(count))


def eventful(rng):
    """A busy cluster with every kind of incident. Times are coarse, so many events coincide."""

    def task(number):
        resources = (("gpu", rng.randint(1, 2)),) * (rng.random() < 0.3)
        resources += (("memory", rng.randint(1, 7)),)
        parents = tuple(f"t{n}" for n in range(number) if rng.random() < 0.3)
        workload, slots = 10 * rng.randint(1, 3), rng.choice([1, 1, 2, 4])
        return TaskSpec(f"t{number}", workload, None, parents, slots, resources=resources)

    def moment():
        return 10 * rng.randint(0, 12)

    arrivals = [
        Arrival(
            time,
            f"w{number}",
            Dag(map(task, range(6))),
            owner=rng.choice(["a", "b", None]),
            priority=rng.choice([0, 0, 1]),
            deadline=rng.choice([None, time + 90]),
        )
        for number, time in enumerate(sorted(moment() // 2 for _ in range(6)))
    ]
    spares = [MachineSpec(name, 1, 4, resources=(("gpu", 1), ("memory", 8))) for name in "xyz"]
    lost, broken, outage = moment(), moment(), moment()
    incidents = [
        MachineIncident(moment(), "gpu", "restarted"),
        MachineIncident(lost, "x", "lost"),
        Join(lost + rng.choice([0, 20]), spares[0]),
        Join(moment(), spares[2]),
        MachineIncident(moment(), "y", "draining"),
        MachineIncident(broken, "y", "broken"),
        MachineIncident(broken + 5, "y", "repaired"),
        SpeedChange(moment(), "gpu", 2),
        Cancellation(moment(), "w2"),
        *(LostResult(moment(), f"w{rng.randrange(6)}", f"t{rng.randrange(3)}") for _ in range(9)),
        Outage(outage, outage + rng.choice([5, 30])),
    ]
    # A run that ended during the outage would never send its state.
    arrivals.append(Arrival(160, "last", gpu_tasks(1)))
    machines, seed = [GPU_NODE, *spares[:2]], rng.randrange(1000)
    return Scenario(machines, arrivals, {}, incidents, "dispatch", 0.1, True, seed, {"a": 2})


def assert_sound(scenario, outcome):
    """No machine ever holds too much, no GPU is held twice, and all wanted work is done."""
    joined = [each.machine for each in scenario.incidents if isinstance(each, Join)]
    machines = {machine.id: machine for machine in (*scenario.machines, *joined)}
    specs = {(a.workflow_id, s.id): s for a in scenario.arrivals for s in a.dag.specs}
    for first in outcome.attempts:
        machine, held = machines[first.machine_id], Counter()
        for each in outcome.attempts:
            if each.machine_id == machine.id and each.start <= first.start < each.end:
                spec = specs[each[:2]]
                assert len(each.gpus) == spec.gpu_count
                held.update({"slots": spec.slots, **dict(spec.resources)})
                held.update(each.gpus)
        has = Counter(range(machine.gpu_count))
        has.update({"slots": machine.slots, **dict(machine.resources)})
        assert held <= has
    cancelled = {each.workflow_id for each in scenario.incidents if isinstance(each, Cancellation)}
    done = {attempt[:2] for attempt in outcome.attempts if attempt.succeeded}
    assert {workflow_id for workflow_id, _ in specs.keys() - done} <= cancelled
