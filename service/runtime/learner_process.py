"""Runs the learner: in a thread of the server, in its child process, or as `learn`."""

import logging
import threading
from collections.abc import Callable
from contextlib import closing

from service.models.pool_models import PoolModels
from service.runtime.children import LOWEST_PRIORITY, Parent
from service.settings import CommonSettings
from service.storage.opening import open_store

logger = logging.getLogger("service.runtime.learner_process")


def learn_until(
    stop: threading.Event, settings: CommonSettings, heartbeat: Callable[[], None] = lambda: None
) -> None:
    with closing(open_store(settings.data_dir, settings.redis_url)) as store:
        models = PoolModels.of(settings, store)
        logger.info(
            "learning from the %s store, which has %d pools", store.kind, len(store.pools())
        )
        from service.learning.online.learner import Learner  # Only the learner needs torch.

        Learner(store, models, heartbeat).run(stop, settings.learner_cpu)


if __name__ == "__main__":
    parent = Parent(LOWEST_PRIORITY)
    learn_until(threading.Event(), parent.settings, lambda: parent.send(b"heartbeat"))
