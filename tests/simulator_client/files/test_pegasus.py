"""What DAX 3 and Pegasus YAML leave to the planner: edges from files, and catalog profiles."""

import json

import pytest

from service.core.errors import InvalidInputError
from simulator_client.files.traces.loading import read_trace

GIB = 2**30


def as_dax(jobs, edges=(), catalog=(), version="3.6"):
    def profiles(entry):
        return "".join(
            f'<profile namespace="{space}" key="{key}">{value}</profile>'
            for space, keys in entry.get("profiles", {}).items()
            for key, value in keys.items()
        )

    def names(entry):
        keys = [key for key in ("id", "name", "namespace", "version") if key in entry]
        return " ".join(f'{key}="{entry[key]}"' for key in keys)

    lines = [f'<adag version="{version}">' if version else "<adag>"]
    for entry in catalog:
        sites = (f'<pfn site="{s["name"]}">{profiles(s)}</pfn>' for s in entry.get("sites", ()))
        lines.append(f"<executable {names(entry)}>{profiles(entry)}{''.join(sites)}</executable>")
    for each in jobs:
        uses = (f'<uses name="{u["lfn"]}" link="{u["type"]}"/>' for u in each["uses"])
        lines.append(f"<job {names(each)}>{profiles(each)}{''.join(uses)}</job>")
    lines += [f'<child ref="{child}"><parent ref="{parent}"/></child>' for parent, child in edges]
    return "\n".join([*lines, "</adag>"])


def as_pegasus_5(jobs, edges=(), catalog=()):
    return json.dumps(
        {
            "transformationCatalog": {"transformations": catalog},
            "jobs": jobs,
            "jobDependencies": [{"id": parent, "children": [child]} for parent, child in edges],
        }
    )


@pytest.fixture(params=[as_dax, as_pegasus_5])
def read(request, tmp_path):
    def read(*parts):
        (tmp_path / "workflow").write_text(request.param(*parts))
        return read_trace(tmp_path / "workflow")

    return read


def job(task_id, reads="", writes="", **fields):
    uses = [{"lfn": file, "type": "input"} for file in reads]
    uses += [{"lfn": file, "type": "output"} for file in writes]
    return {"id": task_id, "name": "sort", "uses": uses, **fields}


def pegasus(**keys):
    return {"profiles": {"pegasus": keys}}


def parents_of(trace):
    return {spec.id: "".join(sorted(spec.parents)) for spec in trace.dag.specs if spec.parents}


CHAIN = [
    job("a", "", "x", **pegasus(runtime=20)),
    job("b", "x", "y", **pegasus(runtime=30)),
    job("c", "y", "", **pegasus(runtime=40)),
]


def test_files_add_edges_to_the_declared_ones(read):
    trace = read(CHAIN, ["ab"])
    assert (parents_of(trace), trace.dag.critical_path) == ({"b": "a", "c": "b"}, 90)
    assert trace.repairs == ["1 edge implied by files added to those declared, as Pegasus does"]
    assert read(CHAIN, ["ab", "bc"]).repairs == []


@pytest.mark.parametrize(("version", "edges"), [("2.1", 1), ("3.0", 2), ("", 2)])
def test_dax_2_keeps_only_its_declared_edges(tmp_path, version, edges):
    (tmp_path / "workflow").write_text(as_dax(CHAIN, ["ab"], version=version))
    assert read_trace(tmp_path / "workflow").dag.edge_count == edges


def test_a_file_with_two_writers_comes_from_the_last_listed(read):
    jobs = [job("r"), job("a", "", "x"), job("b", "", "x"), job("c", "x")]
    assert parents_of(read(jobs, ["rb", "ra"])) == {"a": "r", "b": "r", "c": "b"}


def test_implied_edges_that_make_a_cycle_are_left_out(read):
    jobs = [job("a", "", "x"), job("b", "x"), job("c", "", "x")]
    trace = read(jobs, ["ab", "bc"])
    assert parents_of(trace) == {"b": "a", "c": "b"}
    assert "to avoid a cycle" in trace.repairs[0]
    with pytest.raises(InvalidInputError, match="cycle"):
        read(jobs, ["ab", "ba"])


def test_a_sites_profile_goes_before_the_transformations_and_after_the_tasks(read):
    site = {"name": "pool", **pegasus(runtime=70, cores=4)}
    catalog = [{"name": "sort", "sites": [site], **pegasus(runtime=5, cores=2, memory="2G")}]
    trace = read([job("a"), job("b", **pegasus(runtime=1, cores=8))], [], catalog)
    assert trace.dag.workloads == [70, 1]
    assert trace.needs == {
        "a": {"slots": 4, "memory": 2 * GIB},
        "b": {"slots": 8, "memory": 2 * GIB},
    }
    assert trace.repairs == ["1 runtime taken from the transformation catalog"]


def test_among_sites_the_tasks_own_counts_or_else_the_first(read):
    sites = [{"name": "fast", **pegasus(runtime=10)}, {"name": "slow", **pegasus(runtime=90)}]
    pinned = job("b", profiles={"selector": {"execution.site": "slow"}})
    trace = read([job("a"), pinned], [], [{"name": "sort", "sites": [{"name": "bare"}, *sites]}])
    assert trace.dag.workloads == [10, 90]
    assert "1 task given the first of several" in trace.repairs[1]


def test_transformations_of_one_name_differ_by_namespace_and_version(read):
    kinds = [{"namespace": n, "version": v} for n, v in ("p1", "p2", "q1")]
    catalog = [{"name": "sort", **kind, **pegasus(runtime=n)} for n, kind in enumerate(kinds, 1)]
    trace = read([job(f"t{n}", **kind) for n, kind in enumerate(kinds)], [], catalog)
    assert trace.dag.workloads == [1, 2, 3]
