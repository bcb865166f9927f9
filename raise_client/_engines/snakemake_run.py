"""One Snakemake run under the service: reports its jobs, and selects those that may start."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from raise_client._engines import snakemake_jobs as jobs
from raise_client._engines.snakemake_backlog import Attempt, Backlog, Budget
from raise_client._engines.snakemake_graph import Graph, TaskKey
from raise_client._engines.snakemake_jobs import Job
from raise_client._engines.snakemake_loop import Loop
from raise_client._engines.snakemake_markers import Markers
from raise_client._engines.snakemake_nodes import Nodes
from raise_client.adapters import Cancel, Session, Start, Task, Workflow

logger = logging.getLogger("raise_client")


class Run:
    """A ready job goes from a backlog to the service, and with its node to Snakemake.

    Only the thread of Snakemake's loop calls it.
    """

    def __init__(
        self,
        session: Session[TaskKey],
        workflow: Workflow[TaskKey],
        loop: Loop,
        nodes: Nodes,
        markers: Markers,
    ) -> None:
        self._session, self._workflow = session, workflow
        self._loop, self._nodes, self._markers = loop, nodes, markers
        self._graph = Graph(session, workflow, loop.dag, nodes)
        # Each ready job is also in one of the next four.
        self._ready: dict[Job, Attempt] = {}
        self._to_offer, self._to_start = Backlog(), Backlog()
        self._offered: dict[Task[TaskKey], Attempt] = {}
        self._cleared: list[Attempt] = []
        self._running: dict[int, Attempt] = {}
        self._retries: set[Job] = set()
        # Whether Snakemake's limits have ever been tighter than the nodes'.
        self._is_limited = False
        self._dag_size, self._next_refresh = -1, 0.0

    def step(self, ended: Sequence[Job]) -> None:
        """Report what has happened, in one call, and take in the service's orders."""
        dag = self._loop.dag
        has_changed = len(dag) != self._dag_size or any(job.is_checkpoint for job in ended)
        self._dag_size = len(dag)
        with self._session.batch():
            for job in self._markers.done():
                self._report_success(self._running[id(job)])
            for job in ended:
                self._report_end(self._running.pop(id(job)))
            orders = self._session.take_orders()
            if any(isinstance(order, Cancel) for order in orders):
                logger.error("an operator has cancelled this run")
                self._loop.interrupt()
            if self._loop.is_stopping:
                self._forget(list(self._ready.values()))
                return
            if has_changed:
                self._graph.read_dag()
            self._read_ready_jobs(has_changed, bool(ended))
            budget = Budget(self._loop.free)
            for attempt in self._cleared:
                budget.spend(attempt)
            self._carry_out([each for each in orders if isinstance(each, Start)], budget)
            self._hand_out(budget)
        if self._ready:
            self._loop.wake_in(1)

    def select(self, most: int) -> list[Job]:
        selected, self._cleared = self._cleared[:most], self._cleared[most:]
        for attempt in selected:
            job, attempt.selected_at = attempt.job, time.monotonic()
            self._nodes.bind(job, attempt.node)
            if attempt.node and not job.is_local:
                self._markers.watch(job)
            self._running[id(job)] = self._ready.pop(job)
            self._retries.discard(job)
        return [attempt.job for attempt in selected]

    def end(self) -> None:
        if self._loop.has_succeeded:
            self._graph.close()
        else:
            self._session.cancel_workflow(self._workflow)

    def _report_success(self, attempt: Attempt) -> None:
        job, seconds = attempt.job, self._markers.forget(attempt.job)
        if job.is_local:
            seconds = self._loop.heard_at(job) - attempt.selected_at
        if attempt.task and not attempt.task.has_ended:
            self._session.finished(attempt.task, run_time=seconds if attempt.node else None)
        attempt.node = None

    def _report_end(self, attempt: Attempt) -> None:
        job, will_retry = attempt.job, attempt.job.attempt > attempt.number
        if not (will_retry or self._loop.has_given_up_on(job)):
            self._report_success(attempt)
            return
        self._markers.forget(job)
        if will_retry:
            self._retries.add(job)
        if attempt.task:
            self._session.failed(attempt.task)
            if not will_retry:
                self._session.cancelled(attempt.task)

    def _read_ready_jobs(self, has_dag_changed: bool, have_jobs_ended: bool) -> None:
        dag = self._loop.dag
        if has_dag_changed:
            # A checkpoint makes Snakemake forget a retry that waits, and rebuilds its groups.
            self._retries = {j for j in self._retries if all(map(dag.needrun, jobs.members(j)))}
            dag.ready_jobs.update(self._retries)
            known = self._ready.values()
            self._forget([a for a in known if a.job.is_group() or a.job not in dag.ready_jobs])
        if has_dag_changed or have_jobs_ended or len(dag.ready_jobs) != len(self._ready):
            new = sorted(dag.ready_jobs.difference(self._ready), key=jobs.key_of)
            limited = self._loop.free.keys()
            for job, size in zip(new, self._loop.input_sizes(new), strict=True):
                resources, rule = jobs.resources_now(job), jobs.type_of(job)
                demand = {k: n for k, n in job.scheduler_resources.items() if k in limited}
                priority = jobs.priority_of(job)
                attempt = Attempt(job, job.attempt, rule, priority, size, resources, demand)
                self._ready[job] = attempt
                self._describe(attempt)

    def _describe(self, attempt: Attempt) -> None:
        job = attempt.job
        if not jobs.does_nothing(job):
            attempt.needs = self._nodes.needs(job, attempt.resources)
            attempt.task = self._graph.task_for(job, attempt.needs, attempt.resources)
        (self._to_offer if attempt.needs else self._to_start).add(attempt)

    def _forget(self, attempts: Iterable[Attempt]) -> None:
        if not (gone := {*attempts}):
            return
        for task in (attempt.task for attempt in gone if attempt.task):
            self._offered.pop(task, None)
            self._session.reset(task)
        self._ready = {each.job: each for each in self._ready.values() if each not in gone}
        self._cleared = [each for each in self._cleared if each not in gone]
        for backlog in (self._to_offer, self._to_start):
            for attempt in backlog.take_all():
                if attempt not in gone:
                    backlog.add(attempt)

    def _carry_out(self, starts: Sequence[Start[TaskKey]], budget: Budget) -> None:
        must_withdraw = are_offers_outdated = False
        for start in starts:
            attempt, node = self._offered.get(start.task), start.machine_id
            if attempt is None:
                continue
            if start.refusal:
                logger.warning("%s starts without the service: %s", start.task.id, start.refusal)
                self._to_start.add(self._offered.pop(start.task))
            elif node is None:
                must_withdraw = True
            elif not self._nodes.is_usable(node):
                self._nodes.refresh(other=node)
                are_offers_outdated = True
            elif budget.covers(attempt):
                self._clear(self._offered.pop(start.task), node, budget)
            else:
                must_withdraw = self._is_limited = True
        if time.monotonic() >= self._next_refresh:
            self._next_refresh = time.monotonic() + 1
            are_offers_outdated |= self._nodes.refresh()
        if must_withdraw or are_offers_outdated:
            while self._offered:
                task, attempt = self._offered.popitem()
                self._session.reset(task)
                self._to_offer.add(attempt)
        if are_offers_outdated:
            for attempt in (*self._to_offer.take_all(), *self._to_start.take_all()):
                self._describe(attempt)

    def _hand_out(self, budget: Budget) -> None:
        """Start the jobs that the service will not place, and offer it the others."""
        loads: defaultdict[str, Counter[str]] = defaultdict(Counter)
        budgets: defaultdict[str, Budget] = defaultdict(lambda: Budget(budget.free))

        def count(attempt: Attempt) -> None:
            if attempt.needs and attempt.node:
                loads[attempt.node].update(attempt.needs.amounts)

        def starts(attempt: Attempt) -> bool:
            if not budget.covers(attempt):
                return False
            needs = attempt.needs
            has_room, node = self._nodes.choose(needs, loads) if needs else (True, None)
            if has_room:
                self._clear(attempt, node, budget)
                count(attempt)
            return has_room

        def offers(attempt: Attempt) -> bool:
            # Under a limit, each rule offers only what could start, or it would hold idle nodes.
            if self._is_limited and not budgets[attempt.rule].covers(attempt):
                return False
            budgets[attempt.rule].spend(attempt)
            assert attempt.task
            self._offered[attempt.task] = attempt
            is_bound = attempt.needs and attempt.needs.node
            self._session.offer(
                attempt.task,
                priority=attempt.priority,
                size=attempt.size,
                candidates=None if is_bound else self._nodes.candidates_for(attempt.resources),
            )
            return True

        has_control = self._session.has_control
        for attempt in () if has_control else (*self._running.values(), *self._cleared):
            count(attempt)
        self._to_start.take_while(starts)
        for attempt in self._offered.values() if self._is_limited else ():
            budgets[attempt.rule].spend(attempt)
        self._to_offer.take_while(offers if has_control else starts)

    def _clear(self, attempt: Attempt, node: str | None, budget: Budget) -> None:
        """Let a job start at Snakemake's next selection."""
        budget.spend(attempt)
        attempt.node = node
        self._cleared.append(attempt)
        if attempt.task and node:
            self._session.placed(attempt.task, node)
