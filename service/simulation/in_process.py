"""A policy and the service's own request handling, without HTTP or a journal."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

from service.core.events import MachinesDeclared, SharesSet, TaskAssigned
from service.core.pool import Pool
from service.core.reports import Report
from service.core.specs import MachineSpec
from service.core.state import FINISHED_TASKS_KEPT
from service.policies.base import Policy
from service.scheduling.filters import NoMachineFitsError
from service.scheduling.presence import Presence
from service.scheduling.requests import assigning, dispatching, reporting, syncing
from service.scheduling.requests.asks import Ask, look_up
from service.scheduling.requests.calls import Call
from service.scheduling.transaction import Transaction
from service.simulation import engine
from service.simulation.scenario import Arrival, Outcome, Scenario
from service.simulation.scheduler import Orders, Placement


class InProcessScheduler:
    def __init__(self, policy: Policy, learns_estimates: bool = True) -> None:
        self.policy = policy
        # A simulation never asks about ended workflows, so it keeps few.
        self.pool = Pool(FINISHED_TASKS_KEPT // 100, learns_estimates)
        self._presence = Presence()
        self.answers_by_policy: Counter[str] = Counter()

    def transaction(self) -> AbstractContextManager[Transaction]:
        return Transaction(self.pool, presence=self._presence)

    def declare(self, machines: Sequence[MachineSpec], now: float) -> None:
        with self.transaction() as transaction:
            transaction.stage(MachinesDeclared("virtual", tuple(machines), now))

    def set_shares(self, weights: Mapping[str, float]) -> None:
        with self.transaction() as transaction:
            transaction.stage(SharesSet(dict(weights)))

    def submit(self, arrival: Arrival) -> None:
        with self.transaction() as transaction:
            transaction.stage(arrival.submission.event(arrival.time))

    def assign_each(self, asks: Sequence[Ask], now: float) -> Iterator[Placement]:
        if self.policy.ranked and not asks[0].spec:
            asks = sorted(asks, key=lambda ask: look_up(self.pool, ask).task.urgency)
        for ask in asks:
            try:
                with self.transaction() as transaction:
                    placed = assigning.assign(transaction, self.policy, ask, now)
            except NoMachineFitsError:
                continue
            yield self._counted(placed.assignment)

    def assign_batch(
        self, asks: Sequence[Ask], now: float, defer: bool
    ) -> tuple[list[Placement], float | None]:
        with self.transaction() as transaction:
            batch = assigning.assign_batch(transaction, self.policy, asks, now, defer)
        again = min((deferred.offer_again_by for deferred in batch.deferred), default=None)
        return [self._counted(placed.assignment) for placed in batch.placed], again

    def dispatch(self, call: Call) -> Orders:
        with self.transaction() as transaction:
            answer = dispatching.dispatch(transaction, self.policy, call, wall_time=0.0)
        placements = [self._counted(placed.assignment) for placed in answer.assignments]
        return Orders(
            placements, answer.cursor, answer.ask_again_by, answer.place_again, answer.cancel
        )

    def report(self, report: Report) -> list[tuple[str, str]]:
        with self.transaction() as transaction:
            receipt = reporting.apply_reports(transaction, [report], wall_time=0.0)
        return [task.key for task in receipt.place_again]

    def sync(self, state: syncing.EngineState, now: float) -> None:
        with self.transaction() as transaction:
            syncing.sync(transaction, state, "virtual", now)

    def _counted(self, answer: TaskAssigned) -> Placement:
        self.answers_by_policy[answer.policy] += 1
        return Placement(
            answer.workflow_id, answer.task_id, answer.machine_id, answer.assignment_id, answer.gpus
        )


def simulate(scenario: Scenario, policy: Policy, learns_estimates: bool = True) -> Outcome:
    return engine.run(scenario, InProcessScheduler(policy, learns_estimates))
