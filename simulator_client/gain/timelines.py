"""Lays out schedules as Gantt charts on one time axis, for the report to draw."""

from collections import Counter, defaultdict
from heapq import heappop, heappush
from typing import NamedTuple

from simulator_client.gain.schedules import Schedule, Span

# Of the colour-blind safe palette of Okabe and Ito. The last is for all other types.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999")
WIDTH = 1000.0
_MOST_HEIGHT, _LANE_HEIGHT, _LEAST_LABEL_HEIGHT = 320.0, 9.0, 9.0
_MOST_BARS = 6000
_TICKS = 5


class Bar(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    colour: str
    span: Span


class Chart(NamedTuple):
    bars: list[Bar]
    # Each machine's name, top and height.
    rows: list[tuple[str, float, float]]
    height: float
    # The number of waiting tasks over time, as an SVG polygon in a box of height 1.
    waiting: str


class Timelines(NamedTuple):
    charts: dict[str, Chart]
    # Each tick's position, and its seconds from the start.
    ticks: list[tuple[float, float]]
    legend: dict[str, str]
    most_waiting: int
    # Whether workflows were left out, being far apart in time or too many.
    is_partial: bool


def lay_out(schedules: dict[str, Schedule]) -> Timelines:
    chosen = _busiest_stretch([*schedules.values()])
    spans = {name: [s for n in chosen for s in each[n]] for name, each in schedules.items()}
    everything = [span for each in spans.values() for span in each]
    begin = min(span.submit for span in everything)
    length = max(span.end for span in everything) - begin or 1.0
    seconds: Counter[str] = Counter()
    for span in everything:
        seconds[span.type] += round(1000 * (span.end - span.start))
    longest = [name for name, _ in seconds.most_common(len(COLOURS) - 1)]
    legend = dict(zip(longest, COLOURS, strict=False))
    waiting = {name: _waiting(each) for name, each in spans.items()}
    most = max(count for steps in waiting.values() for _, count in steps) or 1

    def x_of(time: float) -> float:
        return round(WIDTH * (time - begin) / length, 1)

    charts = {}
    for name, each in spans.items():
        lanes = _lanes(each)
        lane = min(_LANE_HEIGHT, _MOST_HEIGHT / sum(count for count, _ in lanes.values()))
        bars, rows, top = [], [], 0.0
        for machine, (count, placed) in sorted(lanes.items()):
            for index, span in placed:
                left, colour = x_of(span.start), legend.get(span.type, COLOURS[-1])
                width, y = max(round(x_of(span.end) - left, 1), 0.5), round(top + index * lane, 2)
                bars.append(Bar(left, y, width, round(0.85 * lane, 2), colour, span))
            if count * lane >= _LEAST_LABEL_HEIGHT:
                rows.append((machine, round(top, 2), round(count * lane, 2)))
            top += count * lane
        points = " ".join(f"{x_of(time)},{1 - count / most:.3f}" for time, count in waiting[name])
        charts[name] = Chart(bars, rows, round(top, 2), points)
    ticks = [(WIDTH * n / _TICKS, length * n / _TICKS) for n in range(_TICKS + 1)]
    return Timelines(charts, ticks, legend, most, len(chosen) < len(next(iter(schedules.values()))))


def _busiest_stretch(schedules: list[Schedule]) -> list[int]:
    """Return the workflows of the stretch with most tasks that has no long pause in it."""
    stretches: list[list[int]] = []
    begin = end = -float("inf")
    for number, spans in enumerate(schedules[0]):
        first = min(span.submit for span in spans)
        if not stretches or first - end > 4 * (end - begin):
            stretches.append([])
            begin = first
        stretches[-1].append(number)
        end = max(end, *(span.end for each in schedules for span in each[number]))
    busiest = max(stretches, key=lambda numbers: sum(len(schedules[0][n]) for n in numbers))
    chosen, bars = [], 0
    for number in busiest:
        if bars < _MOST_BARS:
            chosen.append(number)
            bars += len(schedules[0][number])
    return chosen


def _lanes(spans: list[Span]) -> dict[str, tuple[int, list[tuple[int, Span]]]]:
    """Return each machine's number of lanes, and its spans with the lowest lane that was free."""
    by_machine: defaultdict[str, list[Span]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start):
        by_machine[span.machine].append(span)
    lanes = {}
    for machine, own in by_machine.items():
        busy: list[tuple[float, int]] = []
        free: list[int] = []
        placed = []
        for span in own:
            while busy and busy[0][0] <= span.start:
                heappush(free, heappop(busy)[1])
            lane = heappop(free) if free else len(busy)
            heappush(busy, (span.end, lane))
            placed.append((lane, span))
        lanes[machine] = len(busy) + len(free), placed
    return lanes


def _waiting(spans: list[Span]) -> list[tuple[float, int]]:
    """Return the corners of the step curve of tasks that are submitted and have not started."""
    changes: Counter[float] = Counter()
    for span in spans:
        changes[span.submit] += 1
        changes[max(span.start, span.submit)] -= 1
    corners, count = [], 0
    for time in sorted(changes):
        corners += [(time, count), (time, count + changes[time])]
        count += changes[time]
    return corners
