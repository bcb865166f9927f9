"""An independent reading of the leasing model, on the JSON alone. It shares no planner code."""

import math
import random
from collections import defaultdict
from fractions import Fraction
from functools import cache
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
    if body.get("billing") == "span":
        for machine_id in leases:
            names = [name for name, machine in where.items() if machine["id"] == machine_id]
            leases[machine_id] = [(min(map(start.get, names)), max(map(finish.get, names)))]
    unit, cost = body.get("billing_unit", 3600), 0.0
    for machine in body["machines"]:
        spans = leases[machine["id"]]
        moments = sorted({moment for span in spans for moment in span})
        held = sum(b - a for a, b in pairwise(moments) if any(s <= a < e for s, e in spans))
        cost += math.ceil(held / unit * (1 - 1e-12)) * unit * machine["price_per_hour"] / 3600
    return cost


def amounts_of(holder):
    """A task's needs or a machine's capacity, as exact decimals."""
    amounts = {"slots": holder.get("slots", 1), **(holder.get("resources") or {})}
    return {name: Fraction(str(amount)) for name, amount in amounts.items()}


def have_room(tasks, machine):
    free = defaultdict(int, amounts_of(machine))
    for task in tasks:
        for name, amount in amounts_of(task).items():
            free[name] -= amount
    return min(free.values()) >= 0


def may_run(task, machine):
    return (
        machine["id"] in (task.get("candidates") or [machine["id"]])
        and set(task.get("labels", [])) <= set(machine.get("labels", []))
        and have_room([task], machine)
    )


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
        assert may_run(task, machine)
        assert abs(finish[name] - start[name] - task["workload"] / machine["speed"]) <= slack
        assert start[name] >= fetch_seconds(body, task, machine) - slack
        for parent in task.get("parents", []):
            assert start[name] >= finish[parent] + edge_seconds(task, parent, where) - slack
            assert listed_at[parent] < listed_at[name]
    assert [*start.values()] == sorted(start.values())
    tasks, running = {task["id"]: task for task in body["tasks"]}, defaultdict(list)
    for name, now in start.items():
        machine = where[name]
        beside = running[machine["id"]] = [n for n in running[machine["id"]] if finish[n] > now]
        # A task of no length may slip in before those that start at the same moment.
        others = [n for n in beside if finish[name] > now or start[n] < now]
        assert have_room([tasks[n] for n in (*others, name)], machine), f"{name} overfills"
        beside.append(name)
    assert plan["makespan"] == max(finish.values())
    assert plan["cost"] == pytest.approx(cost_of(body, where, start, finish), rel=1e-9)


def check_answer(body, answer):
    assert answer["plans"]
    for plan in answer["plans"]:
        check_plan(body, plan)
    for faster, cheaper in pairwise(answer["plans"]):
        assert faster["makespan"] < cheaper["makespan"]
        assert faster["cost"] > cheaper["cost"]


def list_schedule_point(body, machine, priority):
    """The makespan and cost of starting, whenever there is room, the first ready task that fits."""
    waiting = sorted(body["tasks"], key=priority)
    fetched = {task["id"]: fetch_seconds(body, task, machine) for task in waiting}
    start, finish, running, now = {}, {}, [], 0.0
    while waiting:
        running = [task for task in running if finish[task["id"]] > now]
        done = {name for name in finish if finish[name] <= now}
        for task in [*waiting]:
            is_ready = fetched[task["id"]] <= now and done >= {*task.get("parents", [])}
            if is_ready and have_room([*running, task], machine):
                start[task["id"]] = now
                finish[task["id"]] = now + task["workload"] / machine["speed"]
                running.append(task)
                waiting.remove(task)
        arrivals = [fetched[task["id"]] for task in waiting if fetched[task["id"]] > now]
        now = min([finish[task["id"]] for task in running] + arrivals)
    return max(finish.values()), cost_of(body, dict.fromkeys(start, machine), start, finish)


def list_schedule_points(body):
    """Those of each machine that fits every task: longest path first, and in the given order."""
    workloads = {task["id"]: task["workload"] for task in body["tasks"]}

    @cache
    def path(name):
        children = [task["id"] for task in body["tasks"] if name in task.get("parents", [])]
        return workloads[name] + max(map(path, children), default=0)

    return [
        list_schedule_point(body, machine, priority)
        for machine in body["machines"]
        if all(may_run(task, machine) for task in body["tasks"])
        for priority in (lambda task: -path(task["id"]), lambda task: 0)
    ]


def check_matches(answer, points):
    """Check that for each point, some plan is no slower and no dearer."""
    for makespan, cost in points:
        assert any(
            plan["makespan"] <= makespan * (1 + 1e-9) and plan["cost"] <= cost * (1 + 1e-9)
            for plan in answer["plans"]
        ), f"no plan is as good as {makespan} s for {cost}"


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


def random_instances_body(seed, task_count, type_count, density=0.2):
    """Tasks with cores, memory, GPUs and licences, on pairs of machines. The first fits all."""
    body, rng = random_body(seed, task_count, type_count, density), random.Random(-seed - 1)
    for task in body["tasks"]:
        task["slots"] = rng.choice([1, 1, 2, 3, 4])
        task["resources"] = {
            "memory": rng.choice([0, 1, 2, 6, 14]) * 2**30,
            "gpu": int(rng.random() < 0.1),
            "licence": rng.choice([0, 0, 0.1, 0.2]),
        }
        if rng.random() < 0.1:
            task["inputs"].append({"size": rng.uniform(0, 3e9)})
    for number, machine in enumerate(body["machines"]):
        machine["slots"] = slots = rng.choice([1, 2, 4, 8, 16] if number else [4, 8])
        machine["price_per_hour"] *= slots * rng.uniform(0.08, 0.12)
        machine["resources"] = {
            "memory": slots * rng.choice([2, 4, 8] if number else [4]) * 2**30,
            "gpu": rng.choice([0, 1, 1, 2]) if number else 1,
            "licence": rng.choice([0.3, 1]),
        }
    body["machines"] += [{**each, "id": f"{each['id']}-twin"} for each in body["machines"]]
    return {**body, "billing": ["span", "span", "held"][seed % 3]}
