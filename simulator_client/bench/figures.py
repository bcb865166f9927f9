"""What a suite reports: figures, which may have a target, and tables."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

# No request should wait longer.
LIMIT_MS = 100.0


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


class Figure(NamedTuple):
    """A measured value. With `beside`, the target is for their ratio; without, for the value."""

    name: str
    value: float
    unit: str
    beside: float | None = None
    target: float | None = None
    # With "more", the ratio is value over beside and the target is a ceiling; "less" flips both.
    times: Literal["more", "less"] = "more"
    note: str = ""

    @property
    def ratio(self) -> float | None:
        if not self.beside:
            return None
        return self.value / self.beside if self.times == "more" else self.beside / self.value

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        measured = self.value if self.ratio is None else self.ratio
        return measured <= self.target if self.times == "more" else measured >= self.target

    def as_json(self) -> dict[str, object]:
        return {**self._asdict(), "ratio": self.ratio, "met": self.met}


def ms(seconds: Sequence[float], percentile: float = 50) -> float:
    return 1000 * float(np.percentile(seconds, percentile))
