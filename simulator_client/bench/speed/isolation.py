"""The isolation suite: how long a quiet pool waits while another pool does slow work."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, get_args

import msgspec

from service.core.errors import UnavailableError
from simulator_client.bench.figures import LIMIT_MS, Figure, ms
from simulator_client.bench.frame import Cases, Options
from simulator_client.bench.harness.connection import Connection, Request
from simulator_client.bench.harness.open_loop import OpenLoopEngine
from simulator_client.bench.harness.servers import NOT_LEARNING, Service
from simulator_client.bench.speed import long_polls
from simulator_client.bench.speed.console import BusyPool

_Json = dict[str, Any]
# Each is a name and the work. The code between two of them prepares the next, and is not timed.
_Disturbances = Iterator[tuple[str, Callable[[], object]]]

# Slow work takes half of the interpreter, which may leave too little for the higher rate.
CALLS_A_SECOND = (20, 100)
_VIEWS = ("/status", "/overview", "/attention?wait=0", "/machines", "/metrics")


class Sizes(NamedTuple):
    machines: int = 10_000
    lost: int = 300
    tasks: int = 100_000
    workflows: int = 200
    # `/gain` simulates no more.
    finished_tasks: int = 5000
    engines: int = 200
    undisturbed_seconds: float = 3.0
    # A whole forecast of that many tasks takes minutes.
    forecast_seconds: float = 15.0
    wait_seconds: float = long_polls.WAIT_SECONDS


FULL_SIZE = Sizes()


def cases(options: Options, sizes: Sizes = FULL_SIZE) -> Cases:
    disturbances: dict[str, Callable[[Service, Sizes], _Disturbances]] = {
        "losing machines": _losses,
        "cancelling one workflow": partial(_cancels, workflows=1),
        "cancelling many workflows": partial(_cancels, workflows=sizes.workflows),
        "filling a large machine": _wide_completion,
        "forecasting": _forecast,
        "predicting the gain": _gain,
    }
    found: Cases = {
        f"{name}, at {rate} calls a second": _figures(each, rate, sizes)
        for rate in CALLS_A_SECOND
        for name, each in disturbances.items()
    }
    for layout in get_args(long_polls.Layout):
        found[f"long polls in {layout}"] = long_polls.figures(
            sizes.engines, layout, sizes.wait_seconds
        )
    return found


def _figures(
    disturbances: Callable[[Service, Sizes], _Disturbances], rate: int, sizes: Sizes
) -> Iterator[Figure]:
    with Service("SQLite", NOT_LEARNING) as service:
        connection = service.connect("quiet")
        quiet, undisturbed = OpenLoopEngine(connection, rate), None
        for name, work in disturbances(service, sizes):
            connection.close()  # The server drops an idle one. It opens again by itself.
            if undisturbed is None:
                undisturbed, _ = quiet.waits_during(partial(time.sleep, sizes.undisturbed_seconds))
            waits, seconds = quiet.waits_during(work)
            note = (
                f"undisturbed, {ms(undisturbed, 99):.1f} ms; the slowest of {len(waits):,} calls "
                f"{ms(waits, 100):,.0f} ms; the disturbance took {seconds:.2f} s"
            )
            name = f"p99 of a pool with {rate} calls a second, during {name}"
            yield Figure(name, ms(waits, 99), "ms", None, LIMIT_MS, note=note)


class _Cursor(msgspec.Struct):
    cursor: int


class _Engine:
    """The engine of the pool that disturbs. The pool's virtual clock stays at 0."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._cursor = connection, 0

    def call(self, **parts: object) -> bytes:
        """Return the answer unparsed. Parsing a long one would stall the quiet pool's client."""
        request = Request.of("/dispatch", engine="busy", after=self._cursor, time=0, **parts)
        answer = self._connection.call(request)
        self._cursor = msgspec.json.decode(answer, type=_Cursor).cursor
        return answer

    def assignments(self, **parts: object) -> list[_Json]:
        assignments: list[_Json] = msgspec.json.decode(self.call(**parts))["assignments"]
        return assignments


def _machines(count: int) -> list[_Json]:
    return [{"id": f"m{n}", "speed": 1 + n % 3} for n in range(count)]


def _workflows(prefix: str, count: int, tasks: int) -> list[_Json]:
    """Return workflows of independent tasks, which have that many tasks in all."""
    specs = [{"id": f"t{n}", "workload": 100 + n * 37 % 900} for n in range(tasks // count)]
    return [{"id": f"{prefix}{n}", "tasks": specs} for n in range(count)]


def _submission(workflows: Sequence[_Json]) -> _Json:
    ready = [{"workflow_id": w["id"], "task_id": t["id"]} for w in workflows for t in w["tasks"]]
    return {"workflows": workflows, "ready": ready}


def _reference(assignment: _Json) -> _Json:
    return {key: assignment[key] for key in ("workflow_id", "task_id")}


def _losses(service: Service, sizes: Sizes) -> _Disturbances:
    """Every machine runs a task, and as many tasks wait. The lost machines come back each time."""
    connection, machines = service.connect(), _machines(sizes.machines)
    engine, workflows = _Engine(connection), _workflows("w", sizes.workflows, 2 * sizes.machines)
    placed = engine.assignments(machines=machines, clock="virtual", **_submission(workflows))
    running = {each["machine_id"]: _reference(each) for each in placed}
    lost, kept = machines[: sizes.lost], machines[sizes.lost :]
    events = [{"type": "machine_lost", "machine_id": each["id"]} for each in lost]

    def lose(send: Callable[[], object], displaced: list[_Json]) -> None:
        send()
        engine.call(ready=displaced)

    def come_back() -> None:
        placed = engine.assignments(machines=lost)
        running.update({each["machine_id"]: _reference(each) for each in placed})

    for route in ("/events", "/dispatch", "/sync"):
        displaced = [running.pop(each["id"]) for each in lost if each["id"] in running]
        if route == "/dispatch":
            send = partial(engine.call, events=events)
        else:
            body = {"events": events} if route == "/events" else _state(kept, workflows, running)
            send = partial(connection.call, Request.of(route, time=0, **body))
        name = f"the loss of {len(lost):,} of {len(machines):,} machines, by {route}"
        yield name, partial(lose, send, displaced)
        if service.metric("raise_machines", pool="default") != len(kept):
            raise UnavailableError("bench_failed", f"{route} did not lose the machines")
        if route == "/sync":
            yield f"the return of those {len(lost):,} machines", come_back
        else:
            come_back()
    reader = service.connect(None)
    yield (
        f"the views and metrics of {len(machines):,} machines",
        lambda: [reader.call(Request(path)) for path in _VIEWS],
    )


def _state(machines: list[_Json], workflows: list[_Json], running: dict[str, _Json]) -> _Json:
    """Return the body of a `/sync` that changes only the machines."""
    places = {(task["workflow_id"], task["task_id"]): id for id, task in running.items()}

    def state_of(workflow: _Json, task: _Json) -> _Json:
        machine_id = places.get((workflow["id"], task["id"]))
        return {**task, "status": "running", "machine_id": machine_id} if machine_id else task

    listed = [{**w, "tasks": [state_of(w, task) for task in w["tasks"]]} for w in workflows]
    return {"engine": "busy", "machines": machines, "workflows": listed}


def _cancels(service: Service, sizes: Sizes, workflows: int) -> _Disturbances:
    """The tasks wait in the line of a small pool, beside a workflow that stays."""
    connection = service.connect()
    engine = _Engine(connection)
    staying = _submission(_workflows("staying", 1, 1000))
    engine.call(machines=_machines(40), clock="virtual", **staying)

    def by_an_operator(events: list[_Json]) -> None:
        connection.call(Request.of("/events", events=events, time=0))
        # The first call lists the cancels, and the second confirms them.
        engine.call()
        engine.call()

    def by_the_engine(events: list[_Json]) -> None:
        engine.call(events=events)
        engine.call()

    for who, cancel in (("an operator", by_an_operator), ("the engine", by_the_engine)):
        cancelled = _workflows(who, workflows, sizes.tasks)
        engine.call(**_submission(cancelled))
        events = [{"type": "workflow_cancelled", "workflow_id": each["id"]} for each in cancelled]
        shape = "one workflow" if workflows == 1 else f"{workflows} workflows"
        yield f"a cancel of {sizes.tasks:,} tasks in {shape}, by {who}", partial(cancel, events)


def _wide_completion(service: Service, sizes: Sizes) -> _Disturbances:
    """One task holds a whole machine, and then narrow ones take its place."""
    engine, slots = _Engine(service.connect()), sizes.machines // 5
    wide = _submission([{"id": "wide", "tasks": [{"id": "t", "workload": 1, "slots": slots}]}])
    [placed] = engine.assignments(machines=[{"id": "m", "slots": slots}], clock="virtual", **wide)
    engine.call(**_submission(_workflows("narrow", 1, 2 * slots)))
    engine.call()
    event = {"type": "task_finished", **_reference(placed)}
    yield f"one completion that starts {slots:,} tasks", partial(engine.call, events=[event])


def _forecast(service: Service, sizes: Sizes) -> _Disturbances:
    BusyPool(service.connect(), sizes.machines // 10, sizes.tasks)
    reader = service.connect(None)

    def forecast() -> None:
        reader.call(Request(f"/workflows?sort=finish&wait={sizes.forecast_seconds}"))

    yield (
        f"the first {sizes.forecast_seconds:.0f} s of a forecast of {sizes.tasks:,} tasks",
        forecast,
    )


def _gain(service: Service, sizes: Sizes) -> _Disturbances:
    connection = service.connect()
    workflows = _workflows("w", sizes.workflows // 4, sizes.finished_tasks)
    connection.post("/machines", machines=_machines(40), clock="virtual")
    for number, workflow in enumerate(workflows):
        now = 10 * number * len(workflow["tasks"])
        tasks = [
            {"task_id": task["id"], "workflow_id": workflow["id"]} for task in workflow["tasks"]
        ]
        connection.post("/workflows", time=now, **workflow)
        events = [
            {"type": "task_finished", "time": each["expected_finish"], **_reference(each)}
            for each in connection.post("/assign/batch", tasks=tasks, time=now)["assignments"]
        ]
        connection.post("/events", events=events)
    yield f"/gain on {sizes.finished_tasks:,} tasks", partial(connection.call, Request("/gain"))
