"""The promotion gate: a candidate, the incumbent and the rules on the same held-out streams.

A candidate is promoted if a paired t-test is about 97.5% sure that it beats both the incumbent and
the fallback, and its slowest workflows are not much slower. It is discarded if it is clearly worse
than the incumbent, or fails. Otherwise it is refused, and learning goes on from it, so that small
gains can add up.
"""

from collections.abc import Callable
from dataclasses import replace
from math import ceil, sqrt
from statistics import fmean, stdev
from typing import NamedTuple

from service.core.placement import PlacementContext
from service.core.pool import Pool
from service.core.task import Task
from service.core.workflow import Workflow
from service.models.profiles import GateSettings
from service.models.records import Outcome, Verdict
from service.policies.architecture import PartName
from service.policies.base import Decision, Policy
from service.policies.rules import EFT
from service.simulation.in_process import simulate
from service.simulation.scenario import Asking, Scenario

# A smaller difference is not worth a swap, however sure it is.
_LEAST_DIFFERENCE = 1e-4
# Nor is a smaller loss worth throwing away what a candidate has learned.
_LOSS_TO_DISCARD = 0.005
# The slowest tenth of a stream's workflows may take this many times as long as under a rival.
_TAIL_SHARE, _LONGEST_TAIL = 0.1, 1.05


class Comparison(NamedTuple):
    """One policy's mean flowtime over another's, and the error margin of that."""

    ratio: float
    margin: float

    @classmethod
    def of(cls, ours: list[float], theirs: list[float], deviations: float) -> "Comparison":
        scale = fmean(theirs)
        if not scale:
            return cls(1.0, _LEAST_DIFFERENCE)
        spread = stdev(a - b for a, b in zip(ours, theirs, strict=True)) / sqrt(len(ours))
        # Few streams say little about their own spread. This is Student's t, to first order.
        standard_errors = deviations * (1 + (deviations**2 + 1) / (4 * (len(ours) - 1)))
        return cls(fmean(ours) / scale, max(standard_errors * spread / scale, _LEAST_DIFFERENCE))

    @property
    def clearly_better(self) -> bool:
        return self.ratio + self.margin < 1

    @property
    def clearly_worse(self) -> bool:
        return self.ratio - self.margin > 1


class _Watched(Policy):
    """Notes a policy's failures. A broken model would otherwise be scored as its fallback."""

    def __init__(self, policy: Policy, failures: list[Exception]) -> None:
        self.name, self._policy, self._failures = policy.name, policy, failures

    def for_waiting(self, rule: Policy, pool: Pool, now: float) -> Policy:
        return _Watched(self._policy.for_waiting(rule, pool, now), self._failures)

    def sort_key(self, pool: Pool, workflow: Workflow, task: Task, now: float) -> float:
        return self._policy.sort_key(pool, workflow, task, now)

    def decide(self, context: PlacementContext) -> Decision:
        decision = self._policy.decide(context)
        if decision.failure and not self._failures:
            self._failures.append(decision.failure)
        return decision


class _Scores:
    """One policy's results on each stream so far."""

    def __init__(self, policy: Policy, asking: Asking | None = None) -> None:
        self._policy = policy
        self._asking = asking
        self.means: list[float] = []
        self.tails: list[float] = []

    def add(self, stream: Scenario) -> None:
        outcome = simulate(replace(stream, asking=self._asking or stream.asking), self._policy)
        slowest = sorted(each or 0.0 for each in outcome.flowtimes)[::-1]
        self.means.append(outcome.mean_flowtime)
        self.tails.append(fmean(slowest[: ceil(_TAIL_SHARE * len(slowest))]))


def judge(
    candidate: Policy,
    incumbent: Policy,
    incumbent_version: int,
    draw_stream: Callable[[], Scenario],
    settings: GateSettings,
    part: PartName = "assign",
) -> Verdict:
    """Simulate the policies on more streams until the result is clear, or the limit.

    The fallback is `eft`, or for the part `dispatch` the rule. `eft` never lets a task wait.
    """
    failures: list[Exception] = []
    ours, theirs, fallback = (
        _Scores(_Watched(candidate, failures)),
        _Scores(incumbent),
        _Scores(EFT),
    )
    eft = _Scores(EFT, "batch") if part == "dispatch" else fallback
    decisions = 0

    def over(one: _Scores, other: _Scores) -> Comparison:
        return Comparison.of(one.means, other.means, settings.margin)

    while True:
        for _ in range(settings.fewest_streams):
            stream = draw_stream()
            decisions += stream.task_count
            for scores in dict.fromkeys((ours, theirs, fallback, eft)):
                scores.add(stream)
        rivals, standing = (over(ours, theirs), over(ours, fallback)), over(theirs, fallback)
        wins = all(each.clearly_better for each in rivals)
        is_ahead = all(each.ratio < 1 for each in rivals)
        incumbent_in_doubt = standing.ratio > 1 and not standing.clearly_worse
        if wins or not (is_ahead or incumbent_in_doubt) or len(ours.means) >= settings.most_streams:
            break
    longer_tails = max(theirs.tails, fallback.tails, key=fmean)
    tail = Comparison.of(ours.tails, longer_tails, settings.margin).ratio
    outcome: Outcome = "promoted" if wins and tail <= _LONGEST_TAIL else "refused"
    if failures or rivals[0].ratio - rivals[0].margin > 1 + _LOSS_TO_DISCARD:
        outcome = "discarded"
    has_rule = fallback is not eft
    return Verdict(
        outcome=outcome,
        incumbent=incumbent_version,
        candidate_over_incumbent=rivals[0].ratio,
        candidate_over_eft=over(ours, eft).ratio,
        incumbent_over_eft=over(theirs, eft).ratio,
        incumbent_loses_to_eft=over(theirs, eft).clearly_worse,
        streams=len(ours.means),
        decisions=decisions,
        part=part,
        candidate_over_rule=rivals[1].ratio if has_rule else None,
        incumbent_over_rule=standing.ratio if has_rule else None,
        incumbent_loses_to_rule=has_rule and standing.clearly_worse,
        candidate_tail=tail,
    )
