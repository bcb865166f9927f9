import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from service.core.placement import Option
from service.scheduling.permit.reservations import Reservations
from support.dispatching import Site, machine, task

SLOTS, MEMORY, END = 4, 8, 200
needs = st.tuples(st.integers(1, SLOTS), st.integers(0, MEMORY), st.integers(1, 12))


@given(st.lists(needs, min_size=1, max_size=6), st.lists(st.tuples(needs, st.integers(0, 2))))
def test_the_earliest_start_is_the_first_second_from_which_the_task_fits_throughout(running, later):
    site = Site(*(machine(name, SLOTS, memory=MEMORY) for name in "abc"), validates=False)
    specs = [task(str(n), time, slots, memory=m) for n, (slots, m, time) in enumerate(running)]
    answer = site.submit("w", specs)
    table = site.pool.forecast.table(0.0)
    used = np.zeros((3, END, 2))
    for each in answer.assignments:
        slots, memory, seconds = running[int(each.assignment.task_id)]
        used[table.rows[each.assignment.machine_id], :seconds] += slots, memory
    reservations, earlier = Reservations(table), {}
    for (slots, memory, seconds), row in later[:12]:
        spec = task("t", seconds, slots, memory=memory)
        fits = (used + np.array([slots, memory]) <= (SLOTS, MEMORY)).all(axis=2)
        expected = [next(t for t in range(END) if on[t : t + seconds].all()) for on in fits]
        question = spec, np.zeros(3), np.full(3, float(seconds))
        starts = reservations.earliest_starts(*question)
        assert starts.tolist() == expected
        from_earlier = reservations.earliest_starts(
            *question, earlier.setdefault(spec.need, starts)
        )
        assert from_earlier.tolist() == expected
        start = expected[row]
        reservations.add(spec, Option(table.machines[row], start, start + seconds))
        used[row, start : start + seconds] += slots, memory
