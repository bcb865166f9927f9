"""The short cuts that keep large pools and workflows cheap, held to the long way round."""

import numpy as np
import pytest
from msgspec import structs

from service.core import transfers
from service.core.dag import Dag
from service.core.events import TaskDeferred, TasksAdded, WorkflowSubmitted
from service.core.forecast import paths
from service.core.forecast.timeline import Timeline, book
from service.core.specs import Input, MachineSpec, TaskSpec
from service.core.workflow import Workflow
from service.policies.rules import EFT
from service.scheduling.filters import can_run
from service.simulation.in_process import simulate
from service.simulation.scenario import Arrival, MachineIncident, Scenario, SpeedChange
from simulator_client.workloads.distortions import with_noise
from simulator_client.workloads.shapes import generate
from support.builders import Spy, pool_with, stream


def montage(size):
    return generate("montage", size, np.random.default_rng(0))


def test_the_columns_say_what_each_machine_would():
    machines = [
        MachineSpec(f"m{n}", 8 * 1.3**n, 1 + n % 3, ("gpu",) * (n % 2), 1e6 * (n % 4) or None)
        for n in range(9)
    ]

    def choosy(place, spec):
        inputs = [Input(3e6, parent) for parent in spec.parents] + [Input(1e6, None, "m8")]
        among = ("m2", "m5", "nowhere") if place % 11 == 0 else None
        labels, slots = ("gpu",) * (place % 5 == 0), 1 + (place % 7 == 0)
        return structs.replace(
            spec, slots=slots, labels=labels, candidates=among, inputs=tuple(inputs)
        )

    plain = stream(12, pool=machines)
    arrivals = [
        a._replace(dag=Dag(choosy(*each) for each in enumerate(a.dag.specs)))
        for a in plain.arrivals
    ]
    middle = arrivals[6].time
    incidents = [
        SpeedChange(0.0, "m7", 9.0),
        MachineIncident(middle, "m8", "lost"),
        MachineIncident(middle, "m6", "draining"),
    ]
    speeds_of_m7 = set()

    def look(context, _):
        pool, fleet, task, expected = context.pool, context.pool.fleet, context.task, {}
        for machine in fleet.machines:
            free_at = Timeline(machine, context.now).free_at
            if machine.state == "active" and can_run(task.spec, machine.spec):
                start = max(context.now, free_at[task.spec.slots - 1])
                seconds = transfers.seconds_to(pool, context.workflow, task, machine)
                seconds += task.workload / machine.speed
                expected[machine.id] = start + seconds
        found = {option.machine.id: option.finish for option in context.options()}
        if "trial_elsewhere" in context.exclusions:
            expected = {name: expected[name] for name in found}
        assert found == pytest.approx(expected)
        assert {*found} ^ {m.id for m in context.ruled_out()} == {m.id for m in fleet.machines}
        speeds_of_m7.add(fleet.by_id["m7"].speed)

    scenario = with_noise(Scenario(machines, arrivals, incidents=incidents), 0.4, 1)
    simulate(scenario, Spy(EFT, look))
    assert len(speeds_of_m7) > 1


def test_deep_queues_and_the_horizon_are_as_if_worked_out_afresh():
    machines = [MachineSpec(f"m{n}", 8.0 * (1 + n), 1 + n % 3) for n in range(6)]
    scenario = with_noise(Scenario(machines, [Arrival(0.0, "w", montage(700))]), 0.4, 1)
    placed_counts = []

    def look(context, _):
        pool, workflow, now = context.pool, context.workflow, context.now
        fleet, finish_of = pool.fleet, pool.forecast.finish
        ends = [finish_of(t, now) + t.path_after / fleet.fastest for t in workflow.on_machines]
        ends.append(now - workflow.paths.frontier[0][0] / fleet.fastest)
        assert pool.projected_finish(workflow, now) == max(ends)
        placed_counts.append(len(workflow.on_machines))
        machine = fleet.machines[len(placed_counts) % len(machines)]
        free_at, timeline = [0.0] * machine.spec.slots, pool.forecast.timeline(machine, now)
        assert timeline.tasks == machine.queue
        for place, task in enumerate(timeline.tasks):
            start, finish = timeline.starts[place], timeline.finishes[place]
            if task in machine.waiting:
                assert start == max(free_at[0], task.queued_at)
                assert finish == start + task.workload / machine.speed
                assert timeline.neighbours(task)[0] is timeline.tasks[place - 1]
            book(free_at, 1, start, finish)

    simulate(scenario, Spy(EFT, look))
    assert max(placed_counts) > 300


def test_a_large_workflow_is_measured_in_parts_and_ends_up_as_if_at_once(monkeypatch):
    monkeypatch.setattr(paths, "_TASKS_AT_ONCE", 64)
    dag, pool = montage(400), pool_with(Dag([TaskSpec("a")]), m=1)
    pool.apply(WorkflowSubmitted(0.0, "big", dag, open=True))
    big, late = pool.workflow("big"), TaskSpec("late", 5e4, parents=(dag.specs[0].id,))
    monkeypatch.setattr(pool.estimates, "workload", lambda task: 1e6 / task.guess)
    pool.estimates.revision += 1
    counts = []
    for change in range(70):
        before = [task.workload for task in big.tasks]
        pool.apply(TaskDeferred(0.0, "big", dag.specs[0].id, 1.0))
        counts.append(sum(a != task.workload for a, task in zip(before, big.tasks, strict=True)))
        if change == 9:
            pool.apply(TasksAdded(0.0, "big", Dag([late], big.by_id)))
        assert big.paths.frontier == sorted(task.urgency for task in big.tasks if not task.parents)
    assert max(counts) == 64

    fresh = Workflow("big", Dag([*dag.specs, late]), 0.0, True, pool.estimates)
    assert big.paths.frontier == fresh.paths.frontier
    assert [t.work_after for t in big.tasks] == [t.work_after for t in fresh.tasks]
    assert [t.parents for t in big.tasks] == [t.parents for t in fresh.tasks]
    for name in ("critical_path", "total_work", "unplaced_work", "unfinished_work"):
        assert getattr(big.paths, name) == pytest.approx(getattr(fresh.paths, name)), name
    assert pool.unplaced_work == pytest.approx(1 + fresh.paths.unplaced_work)


def test_many_added_tasks_lengthen_their_parents_paths_at_once():
    pool = pool_with(Dag([TaskSpec("a")]), m=1)
    pool.apply(WorkflowSubmitted(0.0, "open", Dag([TaskSpec("root", 50.0)]), open=True))
    workflow = pool.workflow("open")
    children = (TaskSpec(str(number), 100.0, parents=("root",)) for number in range(5000))
    pool.apply(TasksAdded(0.0, "open", Dag(children, workflow.by_id)))
    assert (workflow.task("root").path_after, workflow.critical_path) == (100, 150)
