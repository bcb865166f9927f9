"""The promotion gate: a candidate, the incumbent and `eft` on the same held-out streams."""

from collections.abc import Callable
from math import sqrt
from statistics import fmean, stdev
from typing import NamedTuple

from service.core.placement import PlacementContext
from service.models.profiles import GateSettings
from service.models.records import Outcome, Verdict
from service.policies.base import Decision, Policy
from service.policies.rules import EFT
from service.simulation.in_process import simulate
from service.simulation.scenario import Scenario

# A smaller difference is not worth a swap, however sure it is.
_LEAST_DIFFERENCE = 1e-4
# Nor is a smaller loss worth throwing away what a candidate has learned.
_LOSS_TO_DISCARD = 0.005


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

    def __init__(self, policy: Policy) -> None:
        self.name, self._policy, self.has_failed = policy.name, policy, False

    def decide(self, context: PlacementContext) -> Decision:
        decision = self._policy.decide(context)
        self.has_failed |= decision.failure is not None
        return decision


def judge(
    candidate: Policy,
    incumbent: Policy,
    incumbent_version: int,
    draw_stream: Callable[[], Scenario],
    settings: GateSettings,
) -> Verdict:
    """Simulate the three policies on more streams until the result is clear, or the limit."""
    watched = _Watched(candidate)
    flowtimes: dict[Policy, list[float]] = {watched: [], incumbent: [], EFT: []}
    decisions = 0
    while True:
        for _ in range(settings.fewest_streams):
            stream = draw_stream()
            decisions += stream.task_count
            for policy, means in flowtimes.items():
                means.append(simulate(stream, policy).mean_flowtime)
        over_incumbent, over_eft, incumbent_over_eft = (
            Comparison.of(flowtimes[ours], flowtimes[theirs], settings.margin)
            for ours, theirs in ((watched, incumbent), (watched, EFT), (incumbent, EFT))
        )
        wins = over_incumbent.clearly_better and over_eft.clearly_better
        is_ahead = over_incumbent.ratio < 1 and over_eft.ratio < 1
        incumbent_in_doubt = incumbent_over_eft.ratio > 1 and not incumbent_over_eft.clearly_worse
        streams = len(flowtimes[EFT])
        if wins or not (is_ahead or incumbent_in_doubt) or streams >= settings.most_streams:
            break
    outcome: Outcome = "promoted" if wins else "refused"
    if watched.has_failed or over_incumbent.ratio - over_incumbent.margin > 1 + _LOSS_TO_DISCARD:
        outcome = "discarded"
    return Verdict(
        outcome=outcome,
        incumbent=incumbent_version,
        candidate_over_incumbent=over_incumbent.ratio,
        candidate_over_eft=over_eft.ratio,
        incumbent_over_eft=incumbent_over_eft.ratio,
        incumbent_loses_to_eft=incumbent_over_eft.clearly_worse,
        streams=streams,
        decisions=decisions,
    )
