"""Every request and event, mixed, repeated and reordered, against the real app and journal."""

from contextlib import closing

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from service.api import predictions
from service.api.app import create_app
from service.settings import Settings
from service.storage.formats.snapshots import decode_snapshot, encode_snapshot
from service.storage.journaled_pool import JournaledPool
from service.storage.recovery import compact
from support.direct_client import DirectClient

MACHINES, WORKFLOWS, TASKS = ["m0", "m1", "m2"], ["w0", "w1"], ["a", "b", "c", "d"]
TASK_EVENTS = ["task_started", "task_finished", "task_failed", "task_cancelled", "task_reset"]
DESCRIPTIONS = {
    "a": {"workload": 10, "type": "x"},
    "b": {"type": "y", "slots": 2},
    "c": {"workload": 5, "parents": ["a"], "inputs": [{"size": 8, "task_id": "a"}]},
    "d": {"workload": 0, "parents": ["a", "b"], "labels": ["gpu"]},
}
machine_ids, workflow_ids, task_ids = map(st.sampled_from, (MACHINES, WORKFLOWS, TASKS))
machine_bodies = st.fixed_dictionaries(
    {"id": machine_ids},
    optional={
        "speed": st.sampled_from([0.5, 2]),
        "slots": st.integers(1, 3),
        "labels": st.just(["gpu"]),
        "bandwidth": st.just(4),
        "available_until": st.just(300),
    },
)


def listed(task_id):
    return {"id": task_id, **DESCRIPTIONS[task_id]}


def picture(pool, now):
    """Everything that a later answer could depend on."""
    timelines = pool.forecast.timelines(now)
    workflows = {**pool.finished, **pool.running}.values()
    return {
        "pool": (
            pool.now,
            pool.assignment_count,
            pool.total_flowtime,
            pool.unplaced_work,
            [*pool.running],
        ),
        "machines": [
            (
                m.spec,
                m.state,
                m.speed,
                len(m.running),
                m.last_release,
                m.failures_in_a_row,
                m.last_tried,
            )
            for m in pool.fleet.by_id.values()
        ],
        "queues": [
            ([task.key for task in line.tasks], [*line.starts], [*line.finishes], [*line.free_at])
            for line in (timelines[machine.id] for machine in pool.fleet.machines)
        ],
        "workflows": [
            (w.id, w.status, [*w.paths.frontier], w.quiet_until, pool.projected_finish(w, now))
            for w in pool.running.values()
        ],
        "tasks": [
            (
                t.spec,
                t.status,
                t.assignment,
                t.workload,
                t.failed_on,
                t.defer_deadline,
                t.parents_finish_at,
            )
            for w in workflows
            for t in w.tasks
        ],
        "estimates": predictions.types(pool, 1000),
    }


def assert_same(restored, original, now):
    assert picture(restored, now) == picture(original, now)


class Service(RuleBasedStateMachine):
    def __init__(self, client):
        super().__init__()
        self.client, self.scheduler = client, client.scheduler
        client.request("DELETE", "/pool?pool=default")
        self.last_saved = None
        self.now = 0.0
        self.sent = []
        self.held_back = []
        self.answers = {}
        self.accepted = set()
        self.sizes = {}

    @property
    def pool(self):
        return self.scheduler.pool("default")

    def post(self, path, body):
        before, pool = picture(self.pool, self.now), self.pool
        status, answer = self.client.request("POST", path, body)
        assert status in (200, 404, 409, 422), answer
        if status != 200:
            assert picture(self.pool, self.now) == before, "a refusal changed something"
            assert self.pool is pool, "a refusal came after the first change"
            return None
        self.sent.append((path, body))
        for assignment in answer.get("assignments", [answer] if path == "/assign" else []):
            self.check_assignment(assignment)
        self.accepted |= {(w.id, t.id) for w in self.pool.running.values() for t in w.tasks}
        return answer

    def check_assignment(self, answer):
        assert answer["policy"] != "eft", "the model failed"
        assert self.answers.setdefault(answer["assignment_id"], answer) == answer

    @initialize()
    def start(self):
        machines = [
            {"id": "m0", "speed": 1, "slots": 2, "labels": ["gpu"]},
            {"id": "m1", "speed": 2},
        ]
        self.post("/machines", {"machines": machines, "clock": "virtual"})
        self.post("/workflows", {"id": "w0", "tasks": [*map(listed, TASKS)], "time": 0})
        self.post("/workflows", {"id": "w1", "tasks": [listed("a")], "open": True, "time": 0})

    @rule(seconds=st.sampled_from([0.5, 3, 20, 700]))
    def wait(self, seconds):
        self.now += seconds

    @rule(machine=machine_bodies)
    def declare(self, machine):
        self.post("/machines", {"machines": [machine], "time": self.now})

    @rule(tasks=st.lists(task_ids, min_size=1, max_size=3))
    def grow(self, tasks):
        self.post("/tasks", {"workflow_id": "w1", "tasks": [*map(listed, tasks)], "time": self.now})

    @rule(workflow=workflow_ids, task=task_ids, inline=st.booleans())
    def assign(self, workflow, task, inline):
        body = {"workflow_id": workflow, "task_id": task, "time": self.now}
        body |= {"task": DESCRIPTIONS[task]} if inline else {}
        if first := self.post("/assign", body):
            assert self.post("/assign", body) == first

    @rule(asks=st.lists(st.tuples(workflow_ids, task_ids), max_size=5), defer=st.booleans())
    def assign_batch(self, asks, defer):
        asks = [ask for ask in asks if ask in self.accepted]
        tasks = [{"workflow_id": workflow, "task_id": task} for workflow, task in asks]
        if answer := self.post("/assign/batch", {"tasks": tasks, "defer": defer, "time": self.now}):
            answered = [(t["workflow_id"], t["task_id"]) for part in answer.values() for t in part]
            assert sorted(answered) == sorted(set(asks)), "a task is lost or answered twice"

    @rule(
        data=st.data(),
        kind=st.sampled_from([*TASK_EVENTS, "task_finished", "task_failed"]),
        machine=st.none() | machine_ids,
        flag=st.booleans(),
        late=st.booleans(),
    )
    def report_task(self, data, kind, machine, flag, late):
        event = {"type": kind, "machine_id": machine, "time": self.now}
        if self.answers and data.draw(st.integers(0, 3)):
            answer = data.draw(st.sampled_from(list(self.answers.values())[-4:]))
            event |= {key: answer[key] for key in ("workflow_id", "task_id", "assignment_id")}
        else:
            event |= {"workflow_id": data.draw(workflow_ids), "task_id": data.draw(task_ids)}
        if kind == "task_cancelled":
            event["still_running"] = flag
        elif kind == "task_finished" and flag:
            event["started_at"] = self.now * 0.9
        self.report(event, late)

    @rule(
        kind=st.sampled_from(["draining", "restarted", "lost"]),
        machine=machine_ids,
        late=st.booleans(),
    )
    def report_machine(self, kind, machine, late):
        self.report({"type": f"machine_{kind}", "machine_id": machine, "time": self.now}, late)

    @precondition(lambda self: len(self.sent) > 12)
    @rule(workflow=workflow_ids, ending=st.sampled_from([None, True, False]), late=st.booleans())
    def report_workflow(self, workflow, ending, late):
        event = {"type": "workflow_closed", "workflow_id": workflow, "time": self.now}
        cancelled = {"type": "workflow_cancelled", "still_running": ending}
        self.report(event if ending is None else event | cancelled, late)

    def report(self, event, late):
        if late:
            self.held_back.append(event)
            return
        machine = self.pool.fleet.by_id.get(event.get("machine_id"))
        wanted = {t.key for t in machine.queue if not t.done} if machine else set()
        if answer := self.post("/events", {"events": [event]}):
            if event["type"] in ("machine_lost", "machine_restarted") and answer["applied"]:
                assert {tuple(task.values()) for task in answer["place_again"]} >= wanted
                assert not any(
                    self.pool.workflow(t["workflow_id"]).task(t["task_id"]).placed
                    for t in answer["place_again"]
                )
            before = picture(self.pool, self.now)
            again = self.post("/events", {"events": [event]})
            if not any(w.ended == "abandoned" for w in self.pool.finished.values()):
                assert (again["applied"], picture(self.pool, self.now)) == ([], before)

    @precondition(lambda self: self.held_back)
    @rule(random=st.randoms(use_true_random=False))
    def deliver_late(self, random):
        random.shuffle(self.held_back)
        self.post("/events", {"events": self.held_back})
        self.held_back = []

    @rule(data=st.data())
    def repeat_an_old_request(self, data):
        self.post(*data.draw(st.sampled_from(self.sent)))

    @rule(
        machines=st.lists(machine_bodies, min_size=1, unique_by=lambda machine: machine["id"]),
        statuses=st.lists(
            st.sampled_from(["pending", "assigned", "running", "finished", "cancelled"]),
            min_size=8,
            max_size=8,
        ),
        draining=st.booleans(),
    )
    def sync(self, machines, statuses, draining):
        machines[0] = machines[0] | {"draining": draining}
        states, workflows = iter(statuses), []
        for workflow in WORKFLOWS:
            tasks = [listed(task) | {"status": next(states)} for task in TASKS]
            for number, task in enumerate(tasks):
                if task["status"] in ("assigned", "running"):
                    task["machine_id"] = machines[number % len(machines)]["id"]
            workflows.append({"id": workflow, "tasks": tasks, "open": workflow == "w1"})
        body = {"machines": machines, "workflows": workflows, "time": self.now}
        if self.post("/sync", body):
            for workflow in workflows:
                ours = self.pool.workflow(workflow["id"])
                for theirs in workflow["tasks"] if not ours.ended else []:
                    task = ours.task(theirs["id"])
                    assert task.machine_id == theirs.get("machine_id")
                    assert task.done == (theirs["status"] in ("finished", "cancelled"))
            assert self.post("/sync", body)["changes"] == 0

    @invariant()
    def the_pool_is_valid_and_no_task_is_lost(self):
        pool = self.pool
        pool.validate()
        ended = [task for workflow in pool.finished.values() for task in workflow.tasks]
        assert not any(task.machine_id for task in ended)
        running = [task for workflow in pool.running.values() for task in workflow.tasks]
        assert self.accepted <= {task.key for task in ended + running}

    @invariant()
    def no_machine_is_overfilled_by_the_service(self):
        for machine in self.pool.fleet.by_id.values():
            # Only the engine, or a machine that has shrunk, can overfill it.
            self.sizes.setdefault(machine.id, set()).add(machine.spec.slots)
            if machine.busy_slots > machine.spec.slots == max(self.sizes[machine.id]):
                assert all(task.start_reported for task in machine.running)

    @invariant()
    def a_snapshot_holds_the_whole_state(self):
        saved = encode_snapshot(self.pool)
        if (saved, self.now) == self.last_saved:
            return
        self.last_saved = saved, self.now
        restored = decode_snapshot(saved)
        restored.validate()
        assert encode_snapshot(restored) == saved
        assert_same(restored, self.pool, self.now)

    def teardown(self):
        replayed = JournaledPool("default", self.scheduler.store).current()
        assert picture(replayed, self.now) == picture(self.pool, self.now)
        compact(self.scheduler.store, "default")
        assert_same(JournaledPool("default", self.scheduler.store).current(), self.pool, self.now)
        cancellations = [{"type": "workflow_cancelled", "workflow_id": w} for w in WORKFLOWS]
        self.post("/events", {"events": cancellations})
        assert not self.pool.running
        assert not any(machine.queue for machine in self.pool.fleet.by_id.values())


def test_any_order(tmp_path):
    app = create_app(Settings(data_dir=tmp_path, learner="off", abandon_after=500))
    # Shrinking a failure would take minutes.
    quick = settings(max_examples=80, stateful_step_count=50, phases=[Phase.generate])
    with closing(DirectClient(app)) as client:
        run_state_machine_as_test(lambda: Service(client), settings=quick)
