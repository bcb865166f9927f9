"""The cores, memory and GPUs that a workflow file records for a task."""

import re
from math import ceil

from raise_client._files import values
from raise_client._files.amounts import byte_size
from raise_client._files.errors import FileError
from service.core.resources import GPU, MAX_AMOUNT, MAX_GPUS, MEMORY, SLOTS

# For each field: the resource that it gives, and for memory the unit of a bare number.
Fields = dict[str, tuple[str, str | None]]

# By the namespace of a Pegasus profile.
PROFILE_FIELDS: dict[str, Fields] = {
    "pegasus": {"cores": (SLOTS, None), "memory": (MEMORY, "MiB"), "gpus": (GPU, None)},
    "condor": {
        "request_cpus": (SLOTS, None),
        "request_memory": (MEMORY, "MiB"),
        "request_gpus": (GPU, None),
    },
}
WFFORMAT_FIELDS: Fields = {
    "coreCount": (SLOTS, None),
    "cores": (SLOTS, None),
    "memoryInBytes": (MEMORY, "bytes"),
    "memory": (MEMORY, "KB"),
}
_SHORT_UNIT = re.compile(r"(?<=[\d. ][KMGT])B?$", re.IGNORECASE)


def amount_in(value: object, name: str, unit: str | None) -> float | None:
    """Return a recorded amount, rounded up, or None if it is no amount: it may be an expression."""
    if unit == "MiB" and isinstance(value, str):
        # HTCondor counts `2G` and `2 GB` in 1,024s, as it does a bare number.
        value = _SHORT_UNIT.sub("iB", values.clean(value))
    try:
        amount = byte_size(value, name, unit) if name == MEMORY else values.number(value, name)
    except FileError:
        return None
    is_sound = amount is not None and 0 <= amount <= (MAX_GPUS if name == GPU else MAX_AMOUNT)
    return ceil(amount or 0) if is_sound else None
