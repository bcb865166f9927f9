"""The simulated engine's whole state, as it sends it after an outage."""

from collections.abc import Iterable

from service.scheduling.requests.syncing import EngineState, WorkflowState
from service.scheduling.requests.task_states import TaskState
from service.simulation.cluster import Cluster, WorkflowRun


def describe(cluster: Cluster, workflows: Iterable[WorkflowRun], is_open: bool) -> EngineState:
    nodes = [node for node in cluster.nodes.values() if not node.lost]
    return EngineState(
        machines=[node.spec for node in nodes],
        draining=[node.spec.id for node in nodes if node.draining],
        workflows=[
            WorkflowState(w.id, [_task(w, t) for t in range(len(w.dag))], is_open, w.arrival.time)
            for w in workflows
        ],
    )


def _task(workflow: WorkflowRun, task: int) -> TaskState:
    spec = workflow.dag.specs[task]
    if result := workflow.results.get(task):
        return TaskState(spec, "finished", result.node.spec.id, result.start, result.end)
    job = workflow.jobs.get(task)
    if job is None:
        return TaskState(spec, "cancelled" if workflow.cancelled else "pending")
    if workflow.cancelled:
        return TaskState(spec, "cancelled", job.node.spec.id)
    return TaskState(
        spec, "assigned" if job.start is None else "running", job.node.spec.id, job.start
    )
