import pytest

from simulator_client.workloads.sources import read_source

MIB = 2**20
DAX = """<adag version="3.6">
<executable name="train"><profile namespace="pegasus" key="gpus">2</profile>
  <profile namespace="pegasus" key="cores">8</profile></executable>
<job id="a" name="train" cores="3"><profile namespace="pegasus" key="runtime">5</profile>
  <profile namespace="condor" key="request_memory">2 GiB</profile></job>
<job id="b" name="plain" runtime="1"><profile namespace="env" key="memory">9</profile></job>
</adag>"""
PEGASUS = """pegasus: '5.0'
transformationCatalog:
  transformations: [{name: train, profiles: {pegasus: {gpus: 2, cores: 8}}}]
jobs:
- {id: a, name: train, profiles: {pegasus: {runtime: 5, memory: '2048'}, condor: {request_cpus: 3}}}
- {id: b, name: plain, profiles: {pegasus: {runtime: 1}}}
"""
OLD_WFFORMAT = """{"workflow": {"jobs": [{"name": "a", "runtime": 5, "cores": 2.5, "memory": 300},
{"name": "b", "runtime": 1}]}}"""
NEW_WFFORMAT = """{"workflow": {"specification": {"tasks": [{"id": "a"}]}, "execution": {"tasks":
[{"id": "a", "runtimeInSeconds": 5, "coreCount": 3, "memoryInBytes": 300000}]}}}"""


def read(tmp_path, text):
    (tmp_path / "workflow").write_text(text)
    [(_, trace)] = read_source(str(tmp_path / "workflow"), pytest.fail)
    return trace


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (DAX, {"slots": 3, "memory": 2048 * MIB, "gpu": 2}),
        (PEGASUS, {"slots": 3, "memory": 2048 * MIB, "gpu": 2}),
        (OLD_WFFORMAT, {"slots": 3, "memory": 300_000}),
        (NEW_WFFORMAT, {"slots": 3, "memory": 300_000}),
    ],
    ids=["dax", "pegasus", "wfformat 1.2", "wfformat 1.5"],
)
def test_each_format_gives_what_a_task_needs(tmp_path, text, expected):
    trace = read(tmp_path, text)
    assert (trace.needs, trace.repairs) == ({"a": expected}, [])
    assert (trace.dag.specs[0].workload, trace.dag.specs[0].slots) == (5, 1)


@pytest.mark.parametrize("value", ["ifThenElse(x, 1, 2)", "-4", "1e99"])
def test_a_need_that_is_no_amount_is_ignored_with_a_remark(tmp_path, value):
    trace = read(tmp_path, DAX.replace("2 GiB", value))
    assert trace.needs == {"a": {"slots": 3, "gpu": 2}}
    assert trace.repairs == ["1 need of cores, memory or GPUs ignored: no amount"]


@pytest.mark.parametrize("value", ["2G", "2 GB", "2048m", "2097152 K", "2048"])
def test_condor_counts_memory_in_1024s(tmp_path, value):
    assert read(tmp_path, DAX.replace("2 GiB", value)).needs["a"]["memory"] == 2048 * MIB


@pytest.mark.parametrize(
    "text",
    [
        """{"workflow": {"jobs": [{"name": "a", "runtime": 1, "machine": "n1"}], "machines": [
        {"nodeName": "n1", "cpu": {"count": 24}, "memory": 8000}, {"nodeName": "n2"}, 7]}}""",
        """{"workflow": {"specification": {"tasks": [{"id": "a"}]}, "execution": {
        "tasks": [{"id": "a", "runtimeInSeconds": 1, "machines": ["n1"]}], "machines": [
        {"nodeName": "n1", "cpu": {"coreCount": 24}, "memoryInBytes": 8000000},
        {"nodeName": "n2", "cpu": null}, {"nodeName": "n1"}, {"cpu": {"coreCount": 2}}]}}}""",
    ],
    ids=["1.2", "1.5"],
)
def test_wfformat_gives_its_machines_and_where_each_task_ran(tmp_path, text):
    trace = read(tmp_path, text)
    machines = [(each.id, each.slots, dict(each.resources)) for each in trace.machines]
    assert machines == [("n1", 24, {"memory": 8e6}), ("n2", 1, {})]
    assert trace.ran_on == {"a": "n1"}
    assert [repair[:18] for repair in trace.repairs] == ["1 machine left out"]
