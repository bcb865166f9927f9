"""What the adapters need of the API."""

import pytest

from raise_client import ConflictError


@pytest.fixture
def api(api):
    api.declare_machines(
        [{"id": "fast", "speed": 2, "bandwidth": 1}, {"id": "slow", "speed": 1}], clock="virtual"
    )
    return api


def offer(task_id, **fields):
    return {"workflow_id": "w", "task_id": task_id, **fields}


def placed(batch):
    return [(each["task_id"], each["machine_id"]) for each in batch["assignments"]]


@pytest.mark.parametrize(("first", "second"), [("short", "long"), ("long", "short")])
def test_a_higher_priority_chooses_first(api, first, second):
    workloads = {"long": 9, "short": 1}
    tasks = [{"id": n, "workload": w, "candidates": ["fast"]} for n, w in workloads.items()]
    api.submit_workflow("w", tasks)
    batch = api.assign_batch([offer(second), offer(first, priority=1)], defer=True)
    assert placed(batch) == [(first, "fast")]


def test_an_offer_revises_inputs_and_candidates_but_not_what_was_declared(api):
    tasks = [{"id": name, "workload": 2} for name in "ab"]
    api.submit_workflow("w", tasks)
    near = api.assign_batch([offer("a", inputs=[{"size": 50, "machine_id": "slow"}])])
    bound = api.assign_batch([offer("b", candidates=["slow"])])
    assert placed(near) + placed(bound) == [("a", "slow"), ("b", "slow")]
    assert api.add_tasks("w", tasks)["workflow_id"] == "w"


def test_lookahead_places_a_task_just_before_its_turn(api):
    api.submit_workflow("w", [{"id": n, "workload": 20, "candidates": ["fast"]} for n in "ab"])
    both, how = [offer("a"), offer("b")], {"defer": True, "lookahead": 1}
    [deferred] = api.assign_batch(both, **how)["deferred"]
    assert deferred["offer_again_by"] == 9
    assert api.assign_batch(both, **how, time=8.9)["deferred"]
    assert not api.assign_batch(both, **how, time=9)["deferred"]


def test_a_task_that_the_engine_queued_holds_its_machine(api):
    api.submit_workflow("w", [{"id": n, "workload": 20} for n in "abc"])
    queued = [{"type": "task_queued", **offer(n), "machine_id": "fast"} for n in "aba"]
    assert [each["reason"] for each in api.report(queued)["ignored"]] == ["repeat"]
    assert api.assign("w", "c")["machine_id"] == "slow"


def test_a_run_time_is_learned_in_place_of_the_elapsed_time(api):
    api.assign(None, "t", task={"type": "kind", "candidates": ["slow"]})
    ids = {"workflow_id": "t", "task_id": "t"}
    api.report([{"type": "task_finished", **ids, "time": 100, "run_time": 3}])
    assert api.status()["estimates"][0]["workload"] == pytest.approx(3)


def test_the_gain_is_what_better_placing_would_have_saved(api):
    with pytest.raises(ConflictError, match="no finished workflow"):
        api.gain()
    chain = [{"id": "a", "workload": 8}, {"id": "b", "workload": 8, "parents": ["a"]}]
    api.submit_workflow("w", chain)
    # The engine takes a second over each step, and picks the slow machine.
    api.report(
        {"type": "task_finished", **offer(n), "machine_id": "slow", "started_at": t, "time": t + 8}
        for n, t in (("a", 1), ("b", 10))
    )
    gain = api.gain()
    assert (gain["observed"], gain["lower_bound"]) == (18, 8)
    assert gain["predicted"] == gain["predicted_eft"] == 10
