"""The server's planning process. It reads a request from a line, and answers on a line."""

import os
import queue
import threading

import msgspec

from service.planning.request import PlanRequest
from service.runtime.children import tie_to_server

# Sent before each answer, once loading and compiling are over and the time limit starts.
SEARCHING = b"searching\n"

_NICENESS = 10


def _serve() -> None:
    tie_to_server(_NICENESS)
    # What a library prints must not get in among the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read_until_server_ends() -> None:
        # Not `sys.stdin`, whose lock would stop the interpreter from ending after an error.
        for line in os.fdopen(os.dup(0), "rb"):
            lines.put(line)
        os._exit(0)

    threading.Thread(target=read_until_server_ends, daemon=True).start()
    from service.planning.planner import Planner

    planner = Planner()
    while True:
        request = msgspec.json.decode(lines.get(), type=PlanRequest)
        planner.prepare(request.methods)
        answers.write(SEARCHING)
        answers.flush()
        answers.write(planner.plan(request).model_dump_json().encode() + b"\n")
        answers.flush()


if __name__ == "__main__":
    _serve()
