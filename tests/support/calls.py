"""The parts of `/dispatch` calls, as JSON."""

GIB = 2**30
NODE = {"id": "node", "slots": 8, "resources": {"memory": 16 * GIB, "gpu": 2}, "kind": "a100"}


def work(workflow_id, count, terms=(), **task):
    """Submit a workflow of alike tasks, and offer them all."""
    tasks = [{"id": f"{workflow_id}{n}", "workload": 100, **task} for n in range(count)]
    return {
        "workflows": [{"id": workflow_id, "tasks": tasks, **dict(terms)}],
        "ready": [{"workflow_id": workflow_id, "task_id": each["id"]} for each in tasks],
    }


def together(*works):
    return {name: [item for each in works for item in each[name]] for name in works[0]}


def ids(listed):
    return [each["task_id"] for each in listed]


def event(kind, task, **more):
    return {"type": kind, "workflow_id": task["workflow_id"], "task_id": task["task_id"], **more}
