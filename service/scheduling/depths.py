"""How far down the waiting line one cycle looks."""

from typing import NamedTuple

from service.policies.compiled import also_compiled

# A turn costs in proportion to the machines, so a pool with more than this takes fewer turns. Room
# comes free there so often that looking deeper gains next to nothing.
LARGE_POOL = 100


class Depths(NamedTuple):
    # How many waiting tasks reserve room, beside the first of each owner's with another need.
    reservations: int
    # Tasks that neither start nor reserve: a group may have the first number, or more while the
    # cycle has had fewer than the second.
    misses_of_a_group: int
    misses_of_a_cycle: int


@also_compiled
def depths_for(machines: int) -> Depths:
    return Depths(8, 2, 8) if machines > LARGE_POOL else Depths(32, 4, 32)
