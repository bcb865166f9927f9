from typing import get_args

import pytest

from service.core.dag import Dag
from service.core.events import MachineChanged, MachinesDeclared, TaskStopped, WorkflowSubmitted
from service.core.pool import Pool
from service.core.specs import MachineSpec, TaskSpec
from service.scheduling import filters
from support.builders import context_for

MACHINES = (
    MachineSpec("drains", 1, 2, ("gpu",)),
    MachineSpec("unlisted", 1, 2, ("gpu",)),
    MachineSpec("plain", 1, 1),
    MachineSpec("narrow", 1, 1, ("gpu",)),
    MachineSpec("brief", 1, 2, ("gpu",), available_until=5),
    MachineSpec("good", 1, 2, ("gpu",)),
    MachineSpec("spare", 1, 2, ("gpu",)),
)
UNFIT = {
    "drains": "draining",
    "unlisted": "not_a_candidate",
    "plain": "missing_labels",
    "narrow": "too_few_slots",
    "brief": "ends_too_soon",
}


def pool_of(machines):
    candidates = tuple(machine.id for machine in MACHINES if machine.id != "unlisted")
    pool = Pool()
    pool.apply(MachinesDeclared("virtual", machines))
    pool.apply(MachineChanged(0, "drains", "draining"))
    task = TaskSpec("a", 10, slots=2, labels=("gpu",), candidates=candidates)
    pool.apply(WorkflowSubmitted(0, "w", Dag([task, *map(TaskSpec, "xyz")])))
    return pool


def ruled_out(pool):
    return {machine.id: reason for machine, reason in context_for(pool, "a").ruled_out().items()}


def test_each_machine_has_the_first_reason_that_rules_it_out():
    assert ruled_out(pool_of(MACHINES)) == UNFIT


def test_a_refusal_counts_the_reasons():
    with pytest.raises(filters.NoMachineFitsError, match="1 with fewer than its 2 slots") as caught:
        context_for(pool_of(MACHINES[:5]), "a")
    assert caught.value.reasons == dict.fromkeys(UNFIT.values(), 1)


def test_a_preference_gives_way_before_it_leaves_no_machine():
    pool = pool_of(MACHINES)
    for task_id in "xyz":
        pool.apply(TaskStopped(0, "w", task_id, "failed", "spare"))
    assert ruled_out(pool) == UNFIT | {"spare": "keeps_failing"}
    pool.apply(TaskStopped(0, "w", "a", "failed", "good"))
    assert ruled_out(pool) == UNFIT | {"good": "failed_this_task"}


def test_the_api_names_every_reason():
    reasons = {*filters._REQUIREMENTS, *filters._PREFERENCES}
    reasons |= {"ends_too_soon", "trial_elsewhere", "no_room"}
    assert {*get_args(filters.Reason)} == reasons
