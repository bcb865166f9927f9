"""The commands `inspect`, `submit` and `generate`."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize

from raise_cli import options, output, remote
from service.core.errors import InvalidInputError
from service.core.resources import GPU, MEMORY, SLOTS, amount_of
from simulator_client.files.traces.trace import REFERENCE_SPEED, Needs, Trace

_ROWS_SHOWN = 15
_NEED_HEADINGS = {SLOTS: "cores", MEMORY: "memory", GPU: "GPUs"}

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
    """Summarise a workflow file or a history, or each one in a folder."""
    from simulator_client.pictures import drawing
    from simulator_client.workloads.sources import read_source, remark_on_repairs

    is_folder = Path(source).is_dir()
    if draw and is_folder:
        raise InvalidInputError("conflicting_flags", "--draw takes one file, not a folder")
    summaries = []
    errors: list[InvalidInputError] = []
    found = read_source(source, output.remark, lambda _, error: errors.append(error), as_one=True)
    for path, trace in found:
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
        if any(n > (name == SLOTS) for name, n in _largest(trace.needs.values()).items()):
            output.remark(f"{path}: its tasks' cores, memory and GPUs are not sent")
        name = workflow_id or trace.name or trace_name(path)
        if name in bodies:
            raise InvalidInputError(
                "duplicate_workflow", f"{path}: two workflows would be called {name!r}; rename one"
            )
        dag = trace.workloads(runtimes.reference_speed, runtimes.default, with_inputs=True)
        bodies[name] = {"id": name, "tasks": dag.specs}
    with closing(PoolClient(url, pool, api_key)) as client:
        answers = [client.call("/workflows", body) for body in bodies.values()]
    if json:
        output.print_json(answers if is_folder or len(answers) > 1 else answers[0])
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
        "workflows": trace.runs,
        "tasks": len(dag),
        "edges": dag.edge_count,
        "total_runtime": dag.total_work if trace.has_runtimes else None,
        "critical_path": dag.critical_path if trace.has_runtimes else None,
        "edge_bytes": sum(trace.edge_bytes.values()) if trace.edge_bytes else None,
        "types": dict(Counter(spec.type for spec in dag.specs if spec.type).most_common()),
        "needs": _largest(trace.needs.values()),
        "needs_by_type": _needs_by_type(trace),
        "machines": _machines(trace),
        "repairs": trace.repairs,
    }


def _largest(needs: Iterable[Needs]) -> Needs:
    """Return the most that any of the tasks needs of each resource."""
    largest: Needs = {}
    for each in needs:
        for name, amount in each.items():
            largest[name] = max(amount, largest.get(name, 0))
    return largest


def _needs_by_type(trace: Trace) -> dict[str, Needs]:
    by_type: defaultdict[str, list[Needs]] = defaultdict(list)
    for spec in trace.dag.specs:
        if spec.type and spec.id in trace.needs:
            by_type[spec.type].append(trace.needs[spec.id])
    return {kind: _largest(needs) for kind, needs in by_type.items()}


def _machines(trace: Trace) -> list[dict[str, Any]]:
    tasks = Counter(trace.ran_on.values())
    return [
        {
            "id": machine.id,
            SLOTS: machine.slots,
            MEMORY: amount_of(machine.resources, MEMORY) or None,
            "tasks": tasks[machine.id],
        }
        for machine in trace.machines
    ]


def _amount(name: str, amount: float | None) -> str:
    if amount is None:
        return ""
    return ByteSize(amount).human_readable(separator=" ") if name == MEMORY else f"{amount:,.0f}"


def _seconds(value: float | None) -> str:
    return "unknown" if value is None else f"{value:,.2f} s"


def _print_summary(summary: dict[str, Any]) -> None:
    edge_bytes = summary["edge_bytes"]
    print("{file}: {format}, {tasks:,} tasks, {edges:,} edges".format(**summary))
    if summary["workflows"] > 1:
        print(f"Workflows:      {summary['workflows']:,}")
    print(f"Total runtime:  {_seconds(summary['total_runtime'])}")
    print(f"Critical path:  {_seconds(summary['critical_path'])}")
    print(f"Bytes on edges: {'unknown' if edge_bytes is None else format(edge_bytes, ',')}")
    needed = {name: heading for name, heading in _NEED_HEADINGS.items() if name in summary["needs"]}
    if needed:
        most = (f"{heading} {_amount(n, summary['needs'][n])}" for n, heading in needed.items())
        print(f"Largest needs:  {', '.join(most)}")
    by_type = summary["needs_by_type"]
    _print_first_rows(
        ("type", "tasks", *(f"most {heading}" for heading in needed.values())),
        [
            (kind, f"{count:,}", *(_amount(n, by_type.get(kind, {}).get(n)) for n in needed))
            for kind, count in summary["types"].items()
        ],
    )
    _print_first_rows(
        ("machine", "cores", "memory", "tasks"),
        [
            (each["id"], *(_amount(name, each[name]) for name in (SLOTS, MEMORY, "tasks")))
            for each in summary["machines"]
        ],
    )


def _print_first_rows(headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> None:
    if len(rows) > _ROWS_SHOWN:
        rows[_ROWS_SHOWN:] = [(f"and {len(rows) - _ROWS_SHOWN:,} more {headings[0]}s",)]
    if rows:
        output.print_table(headings, rows)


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
