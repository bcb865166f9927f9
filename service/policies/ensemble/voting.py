"""Value-ranked action aggregation: equations 2 to 5 of the RAISE paper."""

from collections import Counter
from collections.abc import Sequence

from service.policies.arrays import Doubles, Floats


def most_voted(votes: Sequence[int]) -> list[int]:
    """Return the actions that share the highest number of votes, in ascending order."""
    if 2 * votes.count(votes[0]) > len(votes):
        return [votes[0]]
    counts = Counter(votes)
    highest = max(counts.values())
    return sorted(action for action, count in counts.items() if count == highest)


def mean_ranks(values: Floats) -> Doubles:
    """Return how many actions rank above each, on average. `values` is [critic, action]."""
    ranks: Doubles = (values[:, None, :] > values[:, :, None]).sum(axis=2).mean(axis=0)
    return ranks


def best_ranked(tied: list[int], ranks: Sequence[float], prior: Floats) -> int:
    """Return the tied action with the lowest mean rank, and then the earliest finish."""
    return tied[min(range(len(tied)), key=lambda i: (ranks[i], -prior[tied[i]]))]
