"""The metrics of each pool's model, learner and gate, read at each scrape."""

from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from service.models.records import Outcome, Progress
from service.runtime.scheduler import Scheduler
from service.settings import DEFAULT_POOL

_RATIOS = ("candidate_over_incumbent", "candidate_over_eft", "incumbent_over_eft")
# Each one's description, and its label beside `pool`. A name in `_total` is a counter.
_METRICS = {
    "raise_model_version": ("The version in use; 0 under a rule.", None),
    "raise_model_pinned": ("1 while an operator has pinned the version.", None),
    "raise_model_falling_back": ("1 while eft answers because the model loses to it.", None),
    "raise_models_damaged": ("Kept versions that do not open.", None),
    "raise_learner_failures_total": (
        "Steps that raised, or gave weights that are not finite.",
        None,
    ),
    "raise_learner_windows_waiting": ("Buffered windows that are not yet learned from.", None),
    "raise_learner_windows_total": ("Live windows learned from.", None),
    "raise_learner_decisions_total": ("Decisions learned from.", "source"),
    "raise_learner_dropped_gradients_total": ("Gradients dropped for their size.", None),
    "raise_learner_last_window": ("The latest live update's figures.", "statistic"),
    "raise_learner_last_replay": ("The latest replayed update's figures.", "statistic"),
    "raise_gate_verdicts_total": ("Candidates judged.", "outcome"),
    "raise_gate_last_ratio": ("Mean flowtimes at the latest verdict.", "comparison"),
}


class LearningCollector(Collector):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        # Until the default pool exists, it shows what a new pool would get.
        pools = sorted(
            {DEFAULT_POOL} - self._scheduler.leases.all_pools | {*self._scheduler.pools.names}
        )
        figures = {pool: self._figures(pool) for pool in pools}
        for name, (description, label) in _METRICS.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(name, description, labels=["pool", label] if label else ["pool"])
            for pool in pools:
                figure = figures[pool][name]
                if isinstance(figure, Mapping):
                    for key, value in figure.items():
                        family.add_metric([pool, key], value)
                else:
                    family.add_metric([pool], figure)
            yield family
        learning = self._scheduler.learning
        yield CounterMetricFamily(
            "raise_learner_restarts_total",
            "Times that the learner ended or hung, and was started again.",
            value=learning.restarts if learning else 0,
        )

    def _figures(self, pool: str) -> dict[str, float | Mapping[str, float]]:
        learning = self._scheduler.learning
        served = learning.served.loaded(pool) if learning else None
        progress = served.progress if served else Progress()
        return {
            "raise_model_version": (
                served.model if served else self._scheduler.policy(pool)
            ).version
            or 0,
            "raise_models_damaged": learning.served.models.damaged_count(pool) if learning else 0,
            "raise_learner_failures_total": progress.failures,
            "raise_learner_windows_waiting": learning.windows_waiting.get(pool, 0)
            if learning
            else 0,
            "raise_model_pinned": served is not None and served.pinned,
            "raise_model_falling_back": served is not None and served.overruled,
            "raise_learner_windows_total": progress.windows,
            "raise_learner_decisions_total": {
                "live": progress.live_decisions,
                "replayed": progress.replayed_decisions,
            },
            "raise_learner_dropped_gradients_total": progress.dropped_gradients,
            "raise_learner_last_window": progress.last_window,
            "raise_learner_last_replay": progress.last_replay,
            "raise_gate_verdicts_total": {
                outcome: progress.verdict_counts.get(outcome, 0) for outcome in get_args(Outcome)
            },
            "raise_gate_last_ratio": {
                name: getattr(verdict, name)
                for verdict in progress.verdicts[-1:]
                for name in _RATIOS
            },
        }
