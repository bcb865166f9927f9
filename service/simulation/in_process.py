"""A policy and the core state machine, as a scheduler that the simulated engine can call."""

from collections import Counter
from collections.abc import Iterator, Sequence

from service.core import commands
from service.core.events import MachinesDeclared, MachineSpec, TaskFinished, WorkflowSubmitted
from service.core.pool import Pool
from service.policies.base import Policy
from service.simulation import engine
from service.simulation.scenario import Arrival, Outcome, Scenario


class InProcessScheduler:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.pool = Pool(finished_tasks_kept=0)
        self.answers_by_policy: Counter[str] = Counter()

    def declare(self, machines: Sequence[MachineSpec]) -> None:
        self.pool.apply(MachinesDeclared("virtual", tuple(machines)))

    def submit(self, arrival: Arrival) -> None:
        self.pool.apply(WorkflowSubmitted(*arrival))

    def assign(
        self, workflow_id: str, task_ids: list[str], now: float
    ) -> Iterator[tuple[str, str]]:
        pool = self.pool
        workflow = pool.workflow(workflow_id)
        for task in self.policy.order([workflow.task(task_id) for task_id in task_ids]):
            decision = self.policy.decide(pool, task, now)
            pool.apply(
                commands.assign_task(
                    pool, task, decision.machine, now, decision.policy, decision.model_version
                )
            )
            self.answers_by_policy[decision.policy] += 1
            yield task.id, decision.machine.id

    def finish(self, workflow_id: str, task_id: str, now: float) -> None:
        self.pool.apply(TaskFinished(now, workflow_id, task_id))


def simulate(scenario: Scenario, policy: Policy) -> Outcome:
    return engine.run(scenario, InProcessScheduler(policy))
