"""A small batch cluster on this machine, whose nodes run one job script at a time.

A job that names a node waits for it. Any other goes to the node that has been free for longest.
"""

import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

_SUBMIT = """#!/bin/sh
# submit NODE SCRIPT. The node may be empty.
printf '%s\\t%s\\n' "$1" "$2" >"$(dirname "$0")/queue"
"""
_PROPERTIES = "# properties = "


class Ran(NamedTuple):
    workflow: str
    job: str
    node: str
    # By `time.monotonic`.
    start: float
    end: float


def stop(process: subprocess.Popen[bytes]) -> None:
    """End a process and its group. Ctrl-C comes first, so that a run gives its nodes back."""
    for number in (signal.SIGINT, signal.SIGKILL):
        if process.poll() is None:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(15)


class Cluster:
    """Jobs find their node's speed in `SPEED`. The machine file has only the nodes' names."""

    def __init__(self, folder: Path, speeds: Mapping[str, float]) -> None:
        self.submit, self.machine_file = folder / "submit", folder / "nodes.csv"
        self.history: list[Ran] = []
        self._speeds, self._pipe = speeds, folder / "queue"
        self._free = [*speeds]
        self._waiting: list[tuple[str, Path]] = []
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self.submit.write_text(_SUBMIT)
        self.submit.chmod(0o700)
        self.machine_file.write_text("id,cores\n" + "".join(f"{n},1\n" for n in self._speeds))
        os.mkfifo(self._pipe, 0o600)
        # Held open for writing too, so that the pipe does not end with each submission.
        self._descriptor = os.open(self._pipe, os.O_RDWR)
        self._reader = threading.Thread(target=self._read_submissions, daemon=True)
        self._reader.start()
        return self

    def __exit__(self, *_: object) -> None:
        os.write(self._descriptor, b"\n")
        self._reader.join()
        with self._lock:
            self._waiting.clear()
            for process in self._running.values():
                stop(process)

    def _read_submissions(self) -> None:
        with open(self._descriptor) as lines:
            for line in iter(lines.readline, "\n"):
                node, _, script = line.rstrip("\n").partition("\t")
                with self._lock:
                    self._waiting.append((node, Path(script)))
                    self._start_what_can()

    def _start_what_can(self) -> None:
        for wanted, script in list(self._waiting):
            if node := next((each for each in self._free if wanted in ("", each)), None):
                self._waiting.remove((wanted, script))
                self._start(node, script)

    def _start(self, node: str, script: Path) -> None:
        try:
            job = json.loads(script.read_text().splitlines()[1].removeprefix(_PROPERTIES))
        except FileNotFoundError:  # Its run has been stopped.
            return
        name = " ".join([job["rule"], *job["wildcards"].values()])
        workdir, start = script.parents[2], time.monotonic()
        self._free.remove(node)
        with (workdir / "jobs.log").open("a") as log:
            process = self._running[node] = subprocess.Popen(
                ["sh", script],
                env=os.environ | {"SPEED": str(self._speeds[node])},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

        def await_end() -> None:
            process.wait()
            with self._lock:
                self.history.append(Ran(workdir.name, name, node, start, time.monotonic()))
                self._free.append(node)
                self._start_what_can()

        threading.Thread(target=await_end, daemon=True).start()
