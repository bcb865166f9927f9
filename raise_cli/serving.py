"""`serve` and `learn`."""

import ipaddress
import logging
import os
import signal
import socket
import threading
from typing import Annotated
from urllib.parse import urlsplit

import typer

from raise_cli import options
from service.core.errors import InvalidInputError, UnavailableError
from service.logs import about, configure_logging
from service.settings import (
    DEFAULT_ABANDON_AFTER,
    DEFAULT_DATA_DIR,
    DEFAULT_LEARNER_CPU,
    DEFAULT_LEARNER_TIMEOUT,
    DEFAULT_MAX_UNFINISHED_TASKS,
    DEFAULT_SNAPSHOT_KIB,
    EnsemblePolicy,
    LearnerMode,
    Settings,
)
from simulator_client.replay.local_service import LISTENING

logger = logging.getLogger("raise_scheduler")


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
    learner_timeout: Annotated[
        int,
        typer.Option(
            envvar="RAISE_LEARNER_TIMEOUT",
            min=1,
            metavar="SECONDS",
            help="Start the learner again if one of its steps takes this long.",
        ),
    ] = DEFAULT_LEARNER_TIMEOUT,
    snapshot_every: Annotated[
        int,
        typer.Option(
            envvar="RAISE_SNAPSHOT_EVERY",
            min=1,
            metavar="KIB",
            help="Take a pool's snapshot each time that its journal has grown by this much.",
        ),
    ] = DEFAULT_SNAPSHOT_KIB,
    max_unfinished_tasks: Annotated[
        int,
        typer.Option(
            envvar="RAISE_MAX_UNFINISHED_TASKS",
            min=1,
            help="Refuse new tasks while a pool has this many. Each takes about 1.7 kB of memory.",
        ),
    ] = DEFAULT_MAX_UNFINISHED_TASKS,
    advertise_url: Annotated[
        str | None,
        typer.Option(
            envvar="RAISE_ADVERTISE_URL",
            help="Where engines reach this replica.  [default: from --host and --port]",
        ),
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(envvar="RAISE_API_KEY", help="A bearer key for every route. Repeatable."),
    ] = None,
    read_key: Annotated[
        list[str] | None,
        typer.Option(envvar="RAISE_READ_KEY", help="A key that may only read. Repeatable."),
    ] = None,
    allow_no_key: Annotated[
        bool,
        typer.Option(
            "--allow-no-key",
            envvar="RAISE_ALLOW_NO_KEY",
            help="Bind beyond loopback without a key, so that anyone there can use the service.",
        ),
    ] = False,
    log_format: options.Logs = "text",
    end_with_stdin: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run the scheduling service."""
    from service.api.server import Server

    _check_keys(api_key or [], read_key or [])
    configure_logging(log_format)
    with _bind(host, port) as listener:
        bound, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(bound)
        if not (address.is_loopback or api_key or allow_no_key):
            raise InvalidInputError(
                "no_api_key",
                f"anyone who reaches {host or bound} could use the service; set --api-key, or "
                "accept that with --allow-no-key",
            )
        reachable_at = socket.gethostname() if address.is_unspecified else host
        settings = Settings(
            data_dir=data_dir,
            redis_url=redis_url,
            policy=policy,
            model=model,
            learner=learner,
            learner_cpu=learner_cpu,
            learner_timeout=learner_timeout,
            window=window,
            changes=tuple(changes or ()),
            abandon_after=abandon_after,
            snapshot_every=snapshot_every * 1024,
            max_unfinished_tasks=max_unfinished_tasks,
            advertise_url=_checked_url(advertise_url or _url(reachable_at, port)),
            api_keys=tuple(api_key or ()),
            read_keys=tuple(read_key or ()),
            log_format=log_format,
        )
        server = Server(settings)
        listener.listen(server.config.backlog)
        logger.info("%s%s", LISTENING, _url(host, port), extra=about("listening"))
        if end_with_stdin:
            threading.Thread(target=_terminate_when_stdin_ends, daemon=True).start()
        server.run([listener])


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
    log_format: options.Logs = "text",
) -> None:
    """Learn for a server that runs with --learner external. Give both the same settings."""
    from service.runtime.learner_process import learn_until

    configure_logging(log_format)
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


def _check_keys(api_keys: list[str], read_keys: list[str]) -> None:
    for flag, keys in (("--api-key", api_keys), ("--read-key", read_keys)):
        if not all(key and key.isprintable() and " " not in key for key in keys):
            raise InvalidInputError(
                "invalid_api_key",
                f"{flag} is empty, or has a space or a line break; mend or remove it",
            )
    if read_keys and not api_keys:
        raise InvalidInputError("no_api_key", "--read-key guards nothing alone; add an --api-key")


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _checked_url(url: str) -> str:
    parts = urlsplit(url)
    is_plain = url.isascii() and url.isprintable() and not {*"@?# "} & {*url}
    if not (is_plain and parts.scheme in ("http", "https") and parts.hostname):
        raise InvalidInputError("invalid_url", "write --advertise-url as http://HOST:PORT")
    return url.rstrip("/")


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
