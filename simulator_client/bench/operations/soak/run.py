"""One soak: the work, the faults and the measuring go on side by side, until all are done."""

import time
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

import psutil

from raise_client import UnavailableError
from simulator_client.bench.operations.soak.cluster import Cluster
from simulator_client.bench.operations.soak.deployment import Deployment
from simulator_client.bench.operations.soak.faults import Fault, Faults
from simulator_client.bench.operations.soak.ledger import Ledger
from simulator_client.bench.operations.soak.pacing import Pacer
from simulator_client.bench.operations.soak.waiting import Waiter
from simulator_client.bench.operations.soak.workload import NODES
from simulator_client.files.errors import Remark

ENGINES_GROWTH = "engines' growth"
_SECONDS_BETWEEN_ORDERS = 0.05
_SECONDS_BETWEEN_SAMPLES, _SECONDS_BETWEEN_REMARKS = 1.0, 60.0
_ROWS = 10
# Faults fall in this first part of a soak.
_PART_WITH_FAULTS = 0.9


@dataclass(frozen=True)
class Plan:
    """A soak lasts until it has had this many seconds and workflows, and all of its faults."""

    seconds: float
    workflows: int
    # Each fault of the service comes once in a round.
    rounds: int
    flags: Sequence[str]
    seed: int = 0
    # The share of one core for the servers together, without their learner.
    server_cpu: float = 0.2
    cluster_faults_a_round: int = 3
    # The longest that an engine or a node is away. An engine loses its turn after 30 s.
    longest_absence: float = 45.0
    # How long any one wait may last, which is as long as the service waits for a learner's step.
    # It only ends a hang, so that a busy machine fails no check.
    patience: float = 1800.0


@dataclass
class Outcome:
    ledger: Ledger
    seconds: float = 0.0
    server_cpu_seconds: float = 0.0
    # For each fault, the seconds from each injection until every engine started tasks again.
    recoveries: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    # In MiB: over the whole soak, and over each tenth of it beside the counts at its end.
    peaks: dict[str, float] = field(default_factory=dict)
    rows: list[dict[str, float]] = field(default_factory=list)
    windows: int = 0
    windows_after_faults: int = 0
    # Why it ended before its plan was through, if it did.
    breakdown: str = ""


class Soak:
    def __init__(self, deployment: Deployment, plan: Plan, remark: Remark) -> None:
        self._deployment, self._plan, self._remark = deployment, plan, remark
        self._random, self._waiter = Random(plan.seed), Waiter(plan.patience)
        self._ledger = Ledger(NODES, remark)
        self._outcome = Outcome(self._ledger)
        urls = [server.url for server in deployment.servers]
        self._cluster = Cluster(urls, self._ledger, self._random)
        self._faults = Faults(
            deployment, self._cluster, self._waiter, plan.longest_absence, self._random
        )
        self._takes_new_work = True
        self._started = time.monotonic()
        self._memory_at_start = psutil.Process().memory_info().rss
        self._row: dict[str, float] = {}

    def run(self) -> Outcome:
        outcome, cluster = self._outcome, self._cluster
        with ThreadPoolExecutor(8) as threads:
            try:
                self._waiter.until(self._declares, "the pool")
                for engine in cluster.engines:
                    cluster.start_engine(engine)
                endless = [threads.submit(job) for job in (self._work, self._audit, self._measure)]
                rounds = self._plan.rounds
                groups = (
                    (self._faults.of_the_service, rounds),
                    (self._faults.of_the_cluster, self._plan.cluster_faults_a_round * rounds),
                )
                injecting = [threads.submit(self._inject, self._schedule(*each)) for each in groups]
                _wait_for_all(injecting, endless)
                _wait_for_all([threads.submit(self._finish)], endless)
            except Exception as error:  # The figures so far are reported, and one of them misses.
                outcome.breakdown = repr(error)
                self._remark(f"The soak ends early. {traceback.format_exc()}")
            finally:
                self._waiter.stop()
        self._sample()
        self._end_row()
        self._ledger.close(cluster.status())
        cluster.close()
        outcome.seconds = self._seconds
        return outcome

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def _progress(self) -> float:
        """The share of the plan that is done."""
        plan = self._plan
        goals = (self._seconds, plan.seconds), (self._ledger.workflows_added, plan.workflows)
        return min(done / goal for done, goal in goals if goal)

    def _declares(self) -> bool:
        with suppress(UnavailableError):
            self._cluster.declare()
            return True
        return False

    def _schedule(self, faults: Mapping[str, Fault], rounds: int) -> list[tuple[float, str, Fault]]:
        """Give each fault a random point of progress in each round."""
        return sorted(
            (_PART_WITH_FAULTS * (number + self._random.random()) / rounds, name, fault)
            for number in range(rounds)
            for name, fault in faults.items()
        )

    def _inject(self, schedule: Sequence[tuple[float, str, Fault]]) -> None:
        for progress, name, fault in schedule:
            self._wait_for_progress(progress)
            started = self._seconds
            self._remark(f"{started:.0f} s: {name}")
            fault()
            self._faults.wait_for_recovery()
            self._outcome.recoveries[name].append(self._seconds - started)

    def _wait_for_progress(self, goal: float) -> None:
        while self._progress < goal:
            self._wait_for_a_start()

    def _wait_for_a_start(self) -> None:
        starts = self._ledger.starts
        self._waiter.until(lambda: self._ledger.starts > starts, "a task to start")

    def _finish(self) -> None:
        """See that the learner has outlived the faults, and then let the work run out."""
        outcome, waiter = self._outcome, self._waiter
        waiter.until(self._reads_status, "the pool's status")
        windows = outcome.windows
        self._wait_for_progress(1)
        waiter.until(
            lambda: self._reads_status() and outcome.windows > windows, "a window to be learned"
        )
        outcome.windows_after_faults = outcome.windows - windows
        self._takes_new_work = False
        engines = self._cluster.engines
        waiter.until(lambda: all(each.is_idle for each in engines), "the workflows to finish")

    def _reads_status(self) -> bool:
        if status := self._cluster.status():
            self._outcome.windows = status["learner"]["windows"]
        return status is not None

    def _work(self) -> None:
        pacer = Pacer(self._deployment.cpu_seconds, self._plan.server_cpu)
        while True:
            self._cluster.take_orders()
            if pacer.takes_step():
                self._cluster.step(self._takes_new_work)
                self._outcome.server_cpu_seconds = pacer.cpu_used
            self._waiter.sleep(_SECONDS_BETWEEN_ORDERS)

    def _audit(self) -> None:
        while True:
            with suppress(UnavailableError):
                self._cluster.audit()
            self._waiter.sleep(_SECONDS_BETWEEN_SAMPLES)

    def _measure(self) -> None:
        next_remark = _SECONDS_BETWEEN_REMARKS
        while True:
            self._sample()
            if (len(self._outcome.rows) + 1) / _ROWS <= min(self._progress, 0.99):
                self._end_row()
            if self._seconds >= next_remark:
                next_remark += _SECONDS_BETWEEN_REMARKS
                self._remark_on_progress()
            self._waiter.sleep(_SECONDS_BETWEEN_SAMPLES)

    def _sample(self) -> None:
        growth = psutil.Process().memory_info().rss - self._memory_at_start
        for name, size in (*self._deployment.sizes(), (ENGINES_GROWTH, growth)):
            for peaks in (self._row, self._outcome.peaks):
                peaks[name] = max(peaks.get(name, 0), size / 2**20)

    def _end_row(self) -> None:
        self._reads_status()
        counts = {"seconds": self._seconds, "tasks": self._ledger.endings["finished"]}
        self._outcome.rows.append({**counts, "windows": self._outcome.windows, **self._row})
        self._row = {}

    def _remark_on_progress(self) -> None:
        self._reads_status()
        ledger, outcome = self._ledger, self._outcome
        peaks = ", ".join(f"{name} {size:.0f}" for name, size in outcome.peaks.items())
        self._remark(
            f"{self._seconds:.0f} s: {ledger.endings['finished']:,} tasks, "
            f"{outcome.windows} windows, {ledger.violations.total()} violations; peak MiB: {peaks}"
        )


def _wait_for_all(jobs: Sequence[Future[None]], endless: Sequence[Future[None]]) -> None:
    """Wait until the jobs are done, and raise at once if one of them or of the endless fails."""
    left = set(jobs)
    while left:
        for done in wait([*left, *endless], return_when=FIRST_COMPLETED).done:
            done.result()
            left.discard(done)
