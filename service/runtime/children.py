"""The server's child processes, none of which outlives it.

The server holds a `Child`, and the child holds a `Parent`. They exchange lines over the child's
standard input and output, where `ps` shows no password.
"""

import ctypes
import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from types import TracebackType

from service.logs import configure_logging
from service.settings import CommonSettings
from service.storage.base import StoreError

logger = logging.getLogger(__name__)

LOWEST_PRIORITY = 19

_PR_SET_PDEATHSIG = 1


class Child:
    """A module that runs in a child process.

    Create it in a long-lived thread, because on Linux the child ends with that thread.
    """

    def __init__(self, module: str, settings: CommonSettings) -> None:
        # -P keeps a `service` folder in the working directory from hiding ours.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        assert self.process.stdin
        assert self.process.stdout
        self._input, self._output = self.process.stdin, self.process.stdout
        common = settings.model_dump(mode="json", include={*CommonSettings.model_fields})
        self.send(json.dumps(common).encode())

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def send(self, line: bytes) -> None:
        """Send a line, unless the child has ended."""
        with suppress(OSError, ValueError):  # ValueError: `stop` has closed the pipe.
            self._input.write(line + b"\n")
            self._input.flush()

    def receive(self, timeout: float) -> bytes | None:
        """Return the child's next line, or None if it has ended. Kill it at the timeout."""
        watchdog = threading.Timer(timeout, self.process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            line = self._output.readline()
        except (OSError, ValueError):
            return None
        finally:
            watchdog.cancel()
        return line if line.endswith(b"\n") else None

    def has_sent_heartbeat(self) -> bool:
        """Return whether the child has sent anything since the last call, without waiting."""
        os.set_blocking(self._output.fileno(), False)
        return bool(self._output.read())

    def stop(self) -> None:
        """Kill the child. Its writes to the store are atomic, so it needs no warning."""
        self.process.kill()
        self.process.wait()
        with suppress(OSError):
            self._input.close()
        self._output.close()


class Parent:
    """The server, as its child sees it. Creating one is the child's first step."""

    def __init__(self, niceness: int) -> None:
        os.nice(niceness)
        if sys.platform == "linux":
            # This ends even a child that is suspended, or stuck in compiled code.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if niceness == LOWEST_PRIORITY:
                # A request then preempts this process at once, and not after its time slice.
                with suppress(OSError):
                    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # What a library prints goes to the log, and not in among the replies.
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read_until_server_ends, daemon=True).start()
        self.settings = CommonSettings(**json.loads(self.receive()))
        configure_logging(self.settings.log_format)
        sys.excepthook = _log_last_error

    def receive(self) -> bytes:
        return self._lines.get()

    def has_more(self) -> bool:
        """Return whether `receive` would answer at once."""
        return not self._lines.empty()

    def send(self, line: bytes) -> None:
        self._output.write(line + b"\n")
        self._output.flush()

    def _read_until_server_ends(self) -> None:
        # Not `sys.stdin`, whose lock would stop the interpreter from ending after an error.
        for line in os.fdopen(os.dup(0), "rb"):
            self._lines.put(line)
        os._exit(0)  # On macOS, the end of input is the only sign that the server has ended.


def _log_last_error(_: object, error: BaseException, __: TracebackType | None) -> None:
    """Log why a child ends, in the log's own format. A store's outage is no fault of the child."""
    name = os.path.basename(sys.argv[0]).removesuffix(".py")
    if isinstance(error, StoreError):
        logger.warning("%s ends, and is started again when needed: %s", name, error)
    else:
        logger.error("%s has failed", name, exc_info=error)
