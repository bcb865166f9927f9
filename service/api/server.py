"""Runs the app under Uvicorn, in a process that is tuned for short pauses."""

import socket
import sys

import uvicorn

from service.api.app import create_app
from service.api.connections import LimitedProtocol
from service.runtime.garbage import collect_when_idle
from service.settings import Settings

# An engine's connection may sit idle for as long as a task runs.
_KEEP_ALIVE_SECONDS = 120
# Only a client that has stalled halfway through a request takes this long.
_SHUTDOWN_SECONDS = 3
# After each of its dozens of system calls, a request waits this long for a thread that parses a
# large body. Python's default of 5 ms nearly triples the 99th percentile of those requests.
_SWITCH_SECONDS = 0.0002


class Server(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        self._app = create_app(settings)
        config = uvicorn.Config(
            self._app,
            http=LimitedProtocol,
            access_log=False,
            log_config=None,
            log_level="warning",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)
        sys.setswitchinterval(_SWITCH_SECONDS)
        collect_when_idle()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.state.scheduler.pools.long_polls.close()
        await super().shutdown(sockets)
