"""The child process that makes cost plans. Each request and each answer is a line of JSON."""

import msgspec

from service.planning.request import PlanRequest
from service.runtime.children import Parent


def _serve() -> None:
    parent = Parent(niceness=10)
    from service.planning.planner import Planner  # Slow to import, so the priority drops first.

    planner = Planner()
    while True:
        request = msgspec.json.decode(parent.receive(), type=PlanRequest)
        planner.prepare(request.methods)
        parent.send(b"searching")  # Compiling is over, and the time limit starts.
        parent.send(planner.plan(request).model_dump_json().encode())


if __name__ == "__main__":
    _serve()
