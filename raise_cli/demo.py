"""`demo`."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from raise_cli import options, output
from raise_cli.scenario_flags import ScenarioFlags
from raise_cli.scenarios import new_pool_name, present
from raise_cli.serving import LISTENING
from service.core.errors import UnavailableError

_RATE_PER_HOUR = 36.0
_STREAM_SEED = 1


def demo(
    workflows: Annotated[
        int, typer.Option("--workflows", "-n", min=1, help="How many workflows arrive.")
    ] = 300,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 0,
    keep: Annotated[bool, typer.Option("--keep", help="Stay up afterwards, until Ctrl-C.")] = False,
    json: options.Json = False,
) -> None:
    """Start a service, replay generated workflows against it over HTTP, and print the result."""
    from service.policies.rules import RULES
    from simulator_client.pool_client import PoolClient
    from simulator_client.runs import run_over_http

    scenario = ScenarioFlags(
        workflows=workflows, rates=[_RATE_PER_HOUR], seed=_STREAM_SEED
    ).scenario()
    # So that the folder is removed on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with temporary_service(port) as (url, _, _):
        output.remark(f"The service is up at {url}")
        client = PoolClient(url, new_pool_name("demo"))
        with closing(client), output.progress() as show:
            run = run_over_http(scenario, client, list(RULES.values()), show)
        present(run, json)
        if keep:
            output.remark(f"See {url}/?pool={client.pool} and {url}/docs. Ctrl-C ends it.")
            with suppress(KeyboardInterrupt):
                threading.Event().wait()


@contextmanager
def temporary_service(port: int = 0, flags: Sequence[str] = ()) -> Iterator[tuple[str, int, Path]]:
    """Its URL, process id and data folder."""
    # RAISE_ variables are left out, so that a demo never writes to a real Redis.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("RAISE_")
    }
    with (
        tempfile.TemporaryDirectory(prefix="raise-demo-") as data_dir,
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
            output.remark(line.rstrip())
