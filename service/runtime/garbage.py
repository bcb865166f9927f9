"""Moves the garbage collector's full runs to moments when the server is idle.

A full run stops every thread while it walks every object. Python starts one whenever many objects
have been allocated, which is in the midst of parsing a large body, when a run takes longest. The
young generations are collected as usual, and no other module needs to know of this.
"""

import gc
import sys
import threading
import time

_POLL_SECONDS = 1.0
# The process is idle while it uses less than this share of a core.
_IDLE_CPU_SHARE = 0.05
# Full runs take at most this share of the time, however large the pools are.
_MAX_TIME_SHARE = 0.001
# A server that is never idle still collects this often, if its memory has grown by this factor.
_MAX_WAIT_SECONDS, _MAX_GROWTH = 600.0, 1.25


def collect_when_idle() -> None:
    """Take over the full runs, for the whole process. Call this once, after warm-up."""
    gc.collect()
    gc.freeze()  # What has been loaded so far stays, so no later run needs to walk it.
    gc.set_threshold(700, 10, 2**31 - 1)
    threading.Thread(target=_collect_forever, name="garbage-collector", daemon=True).start()


def count_full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


def _collect_forever() -> None:
    while True:
        deadline, blocks = time.monotonic() + _MAX_WAIT_SECONDS, sys.getallocatedblocks()
        while _measure_cpu_share() > _IDLE_CPU_SHARE:
            if time.monotonic() > deadline and sys.getallocatedblocks() > _MAX_GROWTH * blocks:
                break
        started = time.thread_time()
        gc.collect()
        time.sleep((time.thread_time() - started) / _MAX_TIME_SHARE)


def _measure_cpu_share() -> float:
    """Sleep for a moment, and return the share of a core that the process used meanwhile."""
    before = time.process_time()
    time.sleep(_POLL_SECONDS)
    return (time.process_time() - before) / _POLL_SECONDS
