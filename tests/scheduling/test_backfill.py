"""Room, reservations and backfill, through `/dispatch`'s own function."""

import pytest
from msgspec import structs

from service.core.commands import Submission
from service.core.dag import Dag
from service.core.reports import Report
from service.policies.rules import EFT
from service.scheduling import cycle
from service.scheduling.requests import assigning
from service.scheduling.requests.asks import Ask
from support.dispatching import GIB, Site, machine, placed, task


def gpus(answer):
    return {each.assignment.task_id: each.assignment.gpus for each in answer.assignments}


def test_a_gpu_is_given_out_again_only_when_its_task_is_reported_ended():
    site = Site(machine("m", 64, gpu=4))
    first = site.submit("w", [task(f"t{n}", 100 - n, gpu=1) for n in range(8)])
    assert gpus(first) == {"t0": (0,), "t1": (1,), "t2": (2,), "t3": (3,)}
    assert first.ask_again_by is None
    assert site.call(time=98).assignments == site.call(time=5000).assignments == []
    assert gpus(site.finish("w", "t2")) == {"t4": (2,)}


@pytest.mark.parametrize(
    ("resource", "total", "each", "fit"),
    [("memory", 64 * GIB, 16 * GIB + 1, 3), ("licence", 1, 0.1, 10), ("disk", 0.3, 0.1, 3)],
)
def test_amounts_add_up_exactly(resource, total, each, fit):
    site = Site(machine("m", 64, **{resource: total}))
    answer = site.submit("w", [task(f"t{n}", 10, **{resource: each}) for n in range(12)])
    assert len(answer.assignments) == fit


def test_assign_queues_a_task_until_its_resources_and_its_own_gpu_are_free():
    site = Site(machine("m", 8, gpu=2, memory=10))
    tasks = [task("a", 30, gpu=1), task("b", 10, gpu=1), task("c", 5, gpu=1, memory=6)]
    site.call(workflows=[Submission("w", Dag([*tasks, task("d", 1, memory=6)]))])
    answers = []
    for name in "abcd":
        with site.transaction() as transaction:
            answers.append(assigning.assign(transaction, EFT, Ask("w", name), 0.0).assignment)
    expected = [(0, (0,)), (0, (1,)), (10, (1,)), (15, ())]
    assert [(each.expected_start, each.gpus) for each in answers] == expected
    site.finish("w", "a", time=2)
    assert [each.id for each in site.pool.fleet.by_id["m"].running] == ["b"]


def blocked_site():
    """Three of four slots are idle, and reserved from 1,000 s on."""
    site = Site(machine("m", 4))
    site.submit("first", [task("long", 1000)])
    assert placed(site.submit("wide", [task("wide", 500, 4)], time=10, priority=1)) == {}
    return site


@pytest.mark.parametrize(
    ("spec", "starts"),
    [
        (task("t", 60), True),
        (task("t", 950), False),  # It should end in time, but a cautious estimate does not.
        (task("t", 2000), False),
        (task("t"), False),
        (task("t", type="new"), False),
    ],
)
def test_reserved_room_is_used_only_by_a_task_that_surely_ends_in_time(spec, starts):
    site = blocked_site()
    answer = site.submit("small", [spec], time=20)
    assert bool(answer.assignments) == starts
    assert (answer.ask_again_by is None) == starts


def test_a_task_without_a_hint_backfills_once_its_type_is_learned():
    site = blocked_site()
    site.submit("teacher", [task("t", 5, type="quick"), task("u", 5, type="quick")], time=20)
    site.submit("other", [task("v", type="quick")], time=20, priority=2)
    site.finish("other", "v", time=25)
    assert placed(site.submit("small", [task("x", type="quick")])) == {"x": "m"}


def test_a_task_of_unknown_length_takes_room_that_no_reservation_needs():
    site = Site(machine("m", 4))
    site.submit("first", [task("long", 1000, 2)])
    site.submit("wide", [task("wide", 500, 3)], priority=1)
    assert len(site.submit("small", [task("a"), task("b")]).assignments) == 1
    assert site.call(time=500).assignments == []


def test_a_wide_task_that_takes_no_time_still_reserves():
    site = Site(machine("m", 2))
    site.submit("first", [task("long", 100)])
    site.submit("wide", [task("wide", 0, 2)], priority=1)
    assert placed(site.submit("small", [task("t", 500)])) == {}


def test_a_short_task_backfills_from_the_far_end_of_a_long_line():
    site = blocked_site()
    site.validates = False
    site.submit("bulk", [task(f"t{n}", 5000) for n in range(500)], priority=0.5)
    assert placed(site.submit("small", [task("short", 60)])) == {"short": "m"}


def test_a_long_line_for_gpus_keeps_no_other_task_from_free_cores():
    site = Site(machine("gpu", 2, gpu=1), machine("cpu", 2), validates=False)
    site.submit("bulk", [task(f"t{n}", 100, gpu=1) for n in range(500)], priority=1)
    assert placed(site.submit("other", [task("wide", 9999, 2)])) == {"wide": "cpu"}


def test_a_task_that_is_due_now_does_not_keep_another_from_a_machine_that_is_really_free():
    site = Site(machine("a"), machine("b"))
    site.submit("first", [task("t", 10)])
    assert placed(site.submit("second", [task("u", 10)], time=10)) == {"u": "b"}


def test_waiting_for_a_fast_machine_ends_when_its_task_overruns():
    site = Site(machine("fast", speed=10), machine("slow"))
    site.submit("first", [task("hangs", 100)])
    answer, calls = site.submit("second", [task("t", 100)]), 0
    while not answer.assignments:
        assert answer.ask_again_by > site.now
        answer, calls = site.call(time=answer.ask_again_by), calls + 1
    assert (placed(answer), 1 < calls < 20) == ({"t": "slow"}, True)


def test_lookahead_gives_a_task_early_unless_it_needs_a_gpu():
    site = Site(machine("cpu", labels=("cpu",)), machine("gpu", 2, gpu=1))
    cpu = [task(name, 100, labels=("cpu",)) for name in "abc"]
    site.submit("w", [*cpu, task("g", 100, gpu=1), task("h", 100, gpu=1)])
    answer = site.call(time=50, lookahead=5)
    assert (placed(answer), answer.ask_again_by) == ({}, 95)
    assert placed(site.call(time=95, lookahead=5)) == {"b": "cpu"}


def test_lookahead_does_not_queue_up_guesses():
    site = Site(machine("m"))
    site.submit("w", [task(f"t{n}") for n in range(40)])
    assert len(site.call(lookahead=30).assignments) == 1


def test_every_machine_is_filled_however_many_groups_there_are():
    names = [f"m{n}" for n in range(150)]
    site = Site(*map(machine, names), validates=False)
    tasks = [structs.replace(task(f"{m}-{n}", 1), candidates=(m,)) for m in names for n in (1, 2)]
    assert sorted(placed(site.submit("w", tasks)).values()) == sorted(names)
    assert placed(site.finish("w", "m149-1", time=1)) == {"m149-2": "m149"}


def test_a_task_that_no_machine_fits_is_listed_once_and_placed_when_one_comes():
    site = Site(machine("m", 4, memory=GIB, gpu=1))
    tasks = [task("big", 1, memory=2 * GIB), task("typo", 1, gpus=1), task("fine", 1)]
    answer = site.submit("w", tasks)
    (_, big), (_, typo) = answer.unplaceable
    assert (big.reasons, typo.reasons) == ({"too_little_memory": 1}, {"missing_resources": 1})
    assert "2 GiB of memory" in big.detail
    assert "No machine has 'gpus'; did you mean 'gpu'?" in typo.detail
    assert (placed(answer), site.call().unplaceable) == ({"fine": "m"}, [])
    assert placed(site.call(machines=[machine("fat", memory=4 * GIB)])) == {"big": "fat"}


def test_a_cordon_outlasts_a_declaration_and_a_loss():
    site = Site(machine("m"))
    site.call(events=[Report("machine_cordoned", machine_id="m")])
    [(_, refusal)] = site.submit("w", [task("t", 1)]).unplaceable
    assert refusal.reasons == {"cordoned": 1}
    site.call(time=1, events=[Report("machine_lost", machine_id="m")])
    assert placed(site.call(time=2, machines=[machine("m", 2)])) == {}
    assert placed(site.call(events=[Report("machine_uncordoned", machine_id="m")])) == {"t": "m"}


@pytest.mark.parametrize("shape", ["one workflow", "many workflows", "many sizes", "unplaceable"])
def test_a_call_looks_at_no_more_tasks_when_the_line_is_ten_times_as_long(shape, monkeypatch):
    def turns_with(count):
        site = blocked_site()
        site.validates = False
        site.call(machines=[machine("m", 4, memory=2 * GIB)])
        memory = {"many sizes": GIB, "unplaceable": 4 * GIB}.get(shape, 0)
        tasks = [task(f"t{n}", 5000, memory=memory and memory + n) for n in range(count)]
        parts = [[each] for each in tasks] if shape == "many workflows" else [tasks]
        workflows = [Submission(f"w{n}", Dag(part)) for n, part in enumerate(parts)]
        ready = [Ask(each.id, spec.id) for each in workflows for spec in each.dag.specs]
        site.call(workflows=workflows, ready=ready)
        turns, filtering = [], cycle.apply_filters
        with monkeypatch.context() as patch:
            patch.setattr(cycle, "apply_filters", lambda each: turns.append(filtering(each)))
            assert placed(site.submit("small", [task("short", 60)])) == {"short": "m"}
        return len(turns)

    assert turns_with(100) == turns_with(1000) < 100
