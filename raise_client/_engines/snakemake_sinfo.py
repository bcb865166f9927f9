"""Which of Slurm's nodes take jobs, in each partition."""

import logging
import subprocess
import time
from collections import defaultdict

logger = logging.getLogger("raise_client")

_COMMAND = ("sinfo", "--Node", "--noheader", "--format=%N|%P|%T")
_SECONDS_BETWEEN_READS, _TIMEOUT = 15.0, 10.0
# sinfo ends a state with a mark for each flag, such as `*` for a node that does not respond.
_STATES_THAT_TAKE_JOBS = ("idle", "mixed", "allocated", "completing", "planned")
_FLAGS, _BAD_FLAGS = "*~#!%$@^-+", {*"*$"}


class Partitions:
    """What `sinfo` last said. Until it has answered, every node is taken to be in every one."""

    def __init__(self) -> None:
        self._nodes: dict[str, set[str]] = {}
        self._default = ""
        self._next_read = 0.0

    def nodes_of(self, partitions: str | None) -> set[str] | None:
        """Return the nodes that take jobs in a list of partitions, or in the default one."""
        if not self._nodes:
            return None
        names = (partitions or self._default).split(",")
        return set().union(*(self._nodes.get(name, ()) for name in names))

    def refresh(self) -> bool:
        """Ask Slurm again if that is due, and return whether anything has changed."""
        if time.monotonic() < self._next_read:
            return False
        try:
            listing = subprocess.check_output(_COMMAND, text=True, timeout=_TIMEOUT)
        except (OSError, subprocess.SubprocessError) as error:
            logger.debug("sinfo has failed: %s", error)
            return False
        finally:
            self._next_read = time.monotonic() + _SECONDS_BETWEEN_READS
        nodes: defaultdict[str, set[str]] = defaultdict(set)
        before = self._nodes, self._default
        for node, partition, state in (each.split("|") for each in listing.split()):
            members = nodes[partition.removesuffix("*")]
            if partition.endswith("*"):
                self._default = partition[:-1]
            if state.rstrip(_FLAGS) in _STATES_THAT_TAKE_JOBS and not _BAD_FLAGS & {*state}:
                members.add(node)
        self._nodes = dict(nodes)
        return (self._nodes, self._default) != before
