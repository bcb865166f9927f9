from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.core.errors import InvalidInputError
from simulator_client.files.traces.dagman_syntax import MAX_NESTING
from simulator_client.files.traces.loading import read_trace
from simulator_client.files.walking import read_traces

MIB = 2**20
DIAMOND = """# A diamond
JOB A a.sub
NODE B b.sub
SUBDAG EXTERNAL C inner.dag
JOB D d.sub
SCRIPT POST A check.sh $RETURN
RETRY ALL_NODES 2
PARENT A CHILD B C
PARENT B C CHILD D
PARENT B CHILD D
"""
PAIR = "JOB x x.sub\nJOB y y.sub\nPARENT x CHILD y\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def read(tmp_path):
    def read(text, files=None):
        write(tmp_path, {"top": text, **(files or {})})
        return read_trace(tmp_path / "top")

    return read


def parents_of(trace):
    return {spec.id: " ".join(sorted(spec.parents)) for spec in trace.dag.specs}


@pytest.mark.parametrize(
    "text",
    [
        DIAMOND,
        DIAMOND.replace("JOB", "Job").replace("PARENT", "parent").replace("CHILD", "Child"),
        DIAMOND.replace("EXTERNAL", "external").replace(" ", " \t").replace("\n", " \r\n\n  "),
        DIAMOND.replace(" CHILD", " \\\n  # why\n  CHILD").replace("A a", "A \\\n a"),
        DIAMOND.replace("a.sub", '"my a.sub"  # a remark'),
        "\n".join(reversed(DIAMOND.splitlines())),
    ],
    ids=["plain", "case", "spaces", "continued", "quotes", "any order"],
)
def test_nodes_and_edges_however_written(read, text):
    trace = read(text)
    assert parents_of(trace) == {"A": "", "B": "A", "C": "A", "D": "B C"}
    assert (trace.format, trace.has_runtimes) == ("DAGMan", False)
    assert trace.repairs[0].startswith("3 submit files not found")


def test_submit_files_give_types_runtimes_and_needs(read):
    trace = read(
        "JOB a job.sub DIR one\nJOB b job.sub dir two\nJOB c c_ID0000003.sub",
        {
            "one/job.sub": "executable = /bin/bwa\nRequest_CPUs=4\nrequest_memory = \\\n 2G\n"
            "request_gpus = 1\n+pegasus_job_runtime = 75\nqueue 3\nrequest_cpus = 9\n",
            "two/job.sub": 'MY.pegasus_wf_xformation = "sort"\n+pegasus_job_runtime = 0\n'
            "+pegasus_cores = 2\nRequestMemory = 512\n# request_gpus = 1\nQueue\n",
        },
    )
    tasks = [(spec.type, spec.workload) for spec in trace.dag.specs]
    assert tasks == [("bwa", 75), ("sort", None), ("c", None)]
    assert trace.needs == {
        "a": {"slots": 4, "memory": 2048 * MIB, "gpu": 1},
        "b": {"slots": 2, "memory": 512 * MIB},
    }
    assert "1 node of several jobs counted as one job" in trace.repairs


def test_inline_descriptions_and_variables(read):
    trace = read("""SUBMIT-DESCRIPTION shared {
        request_cpus = $(Threads:2)
        request_gpus = 1
    }
    JOB a shared
    JOB b shared
    JOB c shared
    VARS b other="x \\" y" threads="6" request_gpus="5"
    VARS c APPEND request_gpus="3"
    VARS ALL_NODES size="4"
    JOB d {
        request_memory = $(size) GB
        loop = $(loop)$(loop)
        request_cpus = $(loop)
    }
    NODE e @=end
        request_cpus = 7
    @end
    JOB f {
        request_cpus = 7
    } NOOP
    """)
    assert trace.needs == {
        "a": {"slots": 2, "gpu": 1},
        "b": {"slots": 6, "gpu": 1},
        "c": {"slots": 2, "gpu": 3},
        "d": {"memory": 4096 * MIB},
        "e": {"slots": 7},
    }
    assert "1 need of cores, memory or GPUs ignored: no amount" in trace.repairs


def test_done_and_noop_nodes_keep_their_edges_and_take_no_time(read):
    text = (
        "JOB a s\nJOB b s NOOP\nJOB c s done\nJOB d s\nDONE d\nPARENT a CHILD b\nPARENT b CHILD c"
    )
    assert not read(text).has_runtimes
    trace = read(text, {"s": "+pegasus_job_runtime = 9\nrequest_cpus = 2"})
    assert (trace.dag.workloads, trace.dag.edge_count) == ([9, 0, 0, 0], 2)
    assert trace.needs.keys() == {"a"}


def test_splices_includes_and_the_final_node(read):
    top = """JOB start s
    SPLICE one pair.dag DIR sub
    SPLICE two outer.dag
    INCLUDE more.dag
    FINAL tidy s
    SERVICE watch s
    PARENT start CHILD one
    PARENT one CHILD two
    """
    files = {
        "sub/pair.dag": PAIR,
        "sub/x.sub": "request_cpus = 3",
        "outer.dag": "SPLICE in pair.dag DIR sub\nJOB lone s",
        "more.dag": "JOB extra s\nPARENT start CHILD extra",
    }
    trace = read(top, files)
    assert parents_of(trace) == {
        "start": "",
        "extra": "start",
        "one+x": "start",
        "one+y": "one+x",
        "two+in+x": "one+y",
        "two+in+y": "two+in+x",
        "two+lone": "one+y",
        "tidy": "extra two+in+y two+lone",
    }
    assert trace.needs.keys() == {"one+x", "two+in+x"}
    assert "1 SERVICE or PROVISIONER node left out" in trace.repairs


def test_pins_connect_two_splices(read):
    files = {"p": f"{PAIR}PIN_OUT x 1\nPIN_IN y 1"}
    assert parents_of(read("SPLICE a p\nSPLICE b p\nCONNECT a b", files))["b+y"] == "a+x b+x"


def test_a_folder_holds_one_workflow_however_many_files_that_has(tmp_path):
    write(tmp_path, {"a.dag": PAIR, "x.sub": "queue", "z.dag": "SPLICE s a.dag\nJOB j x.sub"})
    found = [(path.name, len(trace.dag)) for path, trace in read_traces(tmp_path, pytest.fail)]
    assert found == [("z.dag", 3)]
    write(tmp_path, {"bad.dag": "JOB a s\nPARENT a"})
    with pytest.raises(InvalidInputError, match=r"bad\.dag: line 2"):
        list(read_traces(tmp_path, pytest.fail))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("PARNET x CHILD y", "line 4: 'PARNET' is no DAGMan command"),
        ("PARENT x y x", "line 4: .*write PARENT NAME... CHILD"),
        ("PARENT x CHILD ghost", "line 4: .*unknown child 'ghost'"),
        ("PARENT y CHILD x", "cycle"),
        ("JOB x other.sub", "line 4: duplicate node 'x'"),
        ("JOB z", "line 4: .*write JOB NAME FILE"),
        ("JOB z z.sub DIR", "line 4: .*write JOB NAME FILE"),
        ("SUBDAG z z.dag", "write SUBDAG EXTERNAL"),
        ("JOB z {\nrequest_cpus = 1", "line 4: .* no closing }"),
        ('VARS ghost a="1"', "line 4: there is no node 'ghost'"),
        ("SPLICE s gone.dag", "line 4: there is no file gone.dag"),
        ("INCLUDE .", "line 4: there is no file"),
        ("INCLUDE top", "includes or splices itself"),
        ("FINAL f s\nFINAL g s", "line 5: only the top file has a FINAL node"),
        ("JOB z {\n+pegasus_job_runtime = 1,5\n}", "runtime of 'z' .* decimal comma"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(read, line, words):
    with pytest.raises(InvalidInputError, match=f"top: .*{words}"):
        read(PAIR + line)


@pytest.mark.parametrize("text", ["Job ID State Elapsed\n1 a b c", "Notes\nJOB a a.sub"])
def test_other_text_is_not_taken_for_dagman(read, text):
    with pytest.raises(InvalidInputError, match="not a workflow"):
        read(text)


@pytest.mark.parametrize(
    ("level", "last", "depth", "words"),
    [
        ("SPLICE a {0}\nSPLICE b {0}", PAIR, 25, "over 1,000,000 tasks"),
        ("INCLUDE {0}\nINCLUDE {0}", "DONE x", 30, "characters, with all that it includes"),
        ("INCLUDE {0}", PAIR, MAX_NESTING, "nested over"),
    ],
)
def test_files_that_expand_past_a_limit_are_refused(read, level, last, depth, words):
    files = {str(n): level.format(n + 1) for n in range(depth)}
    with pytest.raises(InvalidInputError, match=words):
        read("INCLUDE 0", {**files, str(depth): last})


def test_a_line_that_makes_millions_of_edges_is_refused(read):
    parents, children = (" ".join(f"{side}{n}" for n in range(2500)) for side in "pc")
    with pytest.raises(InvalidInputError, match="over 5,000,000 edges"):
        read(f"{PAIR}PARENT {parents} CHILD {children}")


WORDS = """JOB SUBDAG EXTERNAL SPLICE INCLUDE FINAL PARENT CHILD VARS DONE DIR CONNECT PIN_IN
    SUBMIT-DESCRIPTION x y z pair { } @= @ "" \\ # \0 k="v" """


@given(st.lists(st.lists(st.sampled_from(WORDS.split()), max_size=5).map(" ".join), max_size=3))
def test_any_words_are_refused_or_read_but_never_crash(tmp_path_factory, lines):
    folder = tmp_path_factory.mktemp("dag")
    write(folder, {"pair": PAIR, "top": PAIR + "\n".join(lines)})
    with suppress(InvalidInputError):
        assert len(read_trace(folder / "top").dag) >= 2


def test_the_public_files_give_their_expected_values(shared):
    traces = read_traces(shared / "workflows" / "dagman", pytest.fail)
    assert [(len(t.dag), t.dag.edge_count) for _, t in traces] == [(41, 95), (13, 17)]
