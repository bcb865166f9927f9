"""The metrics that are read from the pools and the store at each scrape."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from service.runtime.scheduler import Scheduler

_OF_A_POOL = {
    "raise_machines": "Machines in the pool.",
    "raise_workflows_running": "Workflows submitted and not finished.",
    "raise_tasks_queued": "Tasks assigned and not finished.",
    "raise_tasks_unfinished": "Tasks of running workflows that have not ended.",
    "raise_clock_skew_seconds": "How far the engine's clock seems to be ahead of the service's.",
    "raise_clock_correction_seconds": "The skew that the pool corrects for.",
    "raise_journal_bytes": "What a restart would replay after the pool's snapshot.",
}


class StateCollector(Collector):
    """A scrape matters most when the store is down, so it reads only what is in memory."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        scheduler = self._scheduler
        families = [GaugeMetricFamily(*each, labels=["pool"]) for each in _OF_A_POOL.items()]
        for journal in scheduler.pools.at_hand():
            pool, measured = journal.current(), journal.skew_monitor.estimate
            queued = sum(len(machine.queue) for machine in pool.fleet.machines)
            values = (
                len(pool.fleet.machines),
                len(pool.running),
                queued,
                pool.unfinished_tasks,
                pool.clock_offsets.skew if measured is None else measured,
                pool.clock_offsets.skew,
                journal.state.journal_bytes,
            )
            for family, value in zip(families, values, strict=True):
                family.add_metric([journal.name], value)
        yield from families
        for name, description, value in (
            ("raise_store_up", "1 while the store takes writes.", scheduler.watch.is_up),
            (
                "raise_tasks_unfinished_limit",
                "The most unfinished tasks that a pool may have.",
                scheduler.settings.max_unfinished_tasks,
            ),
            ("raise_replicas", "Servers that share the store.", scheduler.leases.replicas),
            ("raise_pools", "Pools that this server has open.", len(scheduler.pools.names)),
            (
                "raise_pools_unreadable",
                "Pools that it cannot open.",
                len(scheduler.pools.unreadable),
            ),
        ):
            yield GaugeMetricFamily(name, description, value)
        yield CounterMetricFamily(
            "raise_full_collections_total",
            "Times that the garbage collector walked all that was not frozen.",
            scheduler.freezer.full_collections,
        )
        snapshots = CounterMetricFamily("raise_snapshots_total", "By outcome.", labels=["outcome"])
        for outcome, count in scheduler.compaction.outcomes.items():
            snapshots.add_metric([outcome], count)
        yield snapshots
