"""Draws a workflow: stages from top to bottom, and a colour for each type of task."""

from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from service.core.dag import Dag
from simulator_client.pictures import style

_TYPES_COLOURED = 18


def draw(dag: Dag, title: str, path: Path, with_critical_path: bool) -> None:
    """Write the picture in the format that the file's ending names."""
    title = style.printable(title)
    critical = _critical_tasks(dag) if with_critical_path else []
    if path.suffix.lower() == ".dot":
        path.write_text(_graphviz(dag, title, critical), encoding="utf-8")
    else:
        style.check_image_format(path, ".dot")
        _plot(dag, title, critical, path)


def _critical_tasks(dag: Dag) -> list[int]:
    path = [max(dag.roots, key=dag.path_to_exit.__getitem__)]
    while children := dag.children[path[-1]]:
        path.append(max(children, key=dag.path_to_exit.__getitem__))
    return path


def _layout(dag: Dag) -> list[tuple[float, int]]:
    """Return each task's position across (0 to 1) and its stage. A task sits near its parents."""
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
    from matplotlib.collections import LineCollection

    places = _layout(dag)
    widths = Counter(stage for _, stage in places)
    size = max(2.0, min(120.0, (450 / max(*widths.values(), len(widths))) ** 2))
    by_type: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    kinds = style.common_types(dag.specs, _TYPES_COLOURED)
    for task in dag.order:
        by_type[kinds[dag.specs[task].id]].append(places[task])

    with style.figure(figsize=(10, min(14, 2.5 + 0.55 * len(widths)))) as figure:
        axes = figure.subplots()
        edges = [(places[p], places[task]) for task in range(len(dag)) for p in dag.parents[task]]
        axes.add_collection(LineCollection(edges, colors="0.7", linewidths=0.6, zorder=1))
        handles: list[Any] = []
        labels = []
        for number, (kind, points) in enumerate(by_type.items()):
            across, down = zip(*points, strict=True)
            handles.append(axes.scatter(across, down, s=size, color=style.colour(number), zorder=3))
            labels.append(f"{style.printable(kind[-40:])} ({len(points):,})")
        if len(critical) > 1:
            handles += axes.plot(*zip(*(places[t] for t in critical), strict=True), "k", zorder=2)
            labels.append("critical path")
        axes.set(title=title, xlim=(-0.02, 1.02), ylim=(len(widths) - 0.5, -0.5))
        axes.set_axis_off()
        axes.legend(handles, labels, markerscale=(60 / size) ** 0.5, **style.LEGEND_BESIDE)
        figure.savefig(path, dpi=120, bbox_inches="tight")
