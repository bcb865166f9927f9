from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from service.learning.online import gate
from service.learning.online.gate import Comparison, judge
from service.models.loading import Model
from service.models.profiles import GateSettings
from service.policies.ensemble.policy import Ensemble
from service.policies.rules import EFT, RULES
from service.simulation.scenario import Outcome
from support.builders import stream, with_rates

SHAPES = ["inspiral:30", "cybershake:30"]
SETTINGS = GateSettings(fewest_streams=4, most_streams=8)


def verdict_on(candidate, incumbent):
    seeds = count(100)
    return judge(
        candidate, incumbent, 7, lambda: stream(12, 9, next(seeds), shapes=SHAPES), SETTINGS
    )


def test_a_comparison_worked_out_by_hand():
    # The differences are -1, -3 and -2: a deviation of 1, on a mean flowtime of 20. With two
    # degrees of freedom, two deviations become 2 * (1 + 5 / 8) standard errors.
    comparison = Comparison.of([9, 17, 28], [10, 20, 30], deviations=2)
    assert comparison == pytest.approx((0.9, 3.25 / 3**0.5 / 20))
    assert (comparison.clearly_better, comparison.clearly_worse) == (True, False)
    assert not Comparison.of([9, 17, 28], [10, 20, 30], deviations=3).clearly_better
    assert Comparison.of([0, 0], [0, 0], 2).ratio == 1


def test_a_candidate_that_beats_both_is_promoted():
    verdict = verdict_on(Model.load().ensemble(), EFT)
    assert (verdict.outcome, verdict.incumbent) == ("promoted", 7)
    assert verdict.candidate_over_eft == verdict.candidate_over_incumbent < 1


def test_beating_the_incumbent_is_not_enough():
    verdict = verdict_on(RULES["heft"], RULES["est"])
    assert verdict.candidate_over_incumbent < 0.8 < 1 < verdict.candidate_over_eft
    assert (verdict.outcome, verdict.incumbent_loses_to_eft) == ("refused", True)


def test_beating_eft_is_not_enough():
    verdict = verdict_on(Model.load().ensemble(), Model.load().ensemble())
    assert verdict.candidate_over_eft < verdict.candidate_over_incumbent == 1
    assert (verdict.outcome, verdict.incumbent_loses_to_eft, verdict.streams) == (
        "refused",
        False,
        4,
    )


def test_a_broken_candidate_does_not_pass_for_eft():
    model = Model.load()
    weights = {name: array * np.nan for name, array in model.weights.items()}
    verdict = verdict_on(Ensemble(model.profile.architecture, weights, 2), RULES["est"])
    assert (verdict.outcome, verdict.candidate_over_eft) == ("discarded", 1)


def dispatch_verdict(candidate, incumbent, draw=None):
    seeds = count(100)

    def usual():
        return replace(stream(8, 30, next(seeds), shapes=SHAPES), asking="dispatch")

    return judge(candidate, incumbent, 7, draw or usual, SETTINGS, "dispatch")


def rated(**rates):
    model = Model.load()
    return model.with_weights("dispatch", with_rates(model, **rates)).ensemble()


def test_a_dispatcher_must_beat_the_rule_too():
    verdict = dispatch_verdict(rated(), rated(speed=4, further_delay=-4, likely_delay=-4))
    assert verdict.candidate_over_incumbent < 0.9
    assert verdict.candidate_over_eft < verdict.candidate_over_rule == pytest.approx(1)
    assert (verdict.outcome, verdict.incumbent_loses_to_rule) == ("refused", True)


def test_a_broken_dispatcher_does_not_pass_for_the_rule():
    verdict = dispatch_verdict(rated(wait=np.nan), rated(speed=4))
    assert (verdict.outcome, verdict.candidate_over_rule) == ("discarded", 1)


@pytest.mark.parametrize(("slowest", "outcome"), [(104, "promoted"), (106, "refused")])
def test_a_better_mean_is_not_bought_with_a_longer_tail(monkeypatch, slowest, outcome):
    def flowtimes(scenario, policy):
        return Outcome([10] * 9 + [slowest] if policy.name == "heft" else [50] * 9 + [100], [], [])

    monkeypatch.setattr(gate, "simulate", flowtimes)
    verdict = verdict_on(RULES["heft"], RULES["est"])
    assert (verdict.outcome, verdict.candidate_tail) == (outcome, slowest / 100)
