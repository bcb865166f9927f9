import pytest

from service.core.commands import Submission
from service.core.dag import Dag
from support.dispatching import GIB, Site, machine, task


@pytest.fixture(scope="module")
def site():
    site = Site(machine("node", 4, memory=8 * GIB))
    site.submit("w", [task("runs", 100, memory=6 * GIB), task("child", 1, parents=("runs",))])
    site.submit("wide", [task("t", 50, 4)], priority=2)
    site.submit("large", [task("t", 1, memory=4 * GIB)], priority=1)
    site.submit("long", [task("t", 900)])
    site.submit("odd", [task("t", 1, licence=1)])
    site.call(workflows=[Submission("kept back", Dag([task("t")]))])
    return site


@pytest.mark.parametrize(
    ("workflow_id", "task_id", "reason", "named"),
    [
        ("w", "child", "parent", "'runs'"),
        ("wide", "t", "resource", "4 slots"),
        ("large", "t", "resource", "4 GiB of memory"),
        ("long", "t", "reservation", "'node' is reserved for task 't' of workflow 'wide'"),
        ("odd", "t", "unplaceable", "'licence'"),
        ("kept back", "t", "engine", "has not asked"),
    ],
)
def test_the_detail_names_what_the_task_waits_for(site, workflow_id, task_id, reason, named):
    answer = site.waiting_for(workflow_id, task_id)
    assert (answer.reason, named in answer.detail) == (reason, True)


def test_a_task_that_runs_waits_for_nothing(site):
    assert site.waiting_for("w", "runs") is None


def test_a_task_behind_another_owners_names_that_owner():
    site = Site(machine("m"))
    site.submit("w", [task("a", 2), task("b", 1)], owner="physics")
    site.submit("v", [task("c", 1)], owner="biology")
    behind = site.waiting_for("w", "b")
    assert (behind.reason, "'biology'" in behind.detail) == ("owner", True)
    assert site.waiting_for("v", "c").reason == "resource"


def test_a_task_that_passes_over_a_slow_machine_names_the_one_that_it_waits_for():
    site = Site(machine("fast", speed=10), machine("slow"))
    site.submit("w", [task("a", 100), task("b", 99)])
    answer = site.waiting_for("w", "b")
    assert (answer.reason, "'fast'" in answer.detail) == ("machine", True)
