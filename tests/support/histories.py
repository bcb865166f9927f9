"""Histories whose truth is known, since a simulation made them."""

import random

from service.core.dag import Dag
from service.core.specs import MachineSpec, TaskSpec
from service.simulation.baselines import run_baseline
from service.simulation.scenario import Arrival, Scenario
from simulator_client.files.histories.history import History, Run, TaskRecord

GIB = 2**30
EPOCH = 1_780_000_000.0


def pipeline(samples, seed=0):
    """An index, three steps for each sample, and a merge. Ids are `type tag`."""
    draw = random.Random(seed)

    def task(name, seconds, parents=(), slots=1):
        memory = (("memory", 8 * GIB * slots),)
        workload = seconds * draw.uniform(0.7, 1.3)
        return TaskSpec(name, workload, name.split()[0], tuple(parents), slots, resources=memory)

    tasks = [task("index", 40)]
    for tag in range(samples):
        tasks += [
            task(f"trim s{tag}", 30, ["index"]),
            task(f"align s{tag}", 200, [f"trim s{tag}"], slots=2),
            task(f"count s{tag}", 20, [f"align s{tag}"]),
        ]
    return Dag([*tasks, task("merge", 10, [f"count s{tag}" for tag in range(samples)])])


def nodes(count, slots=4):
    memory = (("memory", 8 * GIB * slots),)
    return [MachineSpec(f"n{n}", slots=slots, resources=memory) for n in range(count)]


def recorded(dags, machines, gap=0.0, speeds=None, handover=0.0, startup=0.0, with_edges=True):
    """Return the history of running the workflows under `spread`."""
    arrivals = [Arrival(gap * n, f"w{n}", dag) for n, dag in enumerate(dags)]
    scenario = Scenario(
        machines, arrivals, speeds or {}, handover_seconds=handover, startup_seconds=startup
    )
    ran = {(a.workflow_id, a.task_id): a for a in run_baseline(scenario, "spread").attempts}
    runs = []
    for arrival in arrivals:
        records = []
        for spec in arrival.dag.specs:
            attempt = ran[arrival.workflow_id, spec.id]
            ready = [ran[arrival.workflow_id, parent].end + handover for parent in spec.parents]
            times = max(ready, default=arrival.time), attempt.start + startup, attempt.end
            records.append(
                TaskRecord(
                    spec.id,
                    spec.type,
                    *(EPOCH + time for time in times),
                    machine=attempt.machine_id,
                    cores=spec.slots,
                    memory=dict(spec.resources).get("memory"),
                    parents=spec.parents if with_edges else None,
                    tag=spec.id.partition(" ")[2] or None,
                )
            )
        runs.append(Run(arrival.workflow_id, records))
    return History("simulated", runs)


def as_csv(history):
    rows = ["workflow,task,type,parents,submit,start,end,machine,cores,memory bytes"]
    for run in history.runs:
        for t in run.tasks:
            cells = t.id, t.type, ";".join(t.parents), t.submit, t.start, t.end, t.machine, t.cores
            rows.append(",".join(map(str, (run.id, *cells, t.memory or ""))))
    return "\n".join(rows)
