"""Puts a prediction into words and tables, for the terminal, the report and JSON."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from simulator_client.files.histories.history import History
from simulator_client.gain.changes import VARIATION
from simulator_client.gain.cluster import Cluster, size_in_words
from simulator_client.gain.model import Model, build_model
from simulator_client.gain.oversized import Excess, Oversized, oversized_types
from simulator_client.gain.period import choose_period
from simulator_client.gain.prediction import CONFIDENCE, MOST_ERROR, Prediction, predict
from simulator_client.gain.schedules import Breakdown, breakdown

# Headings, and rows.
Table = tuple[list[str], list[list[str]]]

PARTS = Breakdown._fields
PART_NAMES = ("running", "waiting for room", "starting up", "in the engine")
# With less than this share of the time spent waiting for room, there is little to schedule.
_LITTLE_WAITING = 0.05
# Why a part would be shorter in the replay than in the record, and why longer.
_CAUSES = {
    "running": (
        "the machines may be slower than taken here; give their speeds in --machines",
        "the machines may be faster than taken here; give their speeds in --machines",
    ),
    "waiting": (
        "something that the record does not show held tasks back, such as other teams' work, "
        "priorities, quotas or a machine that was down",
        "the machines had more room than taken here, or another order ran; give --machines",
    ),
    "engine": (
        "the engine paused, or tasks waited for something that the record does not show",
        "the engine's delays are too uneven for one figure",
    ),
}
_CAUSES["starting"] = _CAUSES["engine"]
_SCALED = "Predictions are scaled to the record."


def time_in_words(seconds: float, beside: float | None = None) -> str:
    """Write a time in the unit that suits it, or that suits the time that it stands `beside`."""
    beside = seconds if beside is None else beside
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if beside >= 5 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:,.{1 if beside >= 5 else 3}f} s"


def _change(ratio: float) -> str:
    percent = round(100 * (ratio - 1))
    return f"{abs(percent)}% {'more' if percent > 0 else 'less'}" if percent else "the same"


def _range_of_change(low: float, high: float) -> str:
    first, last = _change(low), _change(high)
    if first == last:
        return ""
    if first.endswith("less") and last.endswith("less"):
        return f" ({last.removesuffix(' less')} to {first})"
    return f" ({first.removesuffix(' more')} to {last})"


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


@dataclass
class Summary:
    history: History
    model: Model
    prediction: Prediction
    oversized: list[Oversized]

    def words(self, seconds: float) -> str:
        """Write a time in the unit of today's flowtime."""
        return time_in_words(seconds, self.prediction.today)

    @cached_property
    def breakdowns(self) -> dict[str, Breakdown]:
        schedules = self.prediction.schedules
        return {name: breakdown(self.model, schedule) for name, schedule in schedules.items()}

    @property
    def conclusion(self) -> str:
        """The first sentence."""
        found, today = self.prediction, time_in_words(self.prediction.today)
        low, middle, high = (each / found.today for each in found.ours)
        measure = self.model.period.measure
        amount = _change(middle) + _range_of_change(low, high)
        if found.verdict == "gain":
            sentence = (
                f"RAISE would cut {measure} from {today} to about "
                f"{self.words(found.ours.middle)}, which is {amount}"
            )
        else:
            start = "No clear gain" if found.verdict == "unclear" else "No gain"
            sentence = f"{start} here: {measure} is {today}, and with RAISE would be {amount}"
            if found.verdict == "none" and self._has_little_to_gain:
                is_seen = "recorded" in self.breakdowns
                sentence += f", since the {'record' if is_seen else 'replay'} shows little waiting"
        if condition := self.model.cluster.condition:
            sentence += f", {condition}"
        if self.history.is_partial:
            sentence += ", going by a record that lacks some of its pages"
        if found.error is None:
            return f"{sentence}, but the record has no times to check this against."
        if not found.is_reliable:
            return (
                f"This prediction is unreliable, because the replay is {abs(found.error):.0%} off "
                f"the record. For what it is worth: {sentence}."
            )
        return f"{sentence}."

    @property
    def _has_little_to_gain(self) -> bool:
        """Whether tasks hardly wait for room, and no plain rule does better either."""
        parts, found = self.breakdowns.get("recorded", self.breakdowns["replayed"]), self.prediction
        is_best = min(found.rules.values()) > (1 - _LITTLE_WAITING) * found.today
        return is_best and parts.waiting < _LITTLE_WAITING * sum(parts)

    @property
    def check(self) -> str:
        """How the replay compares with the record, and if it is far off, why."""
        found = self.prediction
        if found.error is None:
            return "Without recorded start and end times, today's flowtime is itself simulated."
        side = "above" if found.error > 0 else "below"
        off = f"{abs(found.error):.0%} {side}" if abs(found.error) >= 0.005 else "the same as"
        compared = f"Replaying today's scheduling comes out {off} the record"
        if found.is_reliable:
            return f"{compared}, within the {MOST_ERROR:.0%} that is allowed. {_SCALED}"
        return f"{compared}, and only {MOST_ERROR:.0%} is allowed. {self._cause(found.error > 0)}"

    def _cause(self, is_longer: bool) -> str:
        if "recorded" not in self.breakdowns:
            return (
                "The record has only each run's whole duration, so the engine's own delays and "
                "its limits on parallel tasks are missing from the replay."
            )
        recorded, replayed = self.breakdowns["recorded"], self.breakdowns["replayed"]
        sign = 1 if is_longer else -1
        part = max(range(len(PARTS)), key=lambda each: sign * (replayed[each] - recorded[each]))
        return (
            f"A workflow spends {self.words(replayed[part])} {PART_NAMES[part]} in the replay, "
            f"and {self.words(recorded[part])} in the record: "
            f"{_CAUSES[PARTS[part]][is_longer]}."
        )

    @property
    def source(self) -> str:
        runs, tasks = len(self.history.runs), self.history.attempt_count
        return f"{self.history.format}: {_counted(runs, 'workflow')}, {_counted(tasks, 'task')}."

    @property
    def assumptions(self) -> list[str]:
        notes = [f"{note[0].upper()}{note[1:]}." for note in self.history.notes]
        return [
            *notes,
            *self.model.assumptions,
            "RAISE is told each workflow's graph, types and requests, and no run time or speed. "
            f"The {CONFIDENCE:.0%} interval is from {self.prediction.trials} trials whose run "
            f"times vary by about {VARIATION:.0%}. It does not cover a wrong assumption.",
        ]

    def flowtime_table(self) -> Table:
        found = self.prediction
        best = min(found.rules, key=found.rules.__getitem__)
        rows = [("recorded", found.recorded)] if found.recorded else []
        rows += [
            (f"replayed: today's scheduling ({self.model.baseline})", found.replayed),
            (f"predicted: the best plain rule ({best}), told all", found.rules[best]),
            ("predicted: RAISE, told nothing", found.ours.middle),
        ]
        cells = [[name, self.words(each), f"{each / found.today:.2f}", ""] for name, each in rows]
        cells[-1][-1] = f"{self.words(found.ours.low)} to {self.words(found.ours.high)}"
        return ["", self.model.period.measure, "of today's", "interval"], cells

    def what_if_table(self) -> Table:
        today = self.prediction.today
        rows = [
            [
                each.change,
                *(f"{self.words(n)} ({n / today:.2f})" for n in (each.today, each.ours)),
            ]
            for each in self.prediction.what_ifs
        ]
        return ["with", "today's scheduling", "RAISE"], rows

    @property
    def oversized_sentence(self) -> str | None:
        less = next((each for each in self.prediction.what_ifs if each.kind == "requests"), None)
        if less is None:
            return None
        count, today = len(self.oversized), self.prediction.today
        return (
            f"{_counted(count, 'type')} asked for far more than {'it' if count == 1 else 'they'} "
            f"used. Asking only for enough would make mean flowtime {_change(less.today / today)} "
            f"under today's scheduling, and {_change(less.ours / self.prediction.ours.middle)} "
            "under RAISE, if run times stay as they are."
        )

    def oversized_table(self, most: int) -> Table:
        def cores(excess: Excess | None) -> str:
            return "{:g}, {:.1f}, {:g}".format(*excess) if excess else ""

        def memory(excess: Excess | None) -> str:
            return ", ".join(map(size_in_words, excess or ()))

        rows = [
            [each.type, f"{each.tasks:,}", cores(each.cores), memory(each.memory)]
            for each in self.oversized[:most]
        ]
        if len(self.oversized) > most:
            rows.append([f"and {len(self.oversized) - most:,} more", "", "", ""])
        return ["type", "tasks", "cores: asked, used, enough", "memory: asked, used, enough"], rows

    def as_json(self) -> dict[str, Any]:
        found, model = self.prediction, self.model
        return {
            "conclusion": self.conclusion,
            "verdict": found.verdict,
            "reliable": found.is_reliable,
            "format": self.history.format,
            "workflows": len(self.history.runs),
            "tasks": self.history.attempt_count,
            "tasks_compared": len(model.period.tasks),
            "measure": model.period.measure,
            "recorded": found.recorded,
            "replayed": found.replayed,
            "baseline": model.baseline,
            "replay_error": found.error,
            "check": self.check,
            "predicted": found.ours._asdict(),
            "ratio": found.ours.middle / found.today,
            "rules": found.rules,
            "time_spent": {name: parts._asdict() for name, parts in self.breakdowns.items()},
            "what_ifs": [each._asdict() for each in found.what_ifs],
            "oversized": [
                {
                    "type": each.type,
                    "tasks": each.tasks,
                    "cores": each.cores and each.cores._asdict(),
                    "memory": each.memory and each.memory._asdict(),
                }
                for each in self.oversized
            ],
            # As --machines takes them.
            "machines": [
                {
                    "id": each.id,
                    "speed": each.speed,
                    "slots": each.slots,
                    "resources": dict(each.resources),
                    "labels": each.labels,
                }
                for each in model.cluster.machines
            ],
            "delays": model.delays._asdict(),
            "inferred_edges": model.inferred_edges,
            "assumptions": self.assumptions,
        }


def summarise(
    history: History,
    cluster: Cluster,
    most_tasks: int,
    weights: Path | None = None,
    on_done: Callable[[int, int], None] = lambda done, total: None,
) -> Summary:
    """Model a period of the history, check the model, and predict from it."""
    oversized = oversized_types(history)
    model = build_model(history, choose_period(history.runs, most_tasks), cluster)
    return Summary(history, model, predict(model, oversized, weights, on_done), oversized)
