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
        workflows=[_workflow(workflow, is_open) for workflow in workflows],
    )


def _workflow(workflow: WorkflowRun, is_open: bool) -> WorkflowState:
    arrival, tasks = workflow.arrival, [_task(workflow, t) for t in range(len(workflow.dag))]
    terms = arrival.owner, arrival.priority, arrival.deadline
    return WorkflowState(workflow.id, tasks, is_open, arrival.time, *terms)


def _task(workflow: WorkflowRun, task: int) -> TaskState:
    spec = workflow.dag.specs[task]
    if result := workflow.results.get(task):
        return TaskState(spec, "finished", result.node.spec.id, result.start, result.end)
    job = workflow.jobs.get(task)
    if job is None:
        return TaskState(spec, "cancelled" if workflow.cancelled else "pending")
    machine_id, gpus = job.node.spec.id, job.gpus or None
    if workflow.cancelled:
        return TaskState(spec, "cancelled", machine_id, gpus=gpus)
    if job.start is None:
        return TaskState(spec, "assigned", machine_id, gpus=gpus)
    return TaskState(spec, "running", machine_id, job.start, gpus=gpus)
