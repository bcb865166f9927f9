"""The ready tasks that wait for a machine, and which of them to offer."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count, islice
from typing import Generic

from raise_client import bodies
from raise_client._engines.engine_state import Key, Task

# Tasks offered beyond the free slots: of one graph, and as a multiple of that in all.
_NARROWEST, _WIDEST, _GRAPHS = 16, 512, 3
_MAX_OFFERED = 4096

# Lowest first: priority, graph, the engine's own order in the graph, and arrival.
_Rank = tuple[float, int, float, int]
_Candidates = tuple[str, ...]


class ReadyQueue(Generic[Key]):
    """A priority queue of ready tasks, of which only the front is offered to the service.

    That bounds a request, and keeps close enough to the engine's order to free results early.
    """

    def __init__(self) -> None:
        # A queue for each set of candidates, so that restricted tasks hold up no others.
        self._queues: dict[_Candidates, list[tuple[_Rank, Task[Key]]]] = {}
        self._places: dict[Task[Key], tuple[_Candidates, _Rank, bodies.Offer]] = {}
        self._arrivals = count()
        self._width = float(_NARROWEST)

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, task: Task[Key]) -> bool:
        return task in self._places

    def __iter__(self) -> Iterator[Task[Key]]:
        return iter(list(self._places))

    def add(self, task: Task[Key], offer: bodies.Offer, priority: float, order: float) -> None:
        self.discard(task)
        candidates = tuple(offer.get("candidates", ()))
        rank = (-priority, task.workflow.number, order, next(self._arrivals))
        insort(self._queues.setdefault(candidates, []), (rank, task))
        self._places[task] = candidates, rank, offer

    def discard(self, task: Task[Key]) -> None:
        if place := self._places.pop(task, None):
            candidates, rank, _ = place
            queue = self._queues[candidates]
            del queue[bisect_left(queue, (rank,))]
            if not queue:
                del self._queues[candidates]

    def front(self, free_slots: int) -> dict[Task[Key], bodies.Offer]:
        width = int(self._width)
        tasks = (
            task
            for queue in self._queues.values()
            for task in islice(
                _first_of_each_graph(queue, free_slots + width), free_slots + _GRAPHS * width
            )
        )
        return {task: self._places[task][2] for task in islice(tasks, _MAX_OFFERED)}

    def widen(self) -> bool:
        """Offer more, and return whether that was possible. Slow machines need a long backlog."""
        before, self._width = self._width, min(2 * self._width, _WIDEST)
        return self._width > before

    def narrow(self) -> None:
        self._width = max(0.9 * self._width, _NARROWEST)


def _first_of_each_graph(queue: list[tuple[_Rank, Task[Key]]], most: int) -> Iterator[Task[Key]]:
    start = 0
    while start < len(queue):
        priority, graph, *_ = queue[start][0]
        end = bisect_left(queue, ((priority, graph + 1),), start)
        yield from (task for _, task in queue[start : min(end, start + most)])
        start = end
