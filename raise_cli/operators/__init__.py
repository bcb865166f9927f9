"""The operators' commands. They use only documented routes, and import nothing heavy."""

from collections.abc import Callable

from raise_cli.operators import changing, reading

COMMANDS: tuple[Callable[..., None], ...] = (
    reading.status,
    reading.workflows,
    reading.why,
    changing.cancel,
    changing.prioritize,
    changing.cordon,
    changing.uncordon,
    changing.shares,
)
