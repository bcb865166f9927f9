"""Shares, priority, deadlines, aging and scarce machines."""

from collections import Counter
from itertools import count

import pytest

from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.events import SharesSet
from service.core.reports import Report
from service.policies.rules import EFT
from service.scheduling.precedence import aged_key
from service.scheduling.requests.asks import Ask
from service.simulation.in_process import simulate
from service.simulation.scenario import Arrival, Scenario
from support.dispatching import GIB, Site, machine, placed, task

both_ways = pytest.mark.parametrize("asking", ["dispatch", "defer"])


def flowtimes(machines, arrivals, asking):
    return simulate(Scenario(machines, arrivals, asking=asking), EFT).flowtimes


@both_ways
@pytest.mark.parametrize("gpu_speed", [1.0, 1.05])
@pytest.mark.parametrize("gpu", [{"labels": ("gpu",)}, {"gpu": 1}])
def test_a_long_task_leaves_the_only_gpu_node_to_the_task_that_will_need_it(asking, gpu_speed, gpu):
    tasks = [task("backup", 600), task("fetch", 10), task("fit", 300, parents=("fetch",), **gpu)]
    machines = [machine("gpu", speed=gpu_speed, **gpu), machine("plain")]
    assert flowtimes(machines, [Arrival(0, "w", Dag(tasks))], asking) == [600]


@both_ways
def test_an_urgent_wide_task_starts_when_the_running_ones_end_though_no_time_is_known(asking):
    def bulk(seconds):
        return Dag(task(f"t{n}", seconds and seconds + 10 * (n % 2)) for n in range(30))

    urgent = Dag([task("fix", None, 2)]), Dag([task("fix", 20, 2)])
    arrivals = [Arrival(0, "bulk", bulk(None), bulk(120)), Arrival(60, "u", *urgent, priority=1)]
    assert flowtimes([machine("m", 2)], arrivals, asking)[1] == 90


@both_ways
def test_short_tasks_backfill_without_delaying_the_wide_one(asking):
    arrivals = [
        Arrival(0, "long", Dag([task("t", 1000)])),
        Arrival(10, "wide", Dag([task("t", 500, 4)]), priority=1),
        Arrival(20, "short", Dag(task(name, 60) for name in "abc")),
    ]
    assert flowtimes([machine("m", 4)], arrivals, asking) == [1000, 1490, 60]


@pytest.mark.parametrize(
    "scarce",
    [
        machine("scarce", 4, memory=8 * GIB, gpu=2),
        machine("scarce", 4, memory=512 * GIB),
        machine("scarce", 64, memory=8 * GIB),
        machine("scarce", 4, labels=("fpga",), memory=8 * GIB),
    ],
)
def test_a_small_task_avoids_a_scarce_machine_unless_that_is_much_faster(scarce):
    for speed, expected in ((1.0, "plain"), (0.5, "scarce")):
        site = Site(scarce, machine("plain", 4, speed, memory=8 * GIB))
        assert placed(site.submit("w", [task("t", 100, memory=GIB)])) == {"t": expected}


def full_site(*machines):
    """Every slot is held by workflow "hold", whose tasks are numbered."""
    site = Site(*machines)
    site.submit("hold", [task(str(n), 1) for n in range(sum(each.slots for each in machines))])
    return site


def started_by(answer):
    return Counter(each.assignment.workflow_id for each in answer.assignments)


def test_owners_get_their_weighted_shares_whatever_their_priorities():
    site = full_site(machine("m", 8))
    site.pool.apply(SharesSet({"large": 3}))
    site.submit("l", [task(f"t{n}", 500) for n in range(20)], owner="large")
    site.submit("s", [task(f"t{n}", 1) for n in range(20)], owner="small", priority=9)
    assert started_by(site.finish("hold", *map(str, range(8)))) == {"l": 6, "s": 2}


def test_a_share_is_measured_on_the_owners_dominant_resource():
    site = full_site(machine("m", 9, memory=18))
    site.submit("memory", [task(f"t{n}", 10, memory=4) for n in range(9)], owner="a")
    site.submit("cores", [task(f"t{n}", 10, 3, memory=1) for n in range(9)], owner="b")
    assert started_by(site.finish("hold", *map(str, range(9)))) == {"memory": 3, "cores": 2}


def test_an_owner_alone_takes_the_whole_pool():
    site = Site(machine("m", 8))
    site.pool.apply(SharesSet({"idle": 100}))
    assert len(site.submit("w", [task(f"t{n}", 1) for n in range(9)], owner="a").assignments) == 8


def test_on_one_slot_owners_take_turns_by_their_weights():
    site, turns = full_site(machine("m")), Counter()
    site.pool.apply(SharesSet({"a": 3}))
    for owner in "ab":
        site.submit(owner, [task(f"t{n}", 1) for n in range(40)], owner=owner)
    running = "hold", "0"
    for time in range(1, 41):
        [next_one] = site.finish(*running, time=time).assignments
        running = next_one.assignment.workflow_id, next_one.assignment.task_id
        turns[running[0]] += 1
    assert turns == {"a": 30, "b": 10}


@pytest.mark.parametrize(
    ("terms", "first"),
    [
        ({}, "small"),
        ({"priority": 1}, "large"),
        ({"deadline": 150}, "large"),
        ({"deadline": 9000}, "small"),
        ({"deadline": 0.5}, "small"),  # It has been missed already.
    ],
)
@pytest.mark.parametrize("is_changed_later", [False, True])
def test_a_priority_or_a_deadline_at_risk_goes_before_less_work(terms, first, is_changed_later):
    site = full_site(machine("m"))
    site.submit("large", [task("t", 100)], **({} if is_changed_later else terms))
    site.submit("small", [task("t", 10)])
    site.call(events=[Report("workflow_changed", None, "large", **terms)])
    assert started_by(site.finish("hold", "0", time=1)) == {first: 1}


def test_the_earliest_deadline_at_risk_goes_first():
    site = full_site(machine("m"))
    site.submit("later", [task("t", 100)], deadline=290)
    site.submit("sooner", [task("t", 110)], deadline=130)
    assert started_by(site.finish("hold", "0", time=10)) == {"sooner": 1}


def test_a_deadline_in_milliseconds_is_refused():
    site = Site(machine("m"))
    with pytest.raises(InvalidInputError, match="milliseconds"):
        site.submit("w", [task("t")], time=1.8e9, deadline=(1.8e9 + 3600) * 1000)
    site.submit("w", [task("t")], deadline=1.8e9 + 3600)
    with pytest.raises(InvalidInputError, match="milliseconds"):
        site.call(events=[Report("workflow_changed", None, "w", deadline=1.8e12)])


def test_an_owner_of_narrow_tasks_fills_the_node_between_anothers_wide_ones():
    arrivals = [
        Arrival(0, "narrow", Dag(task(f"t{n}", 100) for n in range(32)), owner="a"),
        Arrival(0, "wide", Dag(task(f"t{n}", 100, 8) for n in range(4)), owner="b"),
    ]
    assert sorted(flowtimes([machine("m", 8)], arrivals, "dispatch")) == [700, 800]


def test_a_priority_goes_before_a_deadline_at_risk():
    site = full_site(machine("m"))
    site.submit("due", [task("t", 10)], deadline=12)
    site.submit("urgent", [task("t", 100)], priority=1)
    assert started_by(site.finish("hold", "0", time=1)) == {"urgent": 1}


@pytest.mark.parametrize("stream", ["small", "with deadlines", "one open workflow"])
def test_an_endless_stream_starves_no_workflow(stream):
    site, numbers = full_site(machine("m")), count()
    site.validates = False

    def feed():
        name = f"n{next(numbers)}"
        if stream == "one open workflow":
            site.call(ready=[Ask("open", name, task(name, 1))])
        else:
            deadline = site.now + 2.5 if stream == "with deadlines" else None
            site.submit(name, [task("t", 1)], deadline=deadline)

    for _ in range(2):
        feed()
    site.submit("large", [task("t", 50)], time=0.5)
    running = "hold", "0"
    while running[0] != "large":
        assert site.now < 400
        feed()
        [next_one] = site.finish(*running, time=site.now + 1).assignments
        running = next_one.assignment.workflow_id, next_one.assignment.task_id
    assert site.now > 10, "the small ones should go first for a while"


@pytest.mark.parametrize(
    ("key", "rules_key", "aging", "expected"),
    [
        (10, 10, 3, 7),
        (-5, 10, 3, -8),
        (40, 10, 20, 20),
        (4000, 10, 20, 2000),
        (4000, 10, 40, 0),
        (4000, 10, 45, -5),
        (4000, -2, 1, -3),
    ],
)
def test_aging_takes_any_key_to_zero_within_four_times_the_rules_time(
    key, rules_key, aging, expected
):
    assert aged_key(key, rules_key, aging) == expected


def test_newer_tasks_of_an_open_workflow_do_not_starve_an_older_one():
    site = full_site(machine("m"))
    site.call(ready=[Ask("open", "old", task("old", 0.5))])
    running = "hold", "0"
    while running[1] != "old":
        assert site.now < 400
        site.call(ready=[Ask("open", name := f"t{site.now}", task(name, 1))])
        [next_one] = site.finish(*running, time=site.now + 1).assignments
        running = "open", next_one.assignment.task_id
    assert site.now > 1


def test_slow_machines_are_used_when_the_line_is_far_longer_than_the_reservations():
    fast = [machine(f"fast{n}", speed=20) for n in range(10)]
    site = Site(*fast, machine("slow"), validates=False)
    assert "slow" not in placed(site.submit("w", [task(f"t{n}", 100) for n in range(30)])).values()
    site = Site(*fast, machine("slow"), validates=False)
    assert "slow" in placed(site.submit("w", [task(f"t{n}", 100) for n in range(2000)])).values()
