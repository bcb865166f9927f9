"""An independent reading of the leasing model, on the JSON alone. It shares no planner code."""

import math
import random
from collections import defaultdict
from itertools import pairwise, permutations, product

import pytest


def transfer_seconds(size, source, target):
    if source is target:
        return 0.0
    limits = [end["bandwidth"] for end in (source, target) if end and end.get("bandwidth")]
    return size / min(limits) if limits else 0.0


def edge_seconds(task, parent_id, where):
    size = sum(i["size"] for i in task.get("inputs", []) if i.get("task_id") == parent_id)
    return transfer_seconds(size, where[parent_id], where[task["id"]])


def fetch_seconds(body, task, machine):
    machines = {each["id"]: each for each in body["machines"]}
    outside = [i for i in task.get("inputs", []) if not i.get("task_id")]
    times = [
        transfer_seconds(i["size"], machines.get(i.get("machine_id")), machine) for i in outside
    ]
    return max(times, default=0.0)


def cost_of(body, where, start, finish):
    sending = defaultdict(float)
    for task in body["tasks"]:
        for parent in task.get("parents", []):
            sending[parent] = max(sending[parent], edge_seconds(task, parent, where))
    leases = defaultdict(list)
    for task in body["tasks"]:
        name, machine = task["id"], where[task["id"]]
        since = min((finish[parent] for parent in task.get("parents", [])), default=0.0)
        since = min(since, start[name] - fetch_seconds(body, task, machine))
        leases[machine["id"]].append((since, finish[name] + sending[name]))
    unit, cost = body.get("billing_unit", 3600), 0.0
    for machine in body["machines"]:
        spans = leases[machine["id"]]
        moments = sorted({moment for span in spans for moment in span})
        held = sum(b - a for a, b in pairwise(moments) if any(s <= a < e for s, e in spans))
        cost += math.ceil(held / unit * (1 - 1e-12)) * unit * machine["price_per_hour"] / 3600
    return cost


def check_plan(body, plan):
    machines = {machine["id"]: machine for machine in body["machines"]}
    assignments = plan["assignments"]
    assert sorted(a["task_id"] for a in assignments) == sorted(t["id"] for t in body["tasks"])
    where = {a["task_id"]: machines[a["machine_id"]] for a in assignments}
    start, finish = ({a["task_id"]: a[key] for a in assignments} for key in ("start", "finish"))
    listed_at = {name: at for at, name in enumerate(start)}
    slack = 1e-12 * plan["makespan"]
    for task in body["tasks"]:
        name, machine = task["id"], where[task["id"]]
        assert machine["id"] in task.get("candidates", machines)
        assert set(task.get("labels", [])) <= set(machine.get("labels", []))
        assert abs(finish[name] - start[name] - task["workload"] / machine["speed"]) <= slack
        assert start[name] >= fetch_seconds(body, task, machine) - slack
        for parent in task.get("parents", []):
            assert start[name] >= finish[parent] + edge_seconds(task, parent, where) - slack
            assert listed_at[parent] < listed_at[name]
    for machine_id in machines:
        queue = [a for a in assignments if a["machine_id"] == machine_id]
        assert all(first["finish"] <= second["start"] for first, second in pairwise(queue))
    assert plan["makespan"] == max(finish.values())
    assert plan["cost"] == pytest.approx(cost_of(body, where, start, finish), rel=1e-9)


def check_answer(body, answer):
    assert answer["plans"]
    for plan in answer["plans"]:
        check_plan(body, plan)
    for faster, cheaper in pairwise(answer["plans"]):
        assert faster["makespan"] < cheaper["makespan"]
        assert faster["cost"] > cheaper["cost"]


def every_point(body):
    """The makespan and cost of every order of the tasks on every choice of machines."""
    tasks, points = body["tasks"], set()
    orders = [
        order
        for order in permutations(tasks)
        if all({*t["parents"]} <= {e["id"] for e in order[:at]} for at, t in enumerate(order))
    ]
    for choice in product(body["machines"], repeat=len(tasks)):
        where = {task["id"]: machine for task, machine in zip(tasks, choice, strict=True)}
        for order in orders:
            start, finish, free = {}, {}, defaultdict(float)
            for task in order:
                name, machine = task["id"], where[task["id"]]
                arrivals = [finish[p] + edge_seconds(task, p, where) for p in task["parents"]]
                start[name] = max([free[machine["id"]], *arrivals])
                finish[name] = start[name] + task["workload"] / machine["speed"]
                free[machine["id"]] = finish[name]
            points.add((max(finish.values()), cost_of(body, where, start, finish)))
    return points


def area_under(points, corner):
    area, ceiling = 0.0, corner[1]
    for makespan, cost in sorted(points):
        if makespan < corner[0] and cost < ceiling:
            area, ceiling = area + (corner[0] - makespan) * (ceiling - cost), cost
    return area


def share_of_exhaustive_front(body, answer):
    """The reference point is a tenth of the front's span past its worst, or of its value."""
    front = []
    for point in sorted(every_point(body)):
        if not front or point[1] < front[-1][1] * (1 - 1e-9):
            front.append(point)
    corner = [max(a) + 0.1 * (max(a) - min(a) or max(a)) for a in zip(*front, strict=True)]
    found = [(plan["makespan"], plan["cost"]) for plan in answer["plans"]]
    return area_under(found, corner) / area_under(front, corner)


def random_body(seed, task_count, machine_count, density=0.4):
    rng = random.Random(seed)
    tasks = []
    for number in range(task_count):
        parents = [task["id"] for task in tasks[-8:] if rng.random() < density]
        inputs = [{"task_id": parent, "size": rng.uniform(0, 3e8)} for parent in parents]
        workload = rng.uniform(20, 600)
        tasks.append(
            {"id": f"t{number}", "workload": workload, "parents": parents, "inputs": inputs}
        )
    rng.shuffle(tasks)
    machines = []
    for number in range(machine_count):
        speed = rng.choice([1, 2, 4, 7])
        price, bandwidth = speed ** rng.choice([1.2, 1.6]), rng.choice([1e7, 5e7, None])
        machines.append(
            {"id": f"m{number}", "speed": speed, "price_per_hour": price, "bandwidth": bandwidth}
        )
    return {"tasks": tasks, "machines": machines, "billing_unit": [1, 60, 300, 3600][seed % 4]}
