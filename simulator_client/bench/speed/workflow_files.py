"""Any workflow, written out in each of the formats that we read."""

import json
from collections.abc import Callable
from typing import Any

import yaml

from service.core.dag import Dag
from simulator_client.files.traces.dax import write_dax
from simulator_client.files.traces.trace import REFERENCE_SPEED

FILE_BYTES = 1000


def _runtimes(dag: Dag) -> list[float]:
    return [workload / REFERENCE_SPEED for workload in dag.workloads]


def _links(dag: Dag, task: int) -> list[tuple[str, str]]:
    """Return a task's files: it writes one, and reads its parents'."""
    return [("output", f"f{task}"), *(("input", f"f{parent}") for parent in dag.parents[task])]


def _pegasus_yaml(dag: Dag) -> str:
    jobs = [
        {
            "id": spec.id,
            "name": spec.type,
            "profiles": {"pegasus": {"runtime": runtime}},
            "uses": [
                {"lfn": file, "type": link, "metadata": {"size": FILE_BYTES}}
                for link, file in _links(dag, task)
            ],
        }
        for task, (spec, runtime) in enumerate(zip(dag.specs, _runtimes(dag), strict=True))
    ]
    dependencies = [
        {"id": spec.id, "children": [dag.specs[child].id for child in children]}
        for spec, children in zip(dag.specs, dag.children, strict=True)
        if children
    ]
    document = {"pegasus": "5.0", "jobs": jobs, "jobDependencies": dependencies}
    return yaml.dump(document, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper))


def _wfformat_without_edges(dag: Dag) -> str:
    tasks = [
        {
            "name": spec.id,
            "category": spec.type,
            "runtimeInSeconds": runtime,
            "files": [
                {"name": file, "link": link, "sizeInBytes": FILE_BYTES}
                for link, file in _links(dag, task)
            ],
        }
        for task, (spec, runtime) in enumerate(zip(dag.specs, _runtimes(dag), strict=True))
    ]
    return json.dumps({"schemaVersion": "1.4", "workflow": {"tasks": tasks}})


def _wfformat(dag: Dag) -> str:
    specification: dict[str, Any] = {
        "tasks": [
            {
                "id": spec.id,
                "name": spec.type,
                "parents": spec.parents,
                "inputFiles": [f"f{parent}" for parent in dag.parents[task]],
                "outputFiles": [f"f{task}"],
            }
            for task, spec in enumerate(dag.specs)
        ],
        "files": [{"id": f"f{task}", "sizeInBytes": FILE_BYTES} for task in range(len(dag))],
    }
    runs = [
        {"id": spec.id, "runtimeInSeconds": runtime}
        for spec, runtime in zip(dag.specs, _runtimes(dag), strict=True)
    ]
    workflow = {"specification": specification, "execution": {"tasks": runs}}
    return json.dumps({"schemaVersion": "1.5", "workflow": workflow})


WRITERS: dict[str, Callable[[Dag], str]] = {
    "DAX 2.1": lambda dag: write_dax(dag, "workflow"),
    "Pegasus 5 YAML": _pegasus_yaml,
    "WfFormat 1.4, edges inferred": _wfformat_without_edges,
    "WfFormat 1.5": _wfformat,
}
