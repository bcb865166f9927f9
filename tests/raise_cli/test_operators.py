"""The operators' commands, against a real service."""

import os
import pty
import subprocess
import sys
from datetime import UTC, datetime

from support.operating import get, make_trouble, offer
from support.processes import run_command, run_json

ESCAPE = "red\x1b[31m [bold]"
CHAIN = [{"id": "a", "workload": 10}, {"id": "b", "workload": 20, "parents": ["a"]}]


def test_the_commands_read_and_change_a_pool(forecasts, start_server):
    server = start_server("--policy", "eft", "--api-key", "full")
    client, flags = server.client, ["--url", server.url, "--pool", "lab", "--api-key", "full"]
    client.headers["Authorization"] = "Bearer full"
    server.post("/machines", "lab", machines=[{"id": "m", "speed": 1}], clock="virtual")
    offer(client, ESCAPE, [{"id": "t", "workload": 60}], pool="lab", owner=ESCAPE)
    offer(client, "w/1", CHAIN, pool="lab", owner="vision", deadline=70)
    get(client, "/workflows", pool="lab", wait=60)

    def run(*arguments, code=0, **options):
        result = run_command(
            *arguments[:1], *flags, *arguments[1:], stdin=subprocess.DEVNULL, **options
        )
        assert result.returncode == code, result.stderr
        assert "\x1b" not in result.stdout + result.stderr
        return " ".join((result.stderr if code else result.stdout).split())

    def workflow():
        return get(client, "/workflows/w%2F1", pool="lab", wait=0)

    assert "deadline at risk w/1 it is due in 70 s" in run("status")
    listed = run("workflows", "--sort", "finish")
    assert listed.index(repr(ESCAPE)) < listed.index("w/1 vision running 2 of 2 0 now in 90 s (")
    assert [w["id"] for w in run_json("workflows", *flags, "--owner", "vision")["workflows"]] == [
        "w/1"
    ]
    said = run("why", "w/1")
    assert "Expected finish: in 90 s" in said
    assert "b parent its parent 'a' has not finished" in said
    assert "It should start in 60 s, on m. time event" in run("why", "w/1", "a")
    assert run_json("why", "w/1", "b", *flags)["tasks"][0]["waiting_for"]["reason"] == "parent"

    run(
        "prioritize",
        "w/1",
        "-2",
        "--deadline",
        "2040-01-02 03:00",
        env={**os.environ, "TZ": "EST5"},
    )
    deadline = datetime(2040, 1, 2, 8, tzinfo=UTC).timestamp()
    assert (workflow()["priority"], workflow()["deadline"]) == (-2, deadline)
    run("prioritize", "w/1", "--deadline", "None")
    assert (workflow()["priority"], workflow()["deadline"]) == (-2, None)

    assert run("cordon", "m") == "The machine m was cordoned."
    assert run_json("cordon", "m", *flags)["ignored"][0]["reason"] == "repeat"
    run("uncordon", "m")
    assert not server.status("lab")["machines"][0]["cordoned"]

    run("shares", "a=b=3")
    assert run_json("shares", "vision=2", *flags)["shares"] == {"a=b": 3, "vision": 2}
    assert "vision 1 0% 1" in run("shares", "--replace")

    # On a terminal it asks first.
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    refused = run_command("cancel", "w/1", *flags, stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert (refused.returncode, workflow()["status"]) == (1, "running")
    run("cancel", "w/1", ESCAPE, "--stopped")
    assert (workflow()["status"], server.status("lab")["machines"][0]["queued"]) == ("cancelled", 0)

    assert "it has ended" in run("prioritize", "w/1", "5", code=1)
    assert run("why", "nobody", code=1) == "error: this pool has no workflow 'nobody'"
    assert "--pool can be 'lab'" in run("shares", "x=2", "--pool", "lbb", code=1)
    assert "does not know this key" in run("status", "--api-key", "wrong", code=1)
    assert "OWNER=WEIGHT" in run("shares", "vision=0", code=2)
    assert "cannot read the deadline" in run("prioritize", "w/1", "--deadline", "3/4/27", code=2)

    make_trouble(client, "sick")
    offer(client, "new", CHAIN, pool="sick")
    too_early = run("prioritize", "new", "--pool", "sick", "--deadline", "60", code=2)
    assert "before the workflow was submitted" in too_early
    assert "--pool can be 'lab', 'sick'" in run("status", "--pool", "default", code=1)
    answer = run_json("status", *flags, "--pool", "sick")
    assert (len(answer["attention"]["problems"]), answer["pools"]) == (6, ["lab", "sick"])


def test_the_commands_load_nothing_heavy():
    script = (
        "import atexit, sys; from raise_cli.main import main; "
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, "why", "--help"], capture_output=True, text=True
    )
    assert "raise-scheduler why" in result.stdout
    assert not {"aiohttp", "fastapi", "numba", "numpy", "pydantic_settings", "torch"} & {
        *result.stderr.split()
    }
