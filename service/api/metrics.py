"""The metrics that are read from the scheduler at each scrape.

A scrape matters most when the store is down, so it reads only what is in memory.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Self, get_args

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from service.api import predictions, usage
from service.api.expected_finishes import ExpectedFinishes
from service.api.keys import ANYONE
from service.api.machine_views import MachineViews
from service.api.schemas.operators import MachineProblem
from service.models.records import Outcome, Progress
from service.runtime.garbage import count_full_collections
from service.runtime.scheduler import Scheduler
from service.settings import DEFAULT_POOL
from service.storage.journaled_pool import JournaledPool

# A name that ends in `_total` is a counter, and any other is a gauge.
_DESCRIPTIONS = {
    "raise_store_up": "1 while the store takes writes.",
    "raise_replicas": "Servers that share the store.",
    "raise_pools": "Pools that this server has open.",
    "raise_pools_unreadable": "Pools that this server cannot open.",
    "raise_tasks_unfinished_limit": "The most unfinished tasks that a pool may have.",
    "raise_full_collections_total": "Full runs of the garbage collector.",
    "raise_snapshots_total": "Snapshots taken or failed.",
    "raise_learner_restarts_total": "Times that the learner ended or hung, and was started again.",
    "raise_long_polls_open": "Calls of /dispatch that wait for something to return.",
    "raise_machines": "Machines in the pool.",
    "raise_machines_cordoned": "Machines that an operator has closed to new work.",
    "raise_machine_problems": "Machines that have each kind of problem.",
    "raise_deadlines_at_risk": "Running workflows that may finish, or are, past their deadlines.",
    "raise_forecasts_total": "Simulations of a pool's finishes, by outcome.",
    "raise_resource_capacity": "What the machines declare of each resource, and of slots.",
    "raise_resource_used": "What running tasks hold of each resource, and of slots.",
    "raise_owner_share": "An owner's largest share of any resource, for the largest owners.",
    "raise_owner_weight": "The weights of the largest owners.",
    "raise_tasks_waiting": "Tasks in the waiting line.",
    "raise_oldest_wait_seconds": "The longest wait in the waiting line.",
    "raise_workflows_running": "Workflows submitted and not finished.",
    "raise_tasks_queued": "Tasks assigned and not finished.",
    "raise_tasks_unfinished": "Tasks of running workflows that have not ended.",
    "raise_prediction_error_factor": "The typical factor between run times and their predictions.",
    "raise_type_prediction_error_factor": "The error factors of the worst predicted types.",
    "raise_predictions_total": "Finished tasks, by whether they outran their 90th percentile.",
    "raise_clock_skew_seconds": "How far the engine's clock seems to be ahead of the service's.",
    "raise_clock_correction_seconds": "The skew that the pool corrects for.",
    "raise_journal_bytes": "What a restart would replay after the pool's snapshot.",
    "raise_model_version": "The version in use; 0 under a rule.",
    "raise_model_pinned": "1 while an operator has pinned the version.",
    "raise_model_falling_back": "1 while a rule answers because the model loses to it.",
    "raise_models_damaged": "Kept versions that do not open.",
    "raise_learner_failures_total": "Steps that raised, or gave weights that are not finite.",
    "raise_learner_windows_waiting": "Buffered windows that are not yet learned from.",
    "raise_learner_windows_total": "Live windows learned from.",
    "raise_learner_decisions_total": "Decisions learned from.",
    "raise_learner_dropped_gradients_total": "Gradients dropped for their size.",
    "raise_learner_last_window": "The latest live update's figures.",
    "raise_learner_last_replay": "The latest replayed update's figures.",
    "raise_gate_verdicts_total": "Candidates judged.",
    "raise_gate_last_ratio": "Mean flowtimes at the latest verdict.",
}
# Each owner is a series, and requests can name any number of them.
_OWNERS_SHOWN = 20
# A scrape leaves out the pools that are still busy after this long.
_PATIENCE_SECONDS = 1.0

# A metric's name, its value, and its labels beside `pool`.
_Sample = tuple[str, float, dict[str, str]]
_Samples = Iterator[_Sample]


class SchedulerCollector(Collector):
    """The samples of one scrape. Any thread may collect them."""

    def __init__(self, scheduler: Scheduler, of_pools: dict[str, list[_Sample]]) -> None:
        self._scheduler = scheduler
        self._of_server, self._of_pools = list(_server_samples(scheduler)), of_pools

    @classmethod
    async def of(cls, scheduler: Scheduler) -> Self:
        """Read each pool in a thread. Busy ones are awaited together, and last."""
        pools, of_pools = scheduler.pools, dict[str, list[_Sample]]()

        async def read(name: str) -> None:
            if journal := pools.if_idle(name):
                of_pools[name] = await pools.hold(name, partial(_samples_of, scheduler, journal))

        async def read_in_turn(name: str) -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await pools.wait_until_idle(name)
            await read(name)

        for name in pools.names:
            await read(name)
        await asyncio.gather(*(read_in_turn(name) for name in pools.names if name not in of_pools))
        return cls(scheduler, of_pools)

    def collect(self) -> list[Metric]:
        scheduler, families = self._scheduler, {}
        for name, description in _DESCRIPTIONS.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            families[name] = Metric(name.removesuffix("_total"), description, kind)

        def add(samples: Iterable[_Sample], **pool_label: str) -> None:
            for name, value, labels in samples:
                families[name].add_sample(name, pool_label | labels, value)

        add(self._of_server)
        for pool, samples in self._of_pools.items():
            add(samples, pool=pool)
        # Until the default pool exists, its series show the model that a new pool would get.
        for pool in sorted({DEFAULT_POOL} - scheduler.leases.all_pools | {*scheduler.pools.names}):
            add(_learning_samples(scheduler, pool), pool=pool)
        return list(families.values())


def _samples_of(scheduler: Scheduler, journal: JournaledPool) -> list[_Sample]:
    return [
        *_pool_samples(journal),
        *_usage_samples(journal),
        *_trouble_samples(scheduler, journal),
        *_prediction_samples(journal),
    ]


def _server_samples(scheduler: Scheduler) -> _Samples:
    learning = scheduler.learning
    yield "raise_store_up", scheduler.monitor.is_up, {}
    yield "raise_replicas", scheduler.leases.replicas, {}
    yield "raise_long_polls_open", len(scheduler.pools.long_polls), {}
    yield "raise_pools", len(scheduler.pools.names), {}
    yield "raise_pools_unreadable", len(scheduler.pools.unreadable), {}
    yield "raise_tasks_unfinished_limit", scheduler.settings.max_unfinished_tasks, {}
    yield "raise_full_collections_total", count_full_collections(), {}
    yield "raise_learner_restarts_total", learning.restarts if learning else 0, {}
    for outcome, count in scheduler.compaction.outcomes.items():
        yield "raise_snapshots_total", count, {"outcome": outcome}
    for outcome, count in scheduler.forecaster.outcomes.items():
        yield "raise_forecasts_total", count, {"outcome": outcome}


def _pool_samples(journal: JournaledPool) -> _Samples:
    pool, measured = journal.current(), journal.skew_monitor.estimate
    yield "raise_machines", len(pool.fleet.machines), {}
    yield "raise_workflows_running", len(pool.running), {}
    yield "raise_tasks_queued", sum(machine.queue_length for machine in pool.fleet.machines), {}
    yield "raise_tasks_unfinished", pool.unfinished_tasks, {}
    yield "raise_clock_skew_seconds", pool.clock_offsets.skew if measured is None else measured, {}
    yield "raise_clock_correction_seconds", pool.clock_offsets.skew, {}
    yield "raise_journal_bytes", journal.state.journal_bytes, {}


def _usage_samples(journal: JournaledPool) -> _Samples:
    pool = journal.current()
    yield "raise_machines_cordoned", sum(machine.cordoned for machine in pool.fleet.machines), {}
    yield "raise_tasks_waiting", len(pool.line), {}
    yield "raise_oldest_wait_seconds", usage.oldest_wait(pool, journal.time_to_show()), {}
    for name, use in (resources := usage.resource_use(pool)).items():
        yield "raise_resource_capacity", use.capacity, {"resource": name}
        yield "raise_resource_used", use.used, {"resource": name}
    for each in usage.owners(pool, resources, _OWNERS_SHOWN):
        yield "raise_owner_share", each.share, {"owner": each.owner or ""}
        yield "raise_owner_weight", each.weight, {"owner": each.owner or ""}


def _trouble_samples(scheduler: Scheduler, journal: JournaledPool) -> _Samples:
    statuses = ExpectedFinishes(scheduler, journal.name).deadlines().values()
    yield "raise_deadlines_at_risk", sum(status != "on_track" for status in statuses), {}
    views, machines = MachineViews(scheduler, journal.name, ANYONE), journal.current().fleet.by_id
    counts = Counter(each.kind for machine in machines.values() for each in views.problems(machine))
    for kind in get_args(MachineProblem):
        yield "raise_machine_problems", counts[kind], {"kind": kind}


def _prediction_samples(journal: JournaledPool) -> _Samples:
    estimates = journal.current().estimates
    counts, prediction = estimates.accuracy, predictions.accuracy(estimates)
    yield "raise_predictions_total", counts.count - counts.outran, {"outcome": "within"}
    yield "raise_predictions_total", counts.outran, {"outcome": "outran"}
    if prediction.error_factor is not None:
        yield "raise_prediction_error_factor", prediction.error_factor, {}
    for each in prediction.worst_types:
        labels = {"type": each.type or "", "hinted": str(each.hinted).lower()}
        yield "raise_type_prediction_error_factor", each.error_factor, labels


def _learning_samples(scheduler: Scheduler, pool: str) -> _Samples:
    learning = scheduler.learning
    served = learning.served.loaded(pool) if learning else None
    progress = served.progress if served else Progress()
    waiting = learning.windows_waiting if learning else {}
    model = served.model if served else scheduler.policy(pool)
    yield "raise_model_version", model.version or 0, {}
    yield "raise_model_pinned", served is not None and served.pinned, {}
    yield "raise_model_falling_back", bool(served and served.overruled), {}
    yield "raise_models_damaged", learning.served.models.damaged_count(pool) if learning else 0, {}
    yield "raise_learner_failures_total", progress.failures, {}
    yield "raise_learner_windows_waiting", waiting.get(pool, 0), {}
    yield "raise_learner_windows_total", progress.windows, {}
    yield "raise_learner_decisions_total", progress.live_decisions, {"source": "live"}
    yield "raise_learner_decisions_total", progress.replayed_decisions, {"source": "replayed"}
    yield "raise_learner_dropped_gradients_total", progress.dropped_gradients, {}
    for statistic, value in progress.last_window.items():
        yield "raise_learner_last_window", value, {"statistic": statistic}
    for statistic, value in progress.last_replay.items():
        yield "raise_learner_last_replay", value, {"statistic": statistic}
    for outcome in get_args(Outcome):
        count = progress.verdict_counts.get(outcome, 0)
        yield "raise_gate_verdicts_total", count, {"outcome": outcome}
    for verdict in progress.verdicts[-1:]:
        for name, ratio in verdict.ratios().items():
            yield "raise_gate_last_ratio", ratio, {"comparison": name}
