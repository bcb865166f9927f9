"""The child process that takes one pool's snapshot."""

import json
import logging
import sys
from contextlib import closing

from service.runtime.children import Parent
from service.storage.base import StoreError
from service.storage.opening import open_store
from service.storage.recovery import compact

logger = logging.getLogger("service.runtime.snapshot_process")

if __name__ == "__main__":
    parent = Parent(niceness=5)  # Ahead of the learner, which would otherwise starve it.
    pool = json.loads(parent.receive())
    try:
        with closing(open_store(parent.settings.data_dir, parent.settings.redis_url)) as store:
            compact(store, pool)
    except StoreError as error:
        logger.warning("no snapshot of pool %r: %s", pool, error)
        sys.exit(1)
