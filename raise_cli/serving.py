"""`serve` and `learn`."""

import ipaddress
import logging
import os
import signal
import socket
import threading
from typing import Annotated

import typer

from raise_cli.setting_flags import with_setting_flags
from service.core.errors import InvalidInputError, UnavailableError
from service.logs import about, configure_logging
from service.settings import LearnerSettings, Settings, http_url
from simulator_client.replay.local_service import LISTENING

logger = logging.getLogger("raise_scheduler")


@with_setting_flags
def serve(
    settings: Settings, end_with_stdin: Annotated[bool, typer.Option(hidden=True)] = False
) -> None:
    """Run the scheduling service."""
    from service.api.server import Server

    configure_logging(settings.log_format)
    host = settings.host
    with _bind(host, settings.port) as listener:
        bound, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(bound)
        if not (address.is_loopback or settings.has_keys or settings.allow_no_key):
            raise InvalidInputError(
                "no_api_key",
                f"anyone who reaches {host or bound} could use the service; set --api-key, or "
                "accept that with --allow-no-key",
            )
        reachable_at = socket.gethostname() if address.is_unspecified else host
        server = Server(settings.model_copy(update={"host": reachable_at, "port": port}))
        listener.listen(server.config.backlog)
        logger.info("%s%s", LISTENING, http_url(host, port), extra=about("listening"))
        if end_with_stdin:
            threading.Thread(target=_terminate_when_stdin_ends, daemon=True).start()
        server.run([listener])


@with_setting_flags
def learn(settings: LearnerSettings) -> None:
    """Learn for a server that runs with --learner external. Give both the same settings."""
    from service.runtime.learner_process import learn_until

    configure_logging(settings.log_format)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    learn_until(stop, settings)


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns off Nagle's delay only on sockets that name their protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise UnavailableError(
            "cannot_listen",
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port",
        ) from error
    return listener


def _terminate_when_stdin_ends() -> None:
    """Stop a server when the program that started it ends."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
