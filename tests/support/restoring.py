"""Compares a pool that was read back with the original."""

from collections import OrderedDict, deque
from math import isclose

from service.core.dag import Dag
from service.core.forecast.run_times.runs import WorkflowRuns
from service.core.task import Task

# Caches.
NOT_KEPT = {
    *("forecast", "stale", "speed_revision", "last_speed", "last_capacity"),
    *("_lightest_paths", "parents_first", "_packer", "_unpacked", "_unpacked_tasks"),
    *("_unsorted", "_index", "_fleet", "_stale_tasks", "_stale_workflows"),
}
# What is forgotten first, or looked at next, depends on the order of these.
IN_ORDER = (".review_order", ".type_terms", ".pairs", ".copies", ".examples", ".places", ".bins")


def assert_deeply_equal(restored, original):
    """Over every attribute, so that one which the format forgets is noticed."""
    pending, seen = [(restored, original, "pool")], set()
    while pending:
        ours, theirs, place = pending.pop()
        # That revision only tells caches when they are stale.
        if (id(ours), id(theirs)) in seen or place.endswith(".paths.revision"):
            continue
        if isinstance(theirs, float):
            assert isclose(ours, theirs, rel_tol=1e-9, abs_tol=1e-6), place
        elif isinstance(theirs, Dag):
            assert ours.specs == theirs.specs, place
        elif isinstance(theirs, set):
            assert {getattr(x, "id", x) for x in ours} == {getattr(x, "id", x) for x in theirs}
        elif isinstance(theirs, dict) and any(isinstance(key, Task) for key in theirs):
            # The waiting line has no order of its own, and a machine's queue has.
            in_order = list if isinstance(theirs, OrderedDict) else sorted
            assert in_order(t.key for t in ours) == in_order(t.key for t in theirs), place
        elif isinstance(theirs, dict):
            assert ours.keys() == theirs.keys(), place
            if place.endswith(IN_ORDER):
                assert list(ours) == list(theirs), place
            pending += [(ours[key], theirs[key], f"{place}[{key}]") for key in theirs]
        elif isinstance(theirs, list | tuple | deque):
            pending += [(*pair, f"{place}[]") for pair in zip(ours, theirs, strict=True)]
        elif isinstance(theirs, WorkflowRuns):
            pending += [(getattr(ours, n), getattr(theirs, n), place) for n in theirs.__slots__]
        elif isinstance(theirs, Task) or hasattr(theirs, "__dict__"):
            seen.add((id(ours), id(theirs)))
            names = (
                Task.__struct_fields__ if isinstance(theirs, Task) else [*vars(ours), *vars(theirs)]
            )
            names = {*names} - NOT_KEPT - ({"revision"} if place == "pool.fleet" else {"displaced"})
            pending += [(getattr(ours, n), getattr(theirs, n), f"{place}.{n}") for n in names]
        else:
            assert ours == theirs, place
