"""Counts a JSON text's nesting and values without parsing it.

Parsed, a body can take twenty times its size in memory, so it is measured first.
"""

import numpy as np

from service.core.errors import InvalidInputError
from service.core.limits import MAX_EDGES, MAX_TASKS, require_at_most

# The deepest request has seven levels.
MAX_DEPTH = 32
# These leave room for a request that is at its limits of tasks and of inputs.
MAX_LISTS = 6 * MAX_TASKS
MAX_OBJECTS = MAX_EDGES + 4 * MAX_TASKS
MAX_VALUES = 5 * MAX_EDGES
MAX_VALUES_PER_LIST = MAX_EDGES + 2 * MAX_TASKS

_BYTES_AT_ONCE = 2**18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class JsonShape:
    """The counts of a JSON text that arrives in parts, which may be cut anywhere."""

    def __init__(self) -> None:
        self.deepest = self.lists = self.objects = self.commas = 0
        self._depth = self._commas_in_a_row = 0
        self._is_in_string = self._is_escaping = False

    def add(self, part: bytes) -> None:
        """Count the next part, and refuse the text if it has passed a limit."""
        for start in range(0, len(part), _BYTES_AT_ONCE):
            if marks := self._structure_of(part[start : start + _BYTES_AT_ONCE]):
                self._count(marks)

    def _count(self, marks: bytes) -> None:
        depths = self._depth + np.cumsum(_DEPTH_CHANGES[np.frombuffer(marks, np.uint8)])
        self._depth, self.deepest = int(depths[-1]), max(self.deepest, int(depths.max()))
        if self.deepest > MAX_DEPTH:
            raise InvalidInputError(
                "invalid_request",
                f"the body's JSON is nested more than {MAX_DEPTH} deep, which no request is; "
                "list tasks side by side, and see /docs",
            )
        self.lists += marks.count(b"[")
        self.objects += marks.count(b"{")
        self.commas += marks.count(b",")
        before = marks.rstrip(b",")
        self._commas_in_a_row = (0 if before else self._commas_in_a_row) + len(marks) - len(before)
        for what, count, limit in (
            ("lists in one body", self.lists, MAX_LISTS),
            ("objects in one body", self.objects, MAX_OBJECTS),
            ("values in one body", self.commas, MAX_VALUES),
            ("values in one list", self._commas_in_a_row, MAX_VALUES_PER_LIST),
        ):
            require_at_most(count, limit, f"or more JSON {what}", "send less at a time")

    def _structure_of(self, part: bytes) -> bytes:
        """Return the part's brackets and commas, except those inside strings."""
        part = (b"\\" * self._is_escaping + part).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._is_escaping = part.endswith(b"\\")
        pieces = part.translate(None, _NOT_STRUCTURE).split(b'"')
        outside = b"".join(pieces[self._is_in_string :: 2])
        self._is_in_string ^= len(pieces) % 2 == 0
        return outside
