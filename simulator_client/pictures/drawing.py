"""A picture of a workflow: stages from top to bottom, a colour for each type of task."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from service.core.dag import Dag
from service.core.errors import InvalidInputError

IMAGE_ENDINGS = (".png", ".svg", ".pdf")
_TYPES_COLOURED = 18


def draw(dag: Dag, title: str, path: Path, with_critical_path: bool) -> None:
    """The file's ending picks the format."""
    title = printable(title)
    critical = critical_tasks(dag) if with_critical_path else []
    if path.suffix.lower() == ".dot":
        path.write_text(_graphviz(dag, title, critical), encoding="utf-8")
    elif path.suffix.lower() in IMAGE_ENDINGS:
        _plot(dag, title, critical, path)
    else:
        endings = ", ".join((*IMAGE_ENDINGS, ".dot"))
        raise InvalidInputError("unknown_image_format", f"{path} must end in one of {endings}")


def critical_tasks(dag: Dag) -> list[int]:
    path = [max(dag.roots, key=dag.path_to_exit.__getitem__)]
    while children := dag.children[path[-1]]:
        path.append(max(children, key=dag.path_to_exit.__getitem__))
    return path


def layout(dag: Dag) -> list[tuple[float, int]]:
    """Each task's place across (0 to 1) and its stage. A task sits near its parents."""
    stages = [0] * len(dag)
    members: defaultdict[int, list[int]] = defaultdict(list)
    for task in dag.order:
        stages[task] = max((stages[parent] + 1 for parent in dag.parents[task]), default=0)
        members[stages[task]].append(task)
    across = [0.0] * len(dag)
    for stage in range(len(members)):
        tasks = members[stage]
        if stage:
            tasks.sort(key=lambda task: fmean(across[parent] for parent in dag.parents[task]))
        else:
            tasks.sort(key=lambda task: min(dag.children[task], default=len(dag)))
        for rank, task in enumerate(tasks):
            across[task] = (rank + 0.5) / len(tasks)
    return list(zip(across, stages, strict=True))


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


@contextmanager
def plain_text() -> Iterator[None]:
    """Names from a file are text, never formulas, and the font may lack their letters."""
    from matplotlib import rc_context

    with rc_context({"text.parse_math": False, "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield


def type_colour(number: int) -> tuple[float, float, float, float]:
    """The palette pairs each dark colour with a light one: the dark ones go first."""
    from matplotlib import colormaps

    return colormaps["tab20"](2 * number % 20 + number // 10)


def _graphviz(dag: Dag, title: str, critical: list[int]) -> str:
    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    bold = set(pairwise(critical))
    lines = [f"digraph {quoted(title)} {{"]
    for task, spec in enumerate(dag.specs):
        label = f"{spec.id}\n{spec.type}" if spec.type else spec.id
        lines.append(f"  {task} [label={quoted(label)}];")
        lines += [
            f"  {parent} -> {task}{' [penwidth=3]' if (parent, task) in bold else ''};"
            for parent in dag.parents[task]
        ]
    return "\n".join([*lines, "}", ""])


def _plot(dag: Dag, title: str, critical: list[int], path: Path) -> None:
    try:
        from matplotlib.collections import LineCollection
        from matplotlib.figure import Figure
    except ImportError:
        raise InvalidInputError(
            "no_matplotlib", "images need matplotlib: install it, or draw to a .dot file"
        ) from None

    places = layout(dag)
    widths = Counter(stage for _, stage in places)
    size = max(2.0, min(120.0, (450 / max(*widths.values(), len(widths))) ** 2))
    by_type: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    common = dict(Counter(spec.type for spec in dag.specs).most_common(_TYPES_COLOURED))
    for task in dag.order:
        kind = dag.specs[task].type
        by_type[kind if kind and kind in common else "other"].append(places[task])

    with plain_text():
        figure = Figure(figsize=(10, min(14, 2.5 + 0.55 * len(widths))))
        axes = figure.subplots()
        edges = [(places[p], places[task]) for task in range(len(dag)) for p in dag.parents[task]]
        axes.add_collection(LineCollection(edges, colors="0.7", linewidths=0.6, zorder=1))
        handles: list[Any] = []
        labels = []
        for number, (kind, points) in enumerate(by_type.items()):
            across, down = zip(*points, strict=True)
            handles.append(axes.scatter(across, down, s=size, color=type_colour(number), zorder=3))
            labels.append(f"{printable(kind[-40:])} ({len(points):,})")
        if len(critical) > 1:
            handles += axes.plot(*zip(*(places[t] for t in critical), strict=True), "k", zorder=2)
            labels.append("critical path")
        axes.set(title=title, xlim=(-0.02, 1.02), ylim=(len(widths) - 0.5, -0.5))
        axes.set_axis_off()
        scale = (60 / size) ** 0.5
        axes.legend(
            handles,
            labels,
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
            markerscale=scale,
        )
        figure.savefig(path, dpi=120, bbox_inches="tight")
