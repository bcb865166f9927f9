"""Starts `raise-scheduler` as a real child process, without the two seconds of its imports."""

import atexit
import ctypes
import inspect
import json
import os
import socket
import subprocess
import sys
import threading
from functools import cache
from itertools import cycle
from pathlib import Path

COMMAND = (sys.executable, "-P", "-m", "raise_cli")

_PR_SET_CHILD_SUBREAPER = 36
# Variables that Python or a library reads once, when it loads.
_READ_ON_IMPORT = ("PYTHON", "NUMBA_", "OMP_", "LANG", "LC_", "TMPDIR", "TZ")
_ENVIRONMENT = dict(os.environ)
_LOCK = threading.Lock()
# Two servers take turns, so that a restarted service has another hash seed, as a real one does.
_TURNS = cycle(range(2))


def start_command(*arguments, **options):
    """Return a `Popen` of the command. It starts afresh if its imports could turn out otherwise."""
    is_usual = _read_on_import(options.get("env") or os.environ) == _read_on_import(_ENVIRONMENT)
    can_fork = sys.platform == "linux" and is_usual and not os.environ.get("NO_FORK")
    return (_Forked if can_fork else subprocess.Popen)([*COMMAND, *map(str, arguments)], **options)


def _read_on_import(environment):
    return {name: environment[name] for name in environment if name.startswith(_READ_ON_IMPORT)}


@cache
def _fork_server(turn):
    ours, theirs = socket.socketpair()
    script = Path(__file__).with_name("fork_server.py")
    with theirs:
        server = subprocess.Popen([sys.executable, "-P", script], stdin=theirs, env=_ENVIRONMENT)
    atexit.register(server.wait)
    atexit.register(ours.close)
    return ours


class _Forked(subprocess.Popen):
    """A `Popen` whose process comes from a fork server. Pipes, signals and waiting are as usual."""

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        pipes = [given[n] for n in ("p2cread", "p2cwrite", "c2pread", "c2pwrite")]
        pipes += given["errread"], given["errwrite"]
        ends = given["p2cread"], given["c2pwrite"], given["errwrite"]
        streams = [number if end == -1 else end for number, end in enumerate(ends)]
        request = {
            "arguments": given["args"][len(COMMAND) :],
            "cwd": os.path.abspath(given["cwd"] or "."),
            "env": dict(given["env"] or os.environ),
        }
        self.pid = _fork(json.dumps(request).encode() + b"\n", streams)
        self._child_created = True
        self._close_pipe_fds(*pipes)


def _fork(request, streams):
    prctl = ctypes.CDLL(None).prctl
    with _LOCK:
        server = _fork_server(next(_TURNS))
        # Only for this moment, since other orphans would stay as our zombies.
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            sent = socket.send_fds(server, [request], streams)
            server.sendall(request[sent:])
            with server.makefile("rb") as replies:
                reply = replies.readline()
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
    assert reply, "the fork server has ended; NO_FORK=1 shows why"
    return int(reply)
