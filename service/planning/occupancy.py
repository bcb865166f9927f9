"""What the tasks placed so far hold of each machine, when machines run several at once.

Each slot, and each byte of memory, is free from the finish of the last task that took it. A new
task takes what came free latest before its start, and leaves the rest for tasks that are ready
sooner. With one slot, that is a plain queue. Any schedule that keeps within the capacities is
matched or bettered by placing its tasks in the order of their starts.

The state is a linked list for each machine, of its tasks from the latest finish down:

- `links[task]` is the next task in the list, or END. The heads follow the tasks, by machine.
- `held[task]` is the part of the task's needs that no later task has taken over.
"""

from service.core.resources import TOLERANCE
from service.policies.arrays import Doubles, Ints
from service.policies.compiled import allocation_free

END = -1
# What is left of an amount after fractions were taken from it, and is only a rounding error.
_DUST = 1e-12


@allocation_free
def earliest_start(
    needs: Doubles,
    capacity: Doubles,
    finish: Doubles,
    links: Ints,
    held: Doubles,
    task: int,
    machine: int,
    ready: float,
) -> float:
    """Return the first time from `ready` on after which the machine has room for the task."""
    # The task is not placed yet, so its own row is free to count in.
    room = held[task]
    for resource in range(len(room)):
        room[resource] = capacity[machine, resource] - needs[task, resource]
    other = links[len(needs) + machine]
    while other != END and finish[other] > ready:
        for resource in range(len(room)):
            room[resource] -= held[other, resource]
            if room[resource] < -TOLERANCE:
                return float(finish[other])
        other = links[other]
    return ready


@allocation_free
def occupy(
    needs: Doubles,
    capacity: Doubles,
    finish: Doubles,
    links: Ints,
    held: Doubles,
    task: int,
    machine: int,
    start: float,
) -> float:
    """Hold the task's needs from `start` to its finish.

    Return the seconds of the whole machine that this uses up, of the resource that it uses most.
    """
    last_busy = len(needs) + machine
    while links[last_busy] != END and finish[links[last_busy]] > finish[task]:
        last_busy = links[last_busy]
    links[task], links[last_busy] = links[last_busy], task
    last_busy = task
    while links[last_busy] != END and finish[links[last_busy]] > start:
        last_busy = links[last_busy]

    used_up = 0.0
    for resource in range(needs.shape[1]):
        wanted = held[task, resource] = needs[task, resource]
        if not wanted:
            continue
        seconds, previous = wanted * finish[task], last_busy
        while wanted > _DUST and links[previous] != END:
            other = links[previous]
            taken = min(wanted, held[other, resource])
            if not taken:
                previous = other
                continue
            held[other, resource] -= taken
            wanted -= taken
            seconds -= taken * finish[other]
            left = 0.0
            for each in range(needs.shape[1]):
                left += held[other, each]
            if left > _DUST:
                previous = other
            else:
                links[previous] = links[other]
        used_up = max(used_up, seconds / capacity[machine, resource])
    return used_up
