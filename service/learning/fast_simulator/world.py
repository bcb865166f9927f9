"""A scenario as arrays. Tasks are numbered by workflow, and within one by urgency."""

from collections import defaultdict
from math import exp, inf, log, sqrt
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from service.core.dag import Dag
from service.core.events import MachinesDeclared
from service.core.forecast.arrivals import PastArrival
from service.core.forecast.estimates import CAUTIOUS_SHARE, deviations_for
from service.core.line.groups import rounded_need
from service.core.pool import Pool
from service.core.resources import SLOTS
from service.core.specs import Need
from service.core.task import Task
from service.core.workflow import Workflow
from service.policies.arrays import Bools, Doubles, Floats, Ints
from service.policies.dispatch.descendants import MOST_NODES, NODE_WIDTH, Descendants
from service.policies.footprints import footprint
from service.scheduling.filters import suitable_machines
from service.scheduling.precedence import recent_seconds
from service.simulation.scenario import Scenario

Records = NDArray[Any]
NONE = -1
_CAUTIOUS_DEVIATIONS = deviations_for(CAUTIOUS_SHARE)
# About where the run-time model's doubt stands after a type's first few dozen exact hints.
_LEAST_SIGMA = 0.1


def record_type(integers: str, floats: str) -> np.dtype[Any]:
    fields = [(name, np.int64) for name in integers.split()]
    return np.dtype([*fields, *((name, np.float64) for name in floats.split())], align=True)


# `shape` is the task's row in the arrays that all arrivals of one graph share.
_TASK = record_type("workflow shape", "truth fails_after")
_SHAPE = record_type(
    "position need group parents first_child end_child first_input end_input nodes one_hop",
    "workload path_after work_after caution risk",
)
# The last seven floats describe the recent arrivals, up to and with this one.
_WORKFLOW = record_type(
    "first end id_rank recent_count",
    "arrival critical_path recent_since typical_span span_inequality mean_work mean_seconds "
    "typical_seconds largest_seconds",
)
_NEED = record_type("slots", "width seconds_per_work")
_MACHINE = record_type("slots band", "speed true_speed bandwidth")
# A parent's place in its workflow, or else the row of the machine that holds the data.
_INPUT = record_type("parent holder", "size")


class World(NamedTuple):
    tasks: Records
    shapes: Records
    workflows: Records
    machines: Records
    # By place in the workflow.
    children: Ints
    inputs: Records
    nodes: Floats
    links: Bools
    # A group is the need that its tasks' needs round to.
    needs: Records
    amounts: Doubles
    suitable: Bools
    leftovers: Doubles
    sizes: Doubles
    rarities: Doubles
    resources: Doubles
    first_slots: Ints
    # Of the slots, and then of each resource.
    capacities: Doubles
    fastest: float
    # For `/assign`: whether tasks come in batches, and the deviation of the estimates' errors.
    is_batched: bool
    scatter: float

    @classmethod
    def of(cls, scenario: Scenario, caution: float | None = None) -> "World":
        """Build the arrays. `caution` is each cautious estimate over its mean.

        By default that follows the scenario's errors, and a task without a hint gets its type's
        mean, as if the run-time model had learned both.
        """
        return _Builder(scenario, caution).world()


class _LearnedWorkloads:
    revision = 0

    def __init__(self, scenario: Scenario) -> None:
        truths: defaultdict[str | None, list[float]] = defaultdict(list)
        hint_errors = []
        for dag, truth in dict.fromkeys((a.dag, a.true_dag) for a in scenario.arrivals):
            for spec, workload in zip(dag.specs, truth.workloads, strict=True):
                if spec.workload is None:
                    truths[spec.type].append(workload)
                elif spec.workload and workload:
                    hint_errors.append(log(workload / spec.workload))
        self._means = {name: fmean(each) for name, each in truths.items()}
        self.scatter = _deviation(hint_errors)
        self._hint_caution = _caution(hint_errors)
        self._cautions = {
            name: _caution([log(workload / self._means[name]) for workload in each if workload])
            for name, each in truths.items()
        }

    def workload(self, task: Task) -> float:
        return self._means[task.spec.type] if task.spec.workload is None else task.spec.workload

    def caution(self, task: Task) -> float:
        return self._cautions[task.spec.type] if task.spec.workload is None else self._hint_caution


def _deviation(errors: list[float]) -> float:
    return sqrt(fmean([error * error for error in errors] or [0.0]))


def _caution(errors: list[float]) -> float:
    return exp(_CAUTIOUS_DEVIATIONS * min(max(_deviation(errors), _LEAST_SIGMA), 1.0))


class _Builder:
    def __init__(self, scenario: Scenario, caution: float | None) -> None:
        self._scenario = scenario
        self._caution = caution
        self._estimates = _LearnedWorkloads(scenario)
        self._pool = Pool(learns_estimates=False)
        self._pool.apply(MachinesDeclared("virtual", tuple(scenario.machines), 0.0))
        self._table = self._pool.forecast.table(0.0)
        self._needs: dict[Need, int] = {}
        self._shapes: list[tuple[float, ...]] = []
        self._children: list[int] = []
        self._inputs: list[tuple[int, int, float]] = []
        self._graphs: list[tuple[Floats, Bools]] = []

    def world(self) -> World:
        tasks, workflows = self._arrivals()
        table, fleet, needs = self._table, self._pool.fleet, list(self._needs)
        nodes = np.zeros((len(self._graphs), MOST_NODES, NODE_WIDTH), np.float32)
        links = np.zeros((len(nodes), MOST_NODES, MOST_NODES), np.bool_)
        for row, (its_nodes, its_links) in enumerate(self._graphs):
            nodes[row, : len(its_nodes)] = its_nodes
            links[row, : len(its_links), : len(its_nodes)] = its_links
        footprints = [table.cached(footprint, need) for need in needs]
        machines = [
            (
                m.spec.slots,
                band,
                m.speed,
                self._scenario.true_speed(m.spec),
                m.spec.bandwidth or inf,
            )
            for m, band in zip(table.machines, table.bands.tolist(), strict=True)
        ]
        rows = [
            (n.slots, each.width, fleet.seconds_for(1.0, ((SLOTS, n.slots - 1), *n.resources)))
            for n, each in zip(needs, footprints, strict=True)
        ]
        return World(
            tasks=tasks,
            shapes=np.array(self._shapes, _SHAPE),
            workflows=workflows,
            machines=np.array(machines, _MACHINE),
            children=np.array(self._children, np.int64),
            inputs=np.array(self._inputs, _INPUT),
            nodes=nodes,
            links=links,
            needs=np.array(rows, _NEED),
            amounts=np.array([table.amounts(need.resources) for need in needs]),
            suitable=np.array([suitable_machines(table, need) for need in needs]),
            leftovers=np.array([each.leftovers for each in footprints]),
            sizes=np.array([each.sizes for each in footprints]),
            rarities=np.array([each.rarities for each in footprints]),
            resources=table.resources,
            first_slots=table.first_slots,
            capacities=np.array(
                [fleet.capacities[name] for name in (SLOTS, *table.columns)], float
            ),
            fastest=float(fleet.fastest),
            is_batched=self._scenario.asking == "batch",
            scatter=self._estimates.scatter,
        )

    def _arrivals(self) -> tuple[Records, Records]:
        scenario, pool, recent = self._scenario, self._pool, self._pool.arrivals
        known = {
            dag: self._add_shape(dag) for dag in dict.fromkeys(a.dag for a in scenario.arrivals)
        }
        id_ranks = {
            id_: n for n, id_ in enumerate(sorted(a.workflow_id for a in scenario.arrivals))
        }
        tasks, workflows, first = np.zeros(scenario.task_count, _TASK), [], 0
        for number, arrival in enumerate(scenario.arrivals):
            first_shape, positions, past = known[arrival.dag]
            own = tasks[first : first + len(positions)]
            own["workflow"], own["shape"] = number, first_shape + np.arange(len(own))
            own["truth"] = np.array(arrival.true_dag.workloads)[positions]
            recent.workflows.append(past._replace(arrival=arrival.time))
            recent.update_means()
            mean, largest = recent_seconds(pool)
            workflows.append(
                (
                    *(
                        first,
                        first + len(own),
                        id_ranks[arrival.workflow_id],
                        len(recent.workflows),
                    ),
                    *(arrival.time, past.critical_path, recent.workflows[0].arrival),
                    *(pool.typical_span, recent.span_inequality, recent.mean_work, mean[1]),
                    *(sum(mean), max(largest)),
                )
            )
            first += len(own)
        # The share of its run time after which a task's first attempt fails.
        draws = np.random.default_rng(scenario.seed).random((2, len(tasks)))
        tasks["fails_after"] = np.where(draws[0] < scenario.failure_rate, draws[1], inf)
        return tasks, np.array(workflows, _WORKFLOW)

    def _add_shape(self, dag: Dag) -> tuple[int, list[int], PastArrival]:
        """Add a graph's tasks. Return its first row, its positions by urgency, and its size."""
        workflow, first = Workflow("", dag, 0.0, False, self._estimates), len(self._shapes)
        by_urgency = sorted(workflow.tasks, key=lambda task: task.urgency)
        places = {task.position: place for place, task in enumerate(by_urgency)}
        graphs = Descendants(workflow.tasks, self._table, self._pool.fleet.fastest)
        for task in by_urgency:
            first_child, first_input, need = len(self._children), len(self._inputs), task.spec.need
            self._children += [places[child] for child in task.children]
            for source in task.spec.inputs if self._table.mean_seconds_per_byte else ():
                parent = places[dag.positions[source.task_id]] if source.task_id else NONE
                holder = self._table.rows.get(source.machine_id or "", NONE)
                self._inputs.append((parent, holder, source.size))
            self._graphs.append(graph := graphs.graph(task))
            caution = self._caution or self._estimates.caution(task)
            self._shapes.append(
                (
                    *(task.position, self._number(need), self._number(rounded_need(need))),
                    *(len(task.parents), first_child, len(self._children)),
                    *(first_input, len(self._inputs), len(graph[0]), len(graph[1])),
                    *(task.workload, task.path_after, task.work_after, caution),
                    caution if task.spec.workload is None else 1.0,
                )
            )
        return first, [task.position for task in by_urgency], PastArrival.of(workflow)

    def _number(self, need: Need) -> int:
        return self._needs.setdefault(need, len(self._needs))
