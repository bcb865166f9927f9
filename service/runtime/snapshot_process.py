"""The child process that takes snapshots."""

import logging
import sys
from contextlib import closing

from service.runtime import children
from service.storage.base import StoreError
from service.storage.opening import open_store
from service.storage.recovery import compact

logger = logging.getLogger("service.runtime.snapshot_process")

# Above the learner, which would otherwise starve it.
_NICENESS = 5


def _run_as_child() -> None:
    settings, orders = children.begin(_NICENESS)
    try:
        with closing(open_store(settings.data_dir, settings.redis_url)) as store:
            compact(store, orders["pool"])
    except StoreError as error:
        logger.warning("no snapshot of pool %r: %s", orders["pool"], error)
        sys.exit(1)


if __name__ == "__main__":
    _run_as_child()
