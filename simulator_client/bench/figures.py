"""What the suite reports."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

LIMIT_MS = 100.0


class Figure(NamedTuple):
    """With `beside`, a target is for the ratio of the two. Without, it is for the value."""

    name: str
    value: float
    unit: str
    beside: float | None = None
    target: float | None = None
    # How many times more it costs than what is beside it, or how many times less.
    times: Literal["more", "less"] = "more"
    note: str = ""

    @property
    def ratio(self) -> float | None:
        if self.beside is None:
            return None
        return self.value / self.beside if self.times == "more" else self.beside / self.value

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        measured = self.value if self.ratio is None else self.ratio
        return measured <= self.target if self.times == "more" else measured >= self.target

    def plain(self) -> dict[str, object]:
        return {**self._asdict(), "ratio": self.ratio, "met": self.met}


def ms(seconds: Sequence[float], percentile: float = 50) -> float:
    return 1000 * float(np.percentile(seconds, percentile))


def mean_ms(seconds: Sequence[float]) -> float:
    return 1000 * float(np.mean(seconds))
