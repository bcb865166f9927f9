"""Starts a throwaway service in a child process, for the demo and the benchmarks."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from service.core.errors import UnavailableError

# In the service's log, these words come before its URL.
LISTENING = "listening on "


@contextmanager
def temporary_service(port: int = 0, flags: Sequence[str] = ()) -> Iterator[tuple[str, int, Path]]:
    """Run a service for the length of the block, and yield its URL, process id and data folder."""
    # RAISE_ variables are left out, so that it never writes to a real Redis.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("RAISE_")
    }
    with (
        tempfile.TemporaryDirectory(prefix="raise-") as data_dir,
        subprocess.Popen(
            [
                *(sys.executable, "-P", "-m", "raise_cli", "serve", "--end-with-stdin"),
                *("--port", str(port), "--data-dir", data_dir, *flags),
            ],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            text=True,
            # Ctrl-C reaches only us. Leaving this block then closes its input, which ends it.
            start_new_session=True,
        ) as server,
    ):
        assert server.stdin
        assert server.stderr
        log = []
        for line in server.stderr:
            if LISTENING in line:
                break
            log.append(line.removeprefix("error: "))
        else:
            raise UnavailableError(
                "no_service", f"the service did not start: {''.join(log)}".strip()
            )
        relay = threading.Thread(target=_relay_problems, args=(server.stderr,), daemon=True)
        relay.start()
        try:
            yield line.partition(LISTENING)[2].strip(), server.pid, Path(data_dir)
        finally:
            server.stdin.close()
            relay.join()


def _relay_problems(log: Iterator[str]) -> None:
    for line in log:
        if " INFO " not in line:
            print(line, end="", file=sys.stderr)
