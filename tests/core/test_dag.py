import math

import pytest

from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.specs import TaskSpec
from support.builders import dag, pool_with


def test_paths_of_a_diamond():
    diamond = dag(a=1, b=(2, "a"), c=(5, "a"), d=(3, "b", "c", "c"))
    workflow = pool_with(diamond, m=1).workflow("w")
    assert [task.path_after for task in workflow.tasks] == [8, 3, 3, 0]
    assert [workflow.paths.lightest_path_after(task) for task in workflow.tasks] == [5, 3, 3, 0]
    assert (diamond.critical_path, diamond.total_work, diamond.edge_count) == (9, 11, 4)
    assert [child.id for child in workflow.children_of(workflow.task("a"))] == ["c", "b"]


@pytest.mark.parametrize(
    ("tasks", "code", "words"),
    [
        ({}, "no_tasks", "no tasks"),
        ({"a": (1, "a")}, "cycle", "'a' -> 'a'"),
        (
            {"after": (1, "c"), "a": (1, "c"), "b": (1, "a"), "c": (1, "b")},
            "cycle",
            "cycle: 'c' -> 'a' -> 'b' -> 'c';",
        ),
        ({"a": (1, "ghost")}, "unknown_parent", "'ghost'"),
        ({"a": math.nan}, "invalid_workload", "'a'"),
        ({"a": math.inf}, "invalid_workload", "'a'"),
        ({"a": -1}, "invalid_workload", "'a'"),
    ],
)
def test_refusals_name_their_cause(tasks, code, words):
    with pytest.raises(InvalidInputError, match=words) as refusal:
        dag(**tasks)
    assert refusal.value.code == code


def test_a_duplicate_id_is_refused():
    with pytest.raises(InvalidInputError, match="duplicate task id 'a'"):
        Dag([TaskSpec("a"), TaskSpec("a")])


def test_missing_workloads_take_the_mean_of_the_others():
    assert dag(a=2, b=None, c=4).workloads == [2, 3, 4]
    assert dag(a=None).workloads == [1]


def test_depth_needs_no_recursion_and_a_long_cycle_is_cut_short():
    chain = [TaskSpec(str(i), 1, None, (str(i - 1),)) for i in range(1, 20_000)]
    assert Dag([TaskSpec("0", 1), *chain]).critical_path == 20_000
    with pytest.raises(InvalidInputError, match="20000 tasks in all") as refusal:
        Dag([TaskSpec("0", 1, None, ("19999",)), *chain])
    assert len(refusal.value.detail) < 400


def test_sameness_ignores_order_only():
    one = dag(a=1, b=1, c=(1, "a", "b"))
    assert one.declares_same_tasks(dag(c=(1, "b", "a"), b=1, a=1))
    assert not one.declares_same_tasks(dag(a=1, b=1, c=(1, "a")))
    assert not one.declares_same_tasks(dag(a=2, b=1, c=(1, "a", "b")))
