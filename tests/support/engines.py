"""Workflow engines that follow the API's rules over an unreliable network, on a `Ledger`.

None of them looks out for an assignment that it has had before, so the ledger sees any repeat.
"""

from collections import defaultdict
from dataclasses import dataclass

from support.ledger import GIB, Run

NEEDS = [
    *[{}] * 3,
    {"slots": 2},
    {"slots": 4},
    {"slots": 8},
    {"resources": {"memory": 3 * GIB}},
    {"resources": {"memory": 1e9 + 0.1, "licence": 0.1}},
    {"resources": {"memory": 2e11 + 0.7, "licence": 0.3}},
    {"resources": {"memory": 512 * GIB, "licence": 1}},
    *[{"resources": {"gpu": 1}}] * 2,
    {"resources": {"gpu": 2, "memory": 5 * GIB}, "slots": 2},
    {"resources": {"gpu": 4}},
    {"labels": ["ssd"]},
    {"candidates": ["small", "gpu4"]},
]
NO_MACHINE_HAS = {"resources": {"fpga": 1}}


@dataclass(eq=False)
class Job:
    workflow_id: str
    task: dict
    # Blocked, offered, placed, finished or cancelled.
    state: str = "blocked"
    run: Run | None = None
    # Its engine has been told to cancel it, and has not stopped it yet.
    is_stopping: bool = False

    @property
    def key(self):
        return self.workflow_id, self.task["id"]

    @property
    def ids(self):
        return {"workflow_id": self.workflow_id, "task_id": self.task["id"]}

    @property
    def is_live(self):
        return self.run is not None and not self.run.has_ended


def key_of(listed):
    return listed["workflow_id"], listed["task_id"]


class Engine:
    """`send(path, body)` returns an answer, or raises. `world` has `send`, `ledger` and `now`."""

    def __init__(self, name, world, rng):
        self.name, self.world, self.rng = name, world, rng
        self.jobs, self.workflows = {}, {}
        self.outbox = defaultdict(list)
        self.ended_runs = []
        self.failure_rate = rng.choice([0, 0.15])
        self.run_time_factors = [0.5, 1, 1, 1, 2.5]
        self.reports_starts = rng.random() < 0.5
        self.gives_ids, self.gives_times = rng.random() < 0.6, rng.random() < 0.7
        self.ask_again_by = None

    def random_task(self, task_id, earlier=()):
        rng = self.rng
        task = {"id": task_id, **(NO_MACHINE_HAS if rng.random() < 0.02 else rng.choice(NEEDS))}
        task |= rng.choice([{}, {"type": "x"}, *({"workload": w} for w in (0, 2, 10, 10, 60))])
        return task | {"parents": [parent for parent in earlier if rng.random() < 0.25]}

    def submit(self, tasks=None, **terms):
        rng, workflow_id = self.rng, f"{self.name}-{len(self.workflows)}"
        if tasks is None:
            ids = "abcdefg"[: rng.randint(1, 7)]
            tasks = [self.random_task(name, ids[:place]) for place, name in enumerate(ids)]
            terms = {
                "owner": rng.choice([None, "ann", "bob"]),
                "priority": rng.choice([0, 0, 0, 1, -2.5]),
                "deadline": rng.choice([None, None, self.world.now + rng.choice([5, 80])]),
                "open": rng.random() < 0.25,
            }
        self.workflows[workflow_id] = {"id": workflow_id, **terms}
        self.outbox["workflows"].append({"id": workflow_id, "tasks": tasks, **terms})
        self._add_jobs(workflow_id, tasks)
        return workflow_id

    def grow(self):
        """Add a task to an open workflow, or close it."""
        for workflow in [each for each in self.workflows.values() if each.get("open")][:1]:
            earlier = [job.task["id"] for job in self.jobs_of(workflow["id"])]
            tasks = [self.random_task(f"t{len(earlier)}", earlier)]
            self.outbox["tasks"].append({"workflow_id": workflow["id"], "tasks": tasks})
            self._add_jobs(workflow["id"], tasks)
            if self.rng.random() < 0.5:
                self.close(workflow)

    def close(self, workflow):
        workflow["open"] = False
        self.outbox["events"].append({"type": "workflow_closed", "workflow_id": workflow["id"]})

    def cancel_a_workflow(self):
        for workflow in self._one_of(self.workflows.values()):
            for job in self.jobs_of(workflow["id"]):
                if job.state != "finished":
                    self._stop(job, "cancelled")
            workflow["open"] = False
            event = {"type": "workflow_cancelled", "workflow_id": workflow["id"]}
            self.outbox["events"].append(event)

    def cancel_a_task(self):
        for job in self._one_of(self.in_state("blocked", "offered", "placed")):
            self.end(job, "cancelled")

    def reset_a_task(self):
        for job in self._one_of(j for j in self.in_state("offered", "placed") if not j.is_stopping):
            self.world.cancelled.discard(job.key)
            self.world.was_reset.add(job.key)
            self.end(job, "reset")

    def jobs_of(self, workflow_id):
        return [job for job in self.jobs.values() if job.workflow_id == workflow_id]

    def in_state(self, *states):
        return [job for job in self.jobs.values() if job.state in states]

    def note_start(self, job):
        if self.reports_starts:
            where = {"machine_id": job.run.machine_id}
            gpus = {"gpus": sorted(job.run.gpus)} if self.rng.random() < 0.3 else {}
            self._report(job, "started", job.run.start, **where, **gpus)

    def note_end(self, job, time):
        has_failed = self.rng.random() < self.failure_rate
        how = "cancelled" if job.is_stopping else "failed" if has_failed else "finished"
        self.end(job, how, time)

    def note_loss(self, job):
        """Its machine has gone, or has restarted."""
        self.end(job, "cancelled" if job.is_stopping else "failed")

    def end(self, job, how, time=None):
        self._report(job, how, self.world.now if time is None else time)
        self._stop(job, "blocked" if how in ("failed", "reset") else how)
        self._release(job.workflow_id)

    def offer(self, job):
        job.state, job.run = "offered", None

    def _add_jobs(self, workflow_id, tasks):
        self.jobs |= {(workflow_id, task["id"]): Job(workflow_id, task) for task in tasks}
        self._release(workflow_id)

    def _release(self, workflow_id):
        for job in self.jobs_of(workflow_id):
            parents = {self.jobs[workflow_id, name].state for name in job.task.get("parents", ())}
            if job.state == "blocked" and "cancelled" in parents:
                self.end(job, "cancelled")
            elif job.state == "blocked" and parents <= {"finished"}:
                self.offer(job)

    def _report(self, job, kind, time, **more):
        event = {"type": f"task_{kind}", **job.ids, **more}
        if self.gives_ids and job.run:
            event["assignment_id"] = job.run.assignment["assignment_id"]
        self.outbox["events"].append(event | ({"time": time} if self.gives_times else {}))

    def _stop(self, job, state):
        if job.run:
            job.run.has_ended = True
            self.ended_runs.append(job.run)
        job.state, job.run, job.is_stopping = state, None, False

    def _note_ends_as_told(self):
        ledger = self.world.ledger
        ledger.runs = [run for run in ledger.runs if run not in self.ended_runs]
        self.ended_runs = []

    def _run_of(self, assignment, may_queue):
        task = self.jobs[key_of(assignment)].task
        speed = self.world.ledger.machines[assignment["machine_id"]].get("speed", 1)
        seconds = task.get("workload", 7) / speed * self.rng.choice(self.run_time_factors)
        return Run(task, assignment, may_queue, seconds)

    def _take(self, run):
        job = self.jobs[key_of(run.assignment)]
        assert job.state == "offered", f"an assignment for a task that is {job.state}: {job}"
        job.state, job.run = "placed", run
        self.world.ledger.add(run)

    def _one_of(self, items):
        items = list(items)
        return [self.rng.choice(items)] if items else []


class DispatchingEngine(Engine):
    """It keeps what it has to say until it gets an answer, and adds to that meanwhile."""

    def __init__(self, name, world, rng):
        super().__init__(name, world, rng)
        self.cursor = None
        self.lookahead = rng.choice([0, 0, 0, 5])

    def offer(self, job):
        super().offer(job)
        self.outbox["ready"].append(job.ids | {"priority": self.rng.choice([0, 0, 0, 2])})

    def submit(self, tasks=None, **terms):
        """It may also describe a task as it offers it, which makes an open workflow."""
        if tasks or self.rng.random() < 0.85:
            return super().submit(tasks, **terms)
        workflow_id, task = f"{self.name}-{len(self.workflows)}", self.random_task("a")
        self.workflows[workflow_id] = {"id": workflow_id, "open": True}
        self._add_jobs(workflow_id, [task])
        self.outbox["ready"][-1]["task"] = {name: task[name] for name in task if name != "id"}
        self.call(drops_answer=self.rng.random() < 0.5)
        return workflow_id

    def note_loss(self, job):
        """It may also leave that to `place_again`."""
        if job.is_stopping or self.rng.random() < 0.5:
            super().note_loss(job)

    def body(self):
        body = {"engine": self.name, "after": self.cursor, "time": self.world.now}
        return body | {"lookahead": self.lookahead, **self.outbox}

    def call(self, drops_answer=False):
        """Return whether there was anything to say or to hear."""
        had_news = bool(self.outbox)
        self._note_ends_as_told()
        answer = self.world.send("/dispatch", self.body())
        for kind in ("assignments", "unplaceable", "place_again", "cancel"):
            assert {*map(key_of, answer[kind])} <= self.jobs.keys(), "another engine's task"
        runs = []
        for each in answer["assignments"]:
            assert key_of(each) not in self.world.cancelled, f"an operator cancelled it: {each}"
            runs.append(self._run_of(each, self.lookahead > 0 and not each.get("gpus")))
            self.world.ledger.check_issued(runs[-1])
        if not drops_answer:
            self._act_on(answer, runs)
        return had_news or any(answer[kind] for kind in ("assignments", "place_again", "cancel"))

    def sync(self):
        """Send the whole state in place of the reports, and offer again what waits."""
        for job in self.in_state("placed"):
            if not job.is_live:
                self.offer(job)
        workflows = [
            workflow | {"tasks": [*map(_synced, self.jobs_of(workflow["id"]))]}
            for workflow in self.workflows.values()
        ]
        self._note_ends_as_told()
        body = {"engine": self.name, "workflows": workflows, "time": self.world.now}
        self.world.send("/sync", body)
        assert self.world.send("/sync", body)["changes"] == 0
        self.outbox.clear()
        for job in self.in_state("offered"):
            self.offer(job)

    def _act_on(self, answer, runs):
        self.outbox.clear()
        self.cursor, self.ask_again_by = answer["cursor"], answer["ask_again_by"]
        for run in runs:
            self._take(run)
        for job in (self.jobs[key_of(each)] for each in answer["place_again"]):
            assert job.state in ("offered", "placed"), f"it needs no machine: {job}"
            assert not job.is_live, f"it would run twice: {job}"
            self.offer(job)
        for job in (self.jobs[key_of(each)] for each in answer["cancel"]):
            if job.is_live and self.rng.random() < 0.5:
                job.is_stopping = True
            elif job.state != "finished":
                self.end(job, "cancelled")
        for job in self.in_state("offered", "placed"):
            # What has just been offered again is cancelled in the next answer.
            if job.key in self.world.cancelled and job.key not in map(key_of, self.outbox["ready"]):
                assert job.is_stopping, f"an operator's cancel has not reached it: {job}"
        self.outbox = defaultdict(list, {part: each for part, each in self.outbox.items() if each})


class AskingEngine(Engine):
    """It uses the routes from before `/dispatch`, and its workers have queues."""

    def call(self, drops_answer=False):
        world, when = self.world, {"time": self.world.now}
        had_news = bool(self.outbox)
        self._note_ends_as_told()
        for part in ("workflows", "tasks"):
            for body in self.outbox.pop(part, ()):
                world.send(f"/{part}", body | when)
        if events := self.outbox.pop("events", None):
            world.send("/events", {"events": events} | when)
        jobs = [job for job in self.in_state("offered") if world.ledger.could_run(job.task)]
        if not jobs:
            self.ask_again_by = None
            return had_news
        if self.rng.random() < 0.3:
            answer = {"assignments": [world.send("/assign", jobs[0].ids | when)], "deferred": []}
        else:
            body = {"tasks": [job.ids for job in jobs], "defer": self.rng.random() < 0.7}
            answer = world.send("/assign/batch", body | when)
        self.ask_again_by = min((t["offer_again_by"] for t in answer["deferred"]), default=None)
        for each in answer["assignments"]:
            world.ledger.check_issued(run := self._run_of(each, may_queue=True))
            self._take(run)
        return had_news or bool(answer["assignments"])


def _synced(job):
    if job.state != "placed":
        return job.task | {"status": job.state if job.state in _ENDED else "pending"}
    run = job.run
    status = "assigned" if run.start is None else "running"
    where = {"machine_id": run.machine_id, "gpus": sorted(run.gpus) or None}
    return job.task | {"status": status, "started_at": run.start, **where}


_ENDED = ("finished", "cancelled")
