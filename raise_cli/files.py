"""The commands `inspect`, `submit` and `generate`."""

from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from raise_cli import options, output, remote
from service.core.errors import InvalidInputError
from simulator_client.files.traces.trace import REFERENCE_SPEED, Trace

_TYPES_SHOWN = 15

Source = Annotated[
    str,
    typer.Argument(
        metavar="WORKFLOW", help="A workflow file, a folder of them, or a shape such as montage:50."
    ),
]


def inspect(
    source: Source,
    draw: Annotated[
        Path | None, typer.Option(metavar="IMAGE", help="Draw it to a .png, .svg, .pdf or .dot.")
    ] = None,
    json: output.Json = False,
) -> None:
    """Summarise a workflow file, or each one in a folder."""
    from simulator_client.pictures import drawing
    from simulator_client.workloads.sources import read_source, remark_on_repairs

    is_folder = Path(source).is_dir()
    if draw and is_folder:
        raise InvalidInputError("conflicting_flags", "--draw takes one file, not a folder")
    summaries = []
    errors: list[InvalidInputError] = []
    for path, trace in read_source(source, output.remark, errors.append):
        remark_on_repairs(path, trace.repairs, output.remark)
        summaries.append(_summary(path, trace))
        if draw:
            drawing.draw(trace.in_seconds(), path.name, draw, trace.has_runtimes)
    if summaries and json:
        output.print_json(summaries if is_folder else summaries[0])
    elif summaries and is_folder:
        _print_listing(summaries, Path(source))
    elif summaries:
        _print_summary(summaries[0])
    for error in errors:
        output.remark(f"error: {error}")
    if errors:
        raise typer.Exit(2)


def submit(
    source: Source,
    url: remote.Url = remote.DEFAULT_URL,
    pool: Annotated[str, typer.Option(help="The pool to submit to.")] = "default",
    workflow_id: Annotated[
        str | None, typer.Option("--id", help="The workflow's id.  [default: the file's name]")
    ] = None,
    api_key: remote.ApiKey = None,
    default_runtime: options.DefaultRuntime = None,
    reference_speed: options.ReferenceSpeed = REFERENCE_SPEED,
    json: output.Json = False,
) -> None:
    """Send a workflow file to a running service, for an engine to ask about its tasks."""
    from simulator_client.files.traces.loading import trace_name
    from simulator_client.replay.pool_client import PoolClient
    from simulator_client.workloads.sources import Runtimes, read_source, remark_on_repairs

    runtimes, is_folder = Runtimes(default_runtime, reference_speed), Path(source).is_dir()
    if workflow_id and is_folder:
        raise InvalidInputError("conflicting_flags", "--id takes one file, not a folder")
    # Every file is read before any is sent, so that a broken one changes nothing.
    bodies: dict[str, dict[str, Any]] = {}
    for path, trace in read_source(source, output.remark):
        remark_on_repairs(path, trace.repairs, output.remark)
        name = workflow_id or trace_name(path)
        if name in bodies:
            raise InvalidInputError(
                "duplicate_workflow", f"{path}: another file is called {name!r}; rename one"
            )
        dag = trace.workloads(runtimes.reference_speed, runtimes.default, with_inputs=True)
        bodies[name] = {"id": name, "tasks": dag.specs}
    with closing(PoolClient(url, pool, api_key)) as client:
        answers = [client.call("/workflows", body) for body in bodies.values()]
    if json:
        output.print_json(answers if is_folder else answers[0])
    else:
        for answer in answers:
            print(f"{answer['id']}: {len(answer['tasks']):,} tasks, {answer['status']}")


def generate(
    shape: Annotated[
        str, typer.Argument(help="montage, cybershake, inspiral, sipht or epigenomics.")
    ],
    size: Annotated[int, typer.Argument(help="The number of tasks.")],
    seed: Annotated[int, typer.Option(min=0, help="Decides the runtimes.")] = 0,
) -> None:
    """Print a workflow in the shape of a Pegasus application, as DAX 2.1."""
    import numpy as np

    from simulator_client.files.traces.dax import write_dax
    from simulator_client.workloads import shapes

    dag = shapes.generate(shape.lower(), size, np.random.default_rng(seed))
    print(write_dax(dag, f"{shape.lower()}-{size}"), end="")


def _summary(path: Path, trace: Trace) -> dict[str, Any]:
    dag = trace.in_seconds()
    return {
        "file": str(path),
        "format": trace.format,
        "tasks": len(dag),
        "edges": dag.edge_count,
        "total_runtime": dag.total_work if trace.has_runtimes else None,
        "critical_path": dag.critical_path if trace.has_runtimes else None,
        "edge_bytes": sum(trace.edge_bytes.values()) if trace.edge_bytes else None,
        "types": dict(Counter(spec.type for spec in dag.specs if spec.type).most_common()),
        "repairs": trace.repairs,
    }


def _seconds(value: float | None) -> str:
    return "unknown" if value is None else f"{value:,.2f} s"


def _print_summary(summary: dict[str, Any]) -> None:
    edge_bytes = summary["edge_bytes"]
    print("{file}: {format}, {tasks:,} tasks, {edges:,} edges".format(**summary))
    print(f"Total runtime:  {_seconds(summary['total_runtime'])}")
    print(f"Critical path:  {_seconds(summary['critical_path'])}")
    print(f"Bytes on edges: {'unknown' if edge_bytes is None else format(edge_bytes, ',')}")
    rows = [(kind, f"{count:,}") for kind, count in summary["types"].items()]
    if len(rows) > _TYPES_SHOWN:
        rows[_TYPES_SHOWN:] = [(f"and {len(rows) - _TYPES_SHOWN:,} more types", "")]
    if rows:
        output.print_table(("type", "tasks"), rows)


def _print_listing(summaries: list[dict[str, Any]], folder: Path) -> None:
    output.print_table(
        ("file", "tasks", "edges", "total runtime", "critical path"),
        [
            (
                str(Path(summary["file"]).relative_to(folder)),
                f"{summary['tasks']:,}",
                f"{summary['edges']:,}",
                _seconds(summary["total_runtime"]),
                _seconds(summary["critical_path"]),
            )
            for summary in summaries
        ],
    )
