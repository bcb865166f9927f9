"""A pool with a virtual clock that is called in process, as `/dispatch` calls it."""

from functools import partial
from math import inf

from service.core.commands import Submission
from service.core.dag import Dag
from service.core.pool import Pool
from service.core.reports import Report
from service.core.resources import resources_from
from service.core.specs import MachineSpec, TaskSpec
from service.policies.rules import EFT
from service.scheduling.filters import first_suitable
from service.scheduling.presence import Presence
from service.scheduling.requests.asks import Ask
from service.scheduling.requests.calls import Call
from service.scheduling.requests.dispatching import dispatch
from service.scheduling.transaction import Transaction
from service.scheduling.waiting_for import Explainer

GIB = 2.0**30


def machine(machine_id, slots=1, speed=1.0, labels=(), **resources):
    return MachineSpec(machine_id, speed, slots, labels, resources=resources_from(resources))


def task(task_id, workload=None, slots=1, parents=(), labels=(), type=None, **resources):
    return TaskSpec(
        task_id, workload, type, parents, slots, labels, resources=resources_from(resources)
    )


def placed(answer):
    return {each.assignment.task_id: each.assignment.machine_id for each in answer.assignments}


class Site:
    """Keeps each engine's cursor, and checks the pool after every call."""

    def __init__(self, *machines, abandon_after=inf, validates=True, policy=EFT):
        """Under `eft`, the dispatching rule decides."""
        self.policy = policy
        self.pool, self.presence = Pool(), Presence(abandon_after=abandon_after)
        self.cursors, self.now, self.validates = {}, 0.0, validates
        self.call(clock="virtual", machines=machines)

    def transaction(self):
        return Transaction(self.pool, presence=self.presence)

    def call(self, engine="", time=None, **parts):
        self.now = self.now if time is None else time
        parts.setdefault("after", self.cursors.get(engine))
        with self.transaction() as transaction:
            call = Call(engine, time=self.now, **parts)
            answer = dispatch(transaction, self.policy, call, wall_time=0.0)
        self.cursors[engine], self.events = answer.cursor, transaction.events
        if self.validates:
            self.pool.validate()
            self.pool.line.validate(partial(first_suitable, self.pool.forecast.table(self.now)))
        return answer

    def submit(self, workflow_id, tasks, engine="", time=None, **terms):
        """Send a workflow, and offer its roots."""
        ready = [Ask(workflow_id, each.id) for each in tasks if not each.parents]
        workflows = [Submission(workflow_id, Dag(tasks), **terms)]
        return self.call(engine, time, workflows=workflows, ready=ready)

    def finish(self, workflow_id, *task_ids, engine="", time=None):
        events = [Report("task_finished", None, workflow_id, each) for each in task_ids]
        return self.call(engine, time, events=events)

    def waiting_for(self, workflow_id, task_id):
        workflow = self.pool.workflow(workflow_id)
        explainer = Explainer(self.pool, self.policy, self.presence, self.now)
        return explainer.waiting_for(workflow, workflow.task(task_id))
