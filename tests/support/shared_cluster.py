"""Several engines and an operator on one pool, at random, in simulated time."""

import random
from math import inf

from support.engines import AskingEngine, DispatchingEngine
from support.ledger import MACHINES, Ledger

# Where a wall clock starts. The test must have the service's clock follow `now`.
UNIX_TIME = 1.7e9


class SharedCluster:
    """The same seed does the same things, for as long as `send(path, body)` answers the same."""

    def __init__(self, seed, send, machines=MACHINES, names=None, clock="virtual"):
        self.rng = rng = random.Random(seed)
        self.send, self.now = send, 0.0 if clock == "virtual" else UNIX_TIME
        self.ledger = Ledger(machines)
        # The tasks that an operator has cancelled, and those that a reset may have brought back.
        self.cancelled, self.was_reset = set(), set()
        self.dispatching = [
            DispatchingEngine(name, self, rng) for name in names or "pqr"[: rng.randint(1, 3)]
        ]
        has_asking = names is None and rng.random() < 0.4
        self.engines = [*self.dispatching, *[AskingEngine("old", self, rng)] * has_asking]
        send("/machines", {"machines": machines, "clock": clock})

    def step(self):
        rng = self.rng
        self.advance_to(self.now + rng.choice([0, 0, 0.5, 1, 3, 9]))
        engine, dispatching = rng.choice(self.engines), rng.choice(self.dispatching)
        actions = {
            engine.call: 30,
            lambda: engine.call(drops_answer=True): 20,
            engine.submit: 12,
            engine.grow: 4,
            engine.cancel_a_task: 1,
            engine.cancel_a_workflow: 1,
            engine.reset_a_task: 2,
            dispatching.sync: 2,
            lambda: self._cancel(dispatching): 3,
            lambda: self._amend(engine): 2,
            self._change_a_machine: 4,
            self._set_shares: 1,
            self._fall_silent: 0.3,
        }
        rng.choices([*actions], [*actions.values()])[0]()
        self._start_what_can()

    def advance_to(self, time):
        while (job := self._next_to_end()) and (end := _end_of(job[1])) <= time:
            self.now = end
            job[0].note_end(job[1], end)
            self._start_what_can()
        self.now = time

    def settle(self):
        """Have the engines call until nothing more happens at this moment."""
        for _ in range(100):
            had_news = [engine.call() for engine in self.engines]
            self._start_what_can()
            if not any(had_news):
                return
        raise AssertionError("the engines and the service do not come to rest")

    def next_moment(self):
        """When an engine would call next: at a task's end, or at the time that it was given."""
        times = [engine.ask_again_by for engine in self.engines if engine.ask_again_by is not None]
        assert all(time > self.now for time in times), "ask_again_by has passed already"
        job = self._next_to_end()
        return min([*times, _end_of(job[1]) if job else inf])

    def drain(self):
        """With no more faults or arrivals, run until no engine has any reason to call."""
        self.now += 1
        for engine in self.engines:
            for workflow in engine.workflows.values():
                if workflow.get("open"):
                    engine.close(workflow)
        for _ in range(2000):
            self.settle()
            if (time := self.next_moment()) == inf:
                return
            self.advance_to(time)
        raise AssertionError("the engines are asked to call for ever")

    def assert_all_that_can_has_run(self):
        for job in self.jobs():
            assert job.state != "placed", f"its engine never heard that its machine went: {job}"
            assert job.state != "offered" or not self.ledger.could_run(job.task), f"it waits: {job}"
        for engine in self.dispatching:
            standing = self.send("/dispatch", {"engine": engine.name})
            assert standing["assignments"] == standing["place_again"] == standing["cancel"] == []

    def jobs(self):
        return [job for engine in self.engines for job in engine.jobs.values()]

    def _next_to_end(self):
        running = [
            (engine, job)
            for engine in self.engines
            for job in engine.in_state("placed")
            if job.is_live and job.run.start is not None
        ]
        return min(running, key=lambda pair: _end_of(pair[1]), default=None)

    def _job_of(self, run):
        return next((e, job) for e in self.engines for job in e.jobs.values() if job.run is run)

    def _start_what_can(self):
        for run in self.ledger.start_what_can(self.now):
            engine, job = self._job_of(run)
            engine.note_start(job)

    def _report(self, **event):
        """Send an operator's event, by either route, and perhaps twice."""
        body = {"events": [event | {"time": self.now}], "time": self.now}
        path, more = self.rng.choice([("/events", {}), ("/dispatch", {"engine": "operator"})])
        for _ in range(self.rng.choice([1, 1, 2])):
            self.send(path, body | more)

    def _known_jobs(self, engine):
        """Those that the service is sure to have."""
        unsent = {each.get("id") or each["workflow_id"] for each in _unsent_work(engine)}
        jobs = engine.in_state("blocked", "offered", "placed")
        return [job for job in jobs if job.workflow_id not in unsent]

    def _cancel(self, engine):
        if not (jobs := self._known_jobs(engine)):
            return
        job = self.rng.choice(jobs)
        if self.rng.random() < 0.5:
            self._report(type="task_cancelled", **job.ids)
            self.cancelled |= {job.key} - self.was_reset
        else:
            self._report(type="workflow_cancelled", workflow_id=job.workflow_id)
            self.cancelled |= {each.key for each in jobs if each.workflow_id == job.workflow_id}

    def _amend(self, engine):
        if jobs := self._known_jobs(engine):
            changes = [{"priority": 3}, {"deadline": self.now + 20}, {"deadline": None}]
            workflow_id = self.rng.choice(jobs).workflow_id
            self._report(
                type="workflow_changed", workflow_id=workflow_id, **self.rng.choice(changes)
            )

    def _set_shares(self):
        self.send("/pool", {"shares": self.rng.choice([{}, {"ann": 3}, {"ann": 0.5, "bob": 2}])})

    def _fall_silent(self):
        """No engine calls for days, so the service abandons their workflows."""
        self.advance_to(self.now + 300_000)
        self.ledger.runs.clear()
        self._change_a_machine()

    def _change_a_machine(self):
        # Only its time tells whether a machine's event came before or after a task's.
        self.advance_to(self.now + 0.125)
        self._report_a_change()
        self.advance_to(self.now + 0.125)

    def _report_a_change(self):
        ledger, name = self.ledger, self.rng.choice([*self.ledger.machines])
        change = self.rng.choice(["lost", "restarted", "draining", "cordoned", "declared"])
        if name in ledger.cordoned and self.rng.random() < 0.7:
            change = "uncordoned"
        elif name in ledger.lost | ledger.draining and change != "cordoned":
            change = self.rng.choice(["declared", "restarted"])
        if change == "declared":
            self.send("/machines", {"machines": [ledger.machines[name]], "time": self.now})
        else:
            self._report(type=f"machine_{change}", machine_id=name)
        if change in ("cordoned", "uncordoned"):
            ledger.cordoned = ledger.cordoned - {name} | ({name} if change == "cordoned" else set())
            return
        ledger.lost = ledger.lost - {name} | ({name} if change == "lost" else set())
        ledger.draining = ledger.draining - {name} | ({name} if change == "draining" else set())
        for run in ledger.clear(name) if change in ("lost", "restarted") else ():
            engine, job = self._job_of(run)
            engine.note_loss(job)


def _end_of(job):
    return job.run.start + job.run.seconds


def _unsent_work(engine):
    return [*engine.outbox.get("workflows", ()), *engine.outbox.get("tasks", ())]
