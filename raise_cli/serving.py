"""`serve` and `learn`."""

import logging
import os
import signal
import socket
import threading
from typing import Annotated

import typer

from raise_cli import options
from service.core.errors import InvalidInputError, UnavailableError
from service.settings import (
    DEFAULT_ABANDON_AFTER,
    DEFAULT_DATA_DIR,
    DEFAULT_LEARNER_CPU,
    LOG_FORMAT,
    EnsemblePolicy,
    LearnerMode,
    Settings,
)

logger = logging.getLogger("raise_scheduler")

# An engine's connection may sit idle for as long as a task runs.
_KEEP_ALIVE_SECONDS = 120
# Only a client that has stalled halfway through a request takes this long.
_SHUTDOWN_SECONDS = 3
# `demo` reads the port from this line of the log.
LISTENING = "listening on "


def serve(
    host: Annotated[str, typer.Option(envvar="RAISE_HOST", help="Address to bind.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(envvar="RAISE_PORT", min=0, max=65535, help="0 takes any free port.")
    ] = 8000,
    data_dir: options.DataDir = DEFAULT_DATA_DIR,
    redis_url: options.RedisUrl = None,
    policy: options.Policy = "raise",
    model: options.ModelFolder = None,
    learner: Annotated[
        LearnerMode, typer.Option(envvar="RAISE_LEARNER", help="Where the gradient work runs.")
    ] = "process",
    learner_cpu: options.LearnerCpu = DEFAULT_LEARNER_CPU,
    window: options.Window = None,
    changes: options.ServingChanges = None,
    abandon_after: Annotated[
        int,
        typer.Option(
            envvar="RAISE_ABANDON_AFTER",
            min=1,
            metavar="SECONDS",
            help="Drop a workflow that is silent for this long past its expected finishes.",
        ),
    ] = DEFAULT_ABANDON_AFTER,
    api_key: options.ApiKey = None,
    end_with_stdin: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run the scheduling service."""
    import uvicorn

    from service.api.app import create_app

    if api_key == "":
        raise InvalidInputError("empty_api_key", "--api-key is empty; give a key or leave it out")
    logging.basicConfig(level=logging.INFO, format=LOG_FORMAT)
    settings = Settings(
        data_dir=data_dir,
        redis_url=redis_url,
        policy=policy,
        model=model,
        learner=learner,
        learner_cpu=learner_cpu,
        window=window,
        changes=tuple(changes or ()),
        abandon_after=abandon_after,
        api_key=api_key,
    )
    with _bind(host, port) as listener:
        config = uvicorn.Config(
            create_app(settings),
            access_log=False,
            log_config=None,
            log_level="warning",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        listener.listen(config.backlog)
        address = f"[{host}]" if ":" in host else host
        logger.info("%shttp://%s:%d", LISTENING, address, listener.getsockname()[1])
        if end_with_stdin:
            threading.Thread(target=_terminate_when_stdin_ends, daemon=True).start()
        uvicorn.Server(config).run([listener])


def learn(
    data_dir: options.DataDir = DEFAULT_DATA_DIR,
    redis_url: options.RedisUrl = None,
    policy: Annotated[
        EnsemblePolicy, typer.Option(envvar="RAISE_POLICY", help="What the server runs.")
    ] = "raise",
    model: options.ModelFolder = None,
    learner_cpu: options.LearnerCpu = DEFAULT_LEARNER_CPU,
    window: options.Window = None,
    changes: options.ServingChanges = None,
) -> None:
    """Learn for a server that runs with --learner external. Give both the same settings."""
    from service.learning.worker import learn_until

    logging.basicConfig(level=logging.INFO, format=LOG_FORMAT)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    settings = Settings(
        data_dir=data_dir,
        redis_url=redis_url,
        policy=policy,
        model=model,
        learner_cpu=learner_cpu,
        window=window,
        changes=tuple(changes or ()),
    )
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
    """So that a server started by another program cannot outlive it."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
