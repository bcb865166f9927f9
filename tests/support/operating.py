"""Short forms of the requests that the tests of operators' routes, commands and pages send."""

from support.processes import post


def offer(client, workflow_id, tasks, engine="e", time=None, pool="default", **terms):
    """Submit a workflow through /dispatch, and offer its roots."""
    ready = [{"workflow_id": workflow_id, "task_id": t["id"]} for t in tasks if "parents" not in t]
    workflows = [{"id": workflow_id, "tasks": tasks, **terms}]
    body = {"engine": engine, "workflows": workflows, "ready": ready, "time": time}
    return post(client, f"/dispatch?pool={pool}", **body)


def report(client, type, pool="default", **fields):
    return post(client, f"/events?pool={pool}", events=[{"type": type, **fields}])


def get(client, path, **query):
    response = client.get(path, params=query)
    assert response.status_code == 200, response.text
    return response.json()


def make_trouble(client, pool="default"):
    """Give a pool one machine with each problem, named after it, at the time 1,000."""
    names = ("healthy", "lost", "failing", "overdue", "cordoned", "draining")
    machines = [{"id": name, "speed": 1, "labels": [name]} for name in names]
    machines.append({"id": "expired", "speed": 1, "available_until": 500})
    post(client, f"/machines?pool={pool}", machines=machines, clock="virtual", time=0)
    for task_id, name in (
        ("slow", "overdue"),
        ("f1", "failing"),
        ("f2", "failing"),
        ("f3", "failing"),
    ):
        ids = {"workflow_id": "trouble", "task_id": task_id}
        post(client, f"/assign?pool={pool}", task={"workload": 10, "labels": [name]}, **ids)
        if name == "failing":
            report(client, "task_failed", pool, **ids)
    for name in ("lost", "cordoned", "draining"):
        report(client, f"machine_{name}", pool, machine_id=name, time=1000)
