"""Completes the OpenAPI document: the key's scheme, and an example of each request.

The examples use a pool of their own, and are accepted in the order in which `/docs` lists them.
"""

from typing import Any

_POOL = "example"
_MACHINES = [
    {"id": "cpu1", "speed": 1, "slots": 16, "resources": {"memory": 64e9}},
    {"id": "gpu1", "speed": 1, "slots": 16, "resources": {"memory": 64e9, "gpu": 2}},
]
_TASKS = [
    {"id": "prepare", "workload": 60, "slots": 8, "resources": {"memory": 16e9}},
    {"id": "train", "workload": 600, "resources": {"gpu": 1}, "parents": ["prepare"]},
]
_BODIES: dict[str, dict[str, Any]] = {
    "/dispatch": {
        "engine": "mine",
        "machines": _MACHINES,
        "workflows": [{"id": "w1", "owner": "vision", "open": True, "tasks": _TASKS}],
        "ready": [{"workflow_id": "w1", "task_id": "prepare"}],
    },
    "/assign": {"task_id": "alone", "task": {"workload": 5}},
    "/assign/batch": {"tasks": [{"workflow_id": "w2", "task_id": "a", "task": {"workload": 30}}]},
    "/events": {"events": [{"type": "task_finished", "workflow_id": "alone", "task_id": "alone"}]},
    "/machines": {"machines": _MACHINES},
    "/workflows": {"id": "w3", "owner": "vision", "tasks": _TASKS},
    "/tasks": {"workflow_id": "w1", "tasks": [{"id": "report", "parents": ["train"]}]},
    "/sync": {"engine": "other", "workflows": [{"id": "w4", "tasks": _TASKS}]},
    "/pool": {"shares": {"vision": 2}},
    "/run-times": {"tasks": [{"type": "align", "run_time": 540, "size": 4e9}]},
    "/models/pin": {"version": 1},
    "/models/rollback": {"version": 2},
    "/plan": {
        "tasks": [{"id": "a", "workload": 600}, {"id": "b", "workload": 900}],
        "machines": [
            {"id": "small", "speed": 1, "price_per_hour": 0.1},
            {"id": "large", "speed": 4, "price_per_hour": 0.8},
        ],
    },
}
_IDS = {"/workflows/{id}": "w1", "/machines/{id}": "cpu1", "/timeline": "w1"}


def with_examples(document: dict[str, Any]) -> dict[str, Any]:
    """Add to the document in place, and return it."""
    scheme = {"type": "http", "scheme": "bearer", "description": "Needed if the service has keys."}
    document["components"]["securitySchemes"] = {"key": scheme}
    document["security"] = [{"key": []}, {}]
    for path, operations in document["paths"].items():
        for operation in operations.values():
            if body := operation.get("requestBody"):
                body["content"]["application/json"]["example"] = _BODIES[path]
            for parameter in operation.get("parameters", ()):
                if parameter["name"] == "pool":
                    parameter["example"] = _POOL
                elif parameter["required"]:
                    parameter["example"] = _IDS[path]
    return document
