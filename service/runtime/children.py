"""The server's child processes, none of which outlives it."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from service.logs import configure_logging
from service.settings import Settings

LOWEST_PRIORITY = 19

_PR_SET_PDEATHSIG = 1


def start_module(module: str, bufsize: int = -1) -> "subprocess.Popen[bytes]":
    """Call it from a thread that lasts, since on Linux the child ends with that thread."""
    # -P keeps a `service` folder in the working directory from hiding ours.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        bufsize=bufsize,
    )


class Child:
    """One that works from the server's settings."""

    def __init__(self, module: str, settings: Settings, **orders: object) -> None:
        self._process = start_module(module, bufsize=0)
        assert self._process.stdin
        assert self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._output.fileno(), False)
        # On standard input, where `ps` shows no password.
        shared = settings.model_dump(mode="json", exclude={"api_keys", "read_keys"})
        with suppress(BrokenPipeError):
            self._input.write(json.dumps([shared, orders]).encode() + b"\n")

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def is_alive(self) -> bool:
        return self.exit_code is None

    def has_sent_heartbeat(self) -> bool:
        """Whether it has called `speak` since this was last asked."""
        return bool(self._output.read(2**16))

    def stop(self) -> None:
        """A child's every write is atomic, so it needs no warning."""
        self._process.kill()
        self._process.wait()
        self._input.close()
        self._output.close()


def tie_to_server(niceness: int) -> None:
    """A child's first step. It must also end when its input does, which is all that macOS has."""
    if sys.platform == "linux":
        # This reaches even a child that is stopped, or stuck in compiled code.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.nice(niceness)
    if sys.platform == "linux" and niceness == LOWEST_PRIORITY:
        # A request that wakes then takes the core at once, and not when this one's turn is over.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def begin(niceness: int) -> tuple[Settings, dict[str, Any]]:
    """For a `Child`. It gives what that was started with."""
    tie_to_server(niceness)
    shared, orders = json.loads(sys.stdin.readline() or sys.exit())
    settings = Settings.model_validate(shared)
    configure_logging(settings.log_format)

    def end_with_server() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=end_with_server, daemon=True).start()
    return settings, orders


def heartbeat() -> None:
    os.write(sys.stdout.fileno(), b".")
