"""Prometheus metrics. No label holds a task's, a workflow's or a machine's id."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from service.core.events import Event, TaskAssigned, TaskDeferred, TaskStopped, WorkflowChanged
from service.core.reports import IgnoredReason
from service.core.workflow import Workflow
from service.scheduling.cycle import Placed
from service.settings import DEFAULT_POOL

# The default buckets start at 5 ms, above nearly every answer. A large batch can take a minute.
_LATENCY_BUCKETS = (
    *(0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0),
)
_FLOWTIME_BUCKETS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 3e4, 1e5, 3e5)


class Metrics:
    """The metrics that are counted as things happen. `service.api.metrics` has the others."""

    def __init__(self, policy: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(name, description, labels, registry=registry)

        def histogram(name: str, description: str) -> Histogram:
            return Histogram(name, description, buckets=_LATENCY_BUCKETS, registry=registry)

        self.assign_duration = histogram(
            "raise_assign_duration_seconds",
            "Time to answer POST /assign, the journal's write included.",
        )
        self.batch_duration = histogram(
            "raise_assign_batch_duration_seconds", "Time to answer POST /assign/batch."
        )
        self.dispatch_duration = histogram(
            "raise_dispatch_duration_seconds", "Time to answer POST /dispatch, without its wait."
        )
        # The latest durations of these routes, for the console.
        self.recent_durations: deque[float] = deque(maxlen=1000)
        self._flowtime = Histogram(
            "raise_workflow_flowtime_seconds",
            "Time from a workflow's submission to its last task's finish.",
            ["pool"],
            buckets=_FLOWTIME_BUCKETS,
            registry=registry,
        )
        self._lower_bound = counter(
            "raise_workflow_lower_bound_seconds_total",
            "Summed lower bounds on the flowtime of finished workflows.",
            "pool",
        )
        self._deadlines_missed = counter(
            "raise_deadlines_missed_total", "Workflows that finished after their deadline.", "pool"
        )
        self._by_pool = (self._flowtime, self._lower_bound, self._deadlines_missed)
        assignments = counter(
            "raise_assignments_total", "Tasks placed, by the policy that decided.", "policy"
        )
        self._assignments = cache(assignments.labels)
        self._early = counter(
            "raise_early_assignments_total", "Tasks placed before a parent's finish was reported."
        )
        self._deferred = counter("raise_deferred_tasks_total", "Tasks deferred at least once.")
        self._stops = counter(
            "raise_stopped_tasks_total", "Tasks failed, cancelled, reset or withdrawn.", "reason"
        )
        self._dropped = counter(
            "raise_dropped_workflows_total", "Workflows cancelled or abandoned.", "reason"
        )
        self._trials = counter(
            "raise_trials_total", "Tasks given to a slow or failing machine to test it."
        )
        self._votes = counter("raise_votes_total", "Decisions that the actors voted on.")
        followed = counter(
            "raise_votes_followed_total", "Votes in which this actor's pick was taken.", "actor"
        )
        self._followed = cache(followed.labels)
        self._ties = counter("raise_vote_ties_total", "Votes that the critics had to settle.")
        self._fallbacks = counter(
            "raise_model_fallbacks_total", "Decisions left to a rule because the model failed."
        )
        events = counter("raise_events_total", "Events received, by outcome.", "outcome")
        self._events = cache(events.labels)
        self.errors = counter("raise_errors_total", "Requests refused, by error code.", "code")
        # A series that starts at zero lets rate() see its first increase.
        self._assignments(policy)
        self.errors.labels("internal_error")
        self.errors.labels("out_of_memory")
        self._dropped.labels("abandoned")
        self.add_pool(DEFAULT_POOL)

    def add_pool(self, pool: str) -> None:
        """Start the pool's series at zero, so that rate() sees its first workflow."""
        for family in self._by_pool:
            family.labels(pool)

    def forget_pool(self, pool: str) -> None:
        for family in self._by_pool:
            with suppress(KeyError):
                family.remove(pool)

    def count_event(self, pool: str, event: Event, finished: Workflow | None) -> None:
        """Count a journaled event, even one whose write landed after its timeout."""
        if isinstance(event, TaskAssigned):
            self._assignments(event.policy).inc()
        elif isinstance(event, TaskDeferred):
            self._deferred.inc()
        elif isinstance(event, TaskStopped):
            self._stops.labels(event.reason).inc()
        elif isinstance(event, WorkflowChanged) and event.change in ("cancelled", "abandoned"):
            self._dropped.labels(event.change).inc()
        if finished and finished.counted:
            flowtime, lower_bound = finished.counted
            self._flowtime.labels(pool).observe(flowtime)
            self._lower_bound.labels(pool).inc(lower_bound)
            if finished.deadline is not None and finished.last_finish > finished.deadline:
                self._deadlines_missed.labels(pool).inc()

    def count_reports(self, ignored: Iterable[IgnoredReason | None]) -> None:
        for reason in ignored:
            self._events(reason or "applied").inc()

    def count_decisions(self, placed: Iterable[Placed]) -> None:
        """Count the facts about decisions that the journal does not hold."""
        for each in placed:
            if (decision := each.decision) is None:
                continue
            for counter, has_happened in (
                (self._trials, each.is_trial),
                (self._early, each.is_early),
                (self._votes, decision.votes),
                (self._ties, decision.tie_break),
                (self._fallbacks, decision.failure),
            ):
                if has_happened:
                    counter.inc()
            for actor, vote in enumerate(decision.votes):
                self._followed(actor).inc(vote == decision.option)
