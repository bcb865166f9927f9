"""How much of each machine a task would take, and how scarce that machine is."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from service.core.forecast.table import Column, FleetTable
from service.core.specs import Need


class Footprint(NamedTuple):
    """One need on every machine. Amounts are the slots, and then the table's resources."""

    # The share that it takes of the machine that has most room for it, by its dominant resource.
    width: float
    # The share of the pool's slots that are on machines which could never run it.
    exclusivity: float
    # On each machine, what goes with its share of the other resources. That may be stranded.
    leftovers: Column
    # From 0 to 1: the machine's size beside the largest. And how rare, among the machines, the
    # rarest resource or label is that the machine has and the task does not ask for.
    sizes: Column
    rarities: Column


def footprint(table: FleetTable, need: Need) -> Footprint:
    declared = np.column_stack([table.slots, table.resources])
    amounts = np.array([need.slots, *table.amounts(need.resources)])
    is_there = declared > 0
    shares = np.divide(amounts, declared, out=np.zeros_like(declared), where=is_there).max(axis=1)
    can_hold = (declared >= amounts).all(axis=1)
    unasked = is_there & (amounts == 0)
    rarities = (unasked * (1 - is_there.mean(axis=0))).max(axis=1)
    is_unfit = ~can_hold | table.without(need.labels)
    if need.candidates is not None:
        is_unfit |= table.not_among(need.candidates)
    return Footprint(
        width=float(shares.min(where=can_hold, initial=1.0)),
        exclusivity=float(table.slots[is_unfit].sum() / table.slots.sum()),
        leftovers=shares[:, None] * declared - amounts,
        sizes=(declared / declared.max(axis=0)).mean(axis=1),
        rarities=np.maximum(rarities, table.cached(_label_rarities, Need(labels=need.labels))),
    )


def _label_rarities(table: FleetTable, need: Need) -> Column:
    counts = Counter(label for machine in table.machines for label in machine.spec.labels)
    count = len(table.machines)
    fewest = [
        min((counts[each] for each in m.spec.labels if each not in need.labels), default=count)
        for m in table.machines
    ]
    rarities: Column = 1 - np.array(fewest) / count
    return rarities
