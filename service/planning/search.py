"""One method's run: its problem, the front that it adds to, and its limits."""

import time
from dataclasses import dataclass

import numpy as np

from service.planning.evaluator import evaluate_all
from service.planning.front import Front
from service.planning.problem import Problem
from service.policies.arrays import Doubles, Ints


@dataclass
class Search:
    method: str
    problem: Problem
    front: Front
    rng: np.random.Generator
    # On the clock of `time.monotonic`.
    ends_at: float
    max_evaluations: int
    # One evaluation is one whole schedule scored.
    evaluations: int = 0

    @property
    def seconds_left(self) -> float:
        return self.ends_at - time.monotonic()

    @property
    def evaluations_left(self) -> int:
        return self.max_evaluations - self.evaluations

    @property
    def is_over(self) -> bool:
        return self.evaluations_left <= 0 or self.seconds_left <= 0

    def submit(self, orders: Ints, machines: Ints, evaluations: int | None = None) -> Doubles:
        """Add schedules to the front, and return their points. By default each is an evaluation."""
        points = evaluate_all(self.problem, orders, machines)
        self.front.add(points, orders, machines, self.method)
        self.evaluations += len(points) if evaluations is None else evaluations
        return points
