"""The learner on its own: in the server's thread or child process, or as `learn`."""

import logging
import os
import signal
import sys
import threading
from contextlib import closing

from service.learning.pool_models import PoolModels
from service.settings import LOG_FORMAT, Settings
from service.storage.opening import open_store

logger = logging.getLogger(__name__)

_NICENESS = 19


def learn_until(stop: threading.Event, settings: Settings) -> None:
    models = PoolModels.of(settings)
    with closing(open_store(settings.data_dir, settings.redis_url)) as store:
        logger.info(
            "learning from the %s store, which has %d pools, into %s",
            store.kind,
            len(store.pools()),
            settings.data_dir.resolve(),
        )
        from service.learning.learner import Learner  # Only the learner needs torch.

        Learner(store, models).run(stop, settings.learner_cpu)


def _run_as_child() -> None:
    """Settings come on standard input, where `ps` shows no password. Its end is the server's."""
    os.nice(_NICENESS)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.basicConfig(level=logging.INFO, format=LOG_FORMAT)
    settings = Settings.model_validate_json(sys.stdin.readline())

    def end_with_server() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=end_with_server, daemon=True).start()
    learn_until(threading.Event(), settings)


if __name__ == "__main__":
    _run_as_child()
