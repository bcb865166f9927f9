import gzip
import json
import unicodedata
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raise_client._files.documents import MAX_DEPTH, parse_yaml
from raise_client._files.errors import FileError
from raise_client._files.text import MAX_FILE_BYTES
from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.specs import TaskSpec
from simulator_client.bench.speed.workflow_files import FILE_BYTES, WRITERS
from simulator_client.files.traces.loading import read_trace
from simulator_client.workloads.sources import Runtimes, load_workflows

SAMPLES = sorted((Path(__file__).parent / "samples").glob("diamond-*"))
DIAMOND = {
    "début": (1.5, "split", set()),
    "left": (10, "map", {"début"}),
    "right": (2.5, "map", {"début"}),
    "end": (3, "join", {"left", "right"}),
}
DIAMOND_BYTES = {
    ("début", "left"): 100,
    ("début", "right"): 200,
    ("left", "end"): 30,
    ("right", "end"): 4000,
}
each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """The name gives no hint of the format."""
    path = tmp_path_factory.mktemp("traces") / "workflow.dat"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path)

    return read


def tasks_of(dag):
    return {spec.id: (spec.workload, spec.type, set(spec.parents)) for spec in dag.specs}


def dax(*elements):
    return "\n".join(["<adag>", *elements, "</adag>"])


def job(name, runtime=1, **files):
    """`job("a", f="output 5")` uses the file f with that link and size."""
    uses = "".join(
        f'<uses file="{file}" link="{use.partition(" ")[0]}" size="{use.partition(" ")[2]}"/>'
        for file, use in files.items()
    )
    return f'<job id="{name}" runtime="{runtime}">{uses}</job>'


def edge(parent, child):
    return f'<child ref="{child}"><parent ref="{parent}"/></child>'


def wfformat(*tasks):
    return json.dumps({"workflow": {"tasks": tasks}})


SAVED_AS = {
    "plain": str.encode,
    "gzip": lambda text: gzip.compress(text.encode()),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "big-endian utf-16": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "gzipped utf-16 with crlf": lambda text: gzip.compress(
        text.replace("\n", "\r\n").encode("utf-16")
    ),
    "windows-1252": lambda text: text.encode("cp1252"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines first": lambda text: f"\n\n{text}".encode(),
    "one decomposed accent": lambda text: text.replace(
        "é", unicodedata.normalize("NFD", "é"), 1
    ).encode(),
    "stray spaces": lambda text: (
        text.replace('"left"', '" left\xa0"', 1).replace('"1.5"', '" 1.5 "').encode()
    ),
    "numbers as strings": lambda text: (
        text.replace(": 10,", ': "10",').replace(": 4000", ': "4e3"').encode()
    ),
}


@each_sample
@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_every_format_however_saved_gives_the_same_workflow(read, sample, saved_as):
    trace = read(SAVED_AS[saved_as](sample.read_text(encoding="utf-8")))
    assert tasks_of(trace.dag) == DIAMOND
    assert trace.edge_bytes == DIAMOND_BYTES
    inferred = ["4 edges inferred from files, since none is declared"]
    assert trace.repairs == (inferred if "nextflow" in sample.name else [])


def test_negative_and_missing_numbers_are_repaired_and_reported(read):
    trace = read(
        dax(job("a", -3, f="output -9"), job("b", "", f="input"), job("c", 0), edge("a", "b"))
    )
    assert [spec.workload for spec in trace.dag.specs] == [0, None, 0]
    assert trace.edge_bytes == {("a", "b"): 0}
    assert trace.repairs == [
        "1 negative runtime set to zero",
        "1 negative file size set to zero",
        "1 runtime missing, of 3",
    ]


def test_a_missing_runtime_among_known_ones_is_zero_or_the_default(tmp_path):
    (tmp_path / "w.xml").write_text(dax(job("a", 2), job("b", "")))
    for default, expected in [(None, [32, 0]), (5, [32, 80])]:
        remarks = []
        [(_, dag)] = load_workflows([str(tmp_path)], Runtimes(default), remarks.append)
        assert dag.workloads == expected
        assert len(remarks) == 1


def test_edges_are_inferred_only_when_none_is_declared(read):
    jobs = [job("a", f="output"), job("b", f="input"), job("isolated")]
    assert read(dax(*jobs)).dag.specs[1].parents == ("a",)
    assert read(dax(*jobs, edge("a", "isolated"))).dag.specs[1].parents == ()


def test_a_link_of_an_unknown_kind_is_reported(read):
    trace = read(dax(job("a", f="outptu", g="checkpoint"), job("b", f="INPUT")))
    assert trace.repairs == ["1 file link ignored, being neither input nor output"]


def test_tasks_that_change_a_file_in_place_take_turns(read):
    trace = read(dax(job("a", f="inout"), job("b", f="inout"), job("c", f="input")))
    assert [spec.parents for spec in trace.dag.specs] == [(), ("a",), ("b",)]


@pytest.mark.parametrize(
    "text",
    [
        dax(
            '<executable name="x"><profile namespace="pegasus" key="runtime">60</profile>',
            "</executable>",
            '<job id="a" name="x"/><job id="b" name="x" runtime="1"/>',
        ),
        "transformationCatalog:\n"
        "  {transformations: [{name: x, profiles: {pegasus: {runtime: 60}}}]}\n"
        "jobs: [{id: a, name: x}, {id: b, name: x, profiles: {pegasus: {runtime: 1}}}]",
    ],
)
def test_a_task_without_a_runtime_takes_its_transformations(read, text):
    assert read(text).dag.workloads == [60, 1]


@pytest.mark.parametrize(
    "name", ["P:TABIX__chr10_1-3__ID0000001", "P:TABIX (sample 1)", "P:TABIX_07"]
)
def test_a_type_is_the_name_without_its_tag_or_number(read, name):
    assert read(wfformat({"name": name})).dag.specs[0].type == "P:TABIX"


@pytest.mark.parametrize(
    ("text", "repair"),
    [
        (
            wfformat({"name": "a", "children": ["old"]}, {"name": "b", "parents": ["a"]}),
            "in children",
        ),
        ("jobs: [{id: a, uses: [{lfn: f, metadata: {size: large}}]}]", "1 size ignored"),
        ("jobs:\n- id: a\n  profiles:\n    pegasus:\n      runtime: 36", "may be cut short"),
    ],
)
def test_what_is_doubtful_is_read_with_a_remark(read, text, repair):
    assert repair in "; ".join(read(text).repairs)


def test_a_folder_skips_other_files_but_not_broken_workflows(tmp_path):
    others = {"README.md": "```\njobs:\n```", "ci.yml": "jobs: [{name: x}]", "log.json": "{}\n{}"}
    for name, text in {**others, "w.xml": dax(job("a"))}.items():
        (tmp_path / name).write_text(text)
    remarks = []
    assert len(load_workflows([str(tmp_path)], Runtimes(), remarks.append)) == 1
    assert len(remarks) == len(others)
    (tmp_path / "zero.dax").touch()
    with pytest.raises(InvalidInputError, match=r"zero\.dax: it is empty"):
        load_workflows([str(tmp_path)], Runtimes(), remarks.append)


def test_children_are_offered_in_the_order_of_their_child_elements(read):
    trace = read(dax(job("root"), job("x"), job("y"), edge("root", "y"), edge("root", "x")))
    assert [spec.id for spec in trace.dag.specs] == ["root", "y", "x"]


def test_a_namespace_prefix_in_a_latin_1_file(read):
    text = '<?xml version="1.0" encoding="ISO-8859-1"?><p:adag xmlns:p="x"><p:job id="é"/></p:adag>'
    assert read(text.encode("latin-1")).dag.specs[0].id == "é"


def test_yaml_anchors_merges_and_nulls():
    text = """---
base: &x {a: 1, b: ~}
other: &y {a: 2, c: 'null'}
merged: {<<: [*x, *y], b: 3}
again: [&x 4, *x]
---
"""
    assert parse_yaml(text) == {
        "base": {"a": "1", "b": None},
        "other": {"a": "2", "c": "null"},
        "merged": {"a": "1", "b": "3", "c": "null"},
        "again": ["4", "4"],
    }


def test_yaml_may_nest_to_the_limit_and_no_deeper():
    assert parse_yaml("[" * MAX_DEPTH + "x" + "]" * MAX_DEPTH)
    with pytest.raises(FileError, match="nested over"):
        parse_yaml("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1))


def test_an_empty_file_logs_no_decoding_warning(read, caplog):
    with pytest.raises(InvalidInputError, match="it is empty"):
        read("")
    assert not caplog.records


def test_yaml_ids_stay_as_written(read):
    text = "jobs: [{id: 010}, {id: no}, {id: 1.10}]\njobDependencies: [{id: 010, children: [no]}]"
    assert tasks_of(read(text).dag).keys() == {"010", "no", "1.10"}


def test_a_specification_without_a_run_has_no_runtimes(read):
    trace = read(json.dumps({"workflow": {"specification": {"tasks": [{"id": "a"}]}}}))
    assert not trace.has_runtimes


ALIAS_BLOW_UP = "jobs: []\nl0: &l0 [x, x]\n" + "".join(
    f"l{i}: &l{i} [{', '.join([f'*l{i - 1}'] * 9)}]\n" for i in range(1, 12)
)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "it is empty"),
        ("id,speed\nm,1", "not a workflow"),
        ("<html></html>", "not a workflow"),
        ('{"workflows": []}', "not a workflow"),
        (b"PK\x03\x04\0\0\0\0", "not a text file"),
        (gzip.compress(b"<adag/>", mtime=0)[:-9], "cut short"),
        (dax(), "no tasks"),
        (dax(job("a"), job("a")), "line 3: duplicate task id 'a'"),
        (dax(job("a"), edge("ghost", "a")), "line 3: .* unknown parent 'ghost'"),
        (dax(job("a"), edge("a", "ghost")), "line 3: .* unknown child 'ghost'"),
        (dax("<jobs>", job("a"), "</jobs>"), "line 3: <job> is inside <jobs>"),
        (
            dax(job("a", x="input", y="output"), job("b", y="input", x="output")),
            "files that they share",
        ),
        (dax(job("a")).encode("utf-16-be"), "save it as UTF-8"),
        (dax("<job/>"), "line 2: the task's id is missing"),
        (dax(job("a"), job("b"), edge("a", "b"), edge("b", "a")), "'b' -> 'a' -> 'b'"),
        (dax(job("a", "1,5")), "line 2: the runtime of 'a' is '1,5'.* decimal comma"),
        (dax(job("a", "NaN")), "line 2: .*'NaN'; it must be a finite number"),
        (dax(job("a", "1_0")), "'1_0'"),
        (dax(job("a", "5 min")), "'5 min'"),
        (dax(job("a"))[:-4], "line 3, column 1: .* ends too early"),
        ('<!DOCTYPE adag [<!ENTITY x "1">]>\n' + dax(job("a", "&x;")), "line 1: XML entities"),
        ("jobs:\n- id: !!python/name:os.getcwd a", "line 2: the YAML tag"),
        (ALIAS_BLOW_UP, "aliases stand for over"),
        ("jobs: &a [*a]", "no finished anchor"),
        ("jobs:\n" + "- " * 100_000, "nested over"),
        ("jobs: [&a x, &a [*a]]", "no finished anchor"),
        ("jobs:\n- id: a\n  id: b", "line 3: .*'id' twice"),
        ("jobs:\n- [id]: a", "line 2: this key is not text"),
        ("jobs:\n- <<: a", "line 2: << .* needs mappings"),
        ("jobs: [{id: a}]\n---\njobs: [{id: b}]", "second YAML document"),
        ("jobs: [{id: a, profiles: {pegasus: {runtime: 1,5}}}]", "decimal comma"),
        ("jobs: [{id: a}]\njobDependencies:\n- id: a\n  children:", "cut short"),
        ("jobs:\n- id: 'a", "line .*bad YAML"),
        ('{"workflow": ' + "[" * 100_000, "nested too deeply"),
        ('{"workflow": {"tasks": [{"name": "a", "runtime": 1,5}]}}', "column 52.* decimal comma"),
        ('{"workflow": {"tasks": [{"name": "a", "name": "b"}]}}', "'name' has two values"),
        (wfformat({"name": "a", "runtime": float("nan")}), r"tasks\[0\].runtime is nan"),
        (wfformat({"name": "a", "runtime": True}), "is True"),
        (wfformat({"name": "a", "parents": "b"}), r"tasks\[0\].parents .* must be a list"),
        (wfformat({"name": "a", "parents": ["a"]}), "'a' -> 'a'"),
        (wfformat({"name": "a"}, {"name": "a"}), "duplicate task id 'a'"),
        (
            wfformat({"name": "n", "id": 1}, {"name": "n", "id": 2, "parents": ["n"]}),
            "several tasks are called 'n'",
        ),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_refusal_names_the_file_the_place_and_the_cause(read, content, words):
    with pytest.raises(InvalidInputError, match=f"workflow.dat: .*{words}"):
        read(content)


def test_the_size_limit_holds_for_plain_and_gzipped_files(read, tmp_path):
    with (tmp_path / "huge.xml").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InvalidInputError, match="256 MiB"):
        read_trace(tmp_path / "huge.xml")
    with pytest.raises(InvalidInputError, match="256 MiB"):
        read(gzip.compress(b" " * 2**20) * 4096)


def test_files_that_imply_millions_of_edges_are_refused(read):
    jobs = [job(f"{link}{i}", f=link) for link in ("input", "output") for i in range(2500)]
    with pytest.raises(InvalidInputError, match="edges implied by its files"):
        read(dax(*jobs))


@pytest.mark.parametrize("writer", WRITERS)
def test_depth_needs_no_recursion(read, writer):
    chain = Dag(TaskSpec(f"t{i}", 16, "t", (f"t{i - 1}",) if i else ()) for i in range(3000))
    assert read(WRITERS[writer](chain)).dag.critical_path == 3000


names = st.text("aZ09é漢 #:/&<'\"-_.,", min_size=1, max_size=6).filter(lambda s: s == s.strip())


@st.composite
def dags(draw):
    ids = draw(st.lists(names, min_size=1, max_size=8, unique=True))
    specs = [
        TaskSpec(
            task_id,
            draw(st.floats(0, 1e9, allow_subnormal=False)) * 16,
            draw(st.sampled_from(["map", "réduire"])),
            tuple(draw(st.lists(st.sampled_from(ids[:i]), unique=True))) if i else (),
        )
        for i, task_id in enumerate(ids)
    ]
    return Dag(draw(st.permutations(specs)))


@pytest.mark.parametrize("writer", WRITERS)
@given(dags())
def test_any_workflow_reads_back_as_it_was_written(read, writer, dag):
    trace = read(WRITERS[writer](dag))
    assert tasks_of(trace.workloads(16, None)) == tasks_of(dag)
    if not writer.startswith("DAX"):
        assert list(trace.edge_bytes.values()) == [FILE_BYTES] * dag.edge_count


@pytest.mark.parametrize("sample", [s for s in SAMPLES if s.suffix != ".yml"], ids=lambda p: p.name)
def test_xml_and_json_cut_anywhere_are_refused(read, sample):
    data = sample.read_bytes().rstrip()
    for length in range(0, len(data), 7):
        with pytest.raises(InvalidInputError):
            read(data[:length])


@each_sample
@given(st.data())
def test_a_damaged_file_is_refused_or_read_but_never_crashes(read, sample, data):
    content = sample.read_bytes()
    start = data.draw(st.integers(0, len(content)))
    junk = data.draw(st.binary(max_size=3) | st.sampled_from([b"null", b"[]", b"{}", b"-1", b'""']))
    with suppress(InvalidInputError):
        trace = read(content[:start] + junk + content[start + data.draw(st.integers(0, 12)) :])
        assert 0 <= trace.in_seconds().critical_path <= trace.in_seconds().total_work + 1e-9


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


@pytest.mark.parametrize("writer", ["WfFormat 1.4, edges inferred", "WfFormat 1.5"])
def test_a_wrong_kind_of_value_anywhere_never_crashes(read, writer):
    document, refusals = json.loads(WRITERS[writer](read_trace(SAMPLES[0]).dag)), 0
    for holder, key in list(places_in(document)):
        original = holder[key]
        for holder[key] in (None, [], [[]], {"x": {}}, "x", 10**400, False):
            try:
                read(json.dumps(document))
            except InvalidInputError:
                refusals += 1
        holder[key] = original
    assert refusals > 100


def test_every_public_file_gives_its_expected_values(shared):
    folder = shared / "workflows" / "real"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        if not expected["acyclic"]:
            with pytest.raises(InvalidInputError, match="cycle"):
                read_trace(folder / name)
            continue
        trace = read_trace(folder / name)
        dag, known = trace.in_seconds(), trace.has_runtimes
        found = {
            "tasks": len(dag),
            "edges": dag.edge_count,
            "edges_inferred_from_files": any("inferred" in repair for repair in trace.repairs),
            "total_runtime": dag.total_work if known else None,
            "critical_path": dag.critical_path if known else None,
        }
        assert found == pytest.approx({key: expected[key] for key in found}, abs=1e-6), name
    synthetic = load_workflows([str(shared / "workflows" / "synthetic")], Runtimes(), print)
    assert dict(synthetic)["Sipht_100"].edge_count == 109
