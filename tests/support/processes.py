"""Real servers and commands on loopback."""

import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx2
import psutil
from prometheus_client.parser import text_string_to_metric_families

from support.forking import COMMAND as COMMAND
from support.forking import start_command


def wait_for(condition, what, seconds=120):
    """The limit only ends a hang. No test measures speed."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_command(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with start_command(*arguments, **pipes, **options) as process:
        try:
            printed = process.communicate(timeout=600)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *printed)


def run_json(*arguments, **options):
    result = run_command(*arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def post(client, path, **body):
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def post_until_answered(client, addresses, pool, path, body):
    """Send it again, as an engine does, until one of the servers at `addresses()` answers."""

    def answer():
        for url in addresses():
            with suppress(httpx2.TransportError):
                response = client.post(url + path, params={"pool": pool}, json=body)
                if response.status_code not in (307, 503):
                    assert response.status_code == 200, response.text
                    return response.json()
        return None

    return wait_for(answer, "an answer")


def metric(client, name, **labels):
    """The sum of the samples that have these labels."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


@contextmanager
def dask_cluster(folder):
    file = folder / "scheduler.json"
    shared = ["--host", "127.0.0.1", "--scheduler-file", file, "--no-dashboard"]
    shared += ["--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:
        for role in (["scheduler", "--port", "0"], ["worker", "--no-nanny", "--nthreads", "2"]):
            command = [sys.executable, "-P", "-m", "dask", *role, *shared]
            process = subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
        wait_for(lambda: file.exists() and file.read_text().endswith("}"), "Dask's scheduler")
        yield json.loads(file.read_text())["address"]


class Server:
    def __init__(self, folder, arguments, port=0):
        self.log = folder / f"server-{time.monotonic_ns()}.log"
        flags = ["--port", port, "--data-dir", folder / "data", *arguments]
        with self.log.open("w") as log:
            self.process = start_command(
                "serve", "--end-with-stdin", *flags, stdin=subprocess.PIPE, stderr=log
            )
        self.url = wait_for(self._address, "the server to start")
        self.port = int(self.url.rpartition(":")[2])
        self.client = httpx2.Client(base_url=self.url, timeout=60, trust_env=False)

    def _address(self):
        assert self.process.poll() is None, self.log.read_text()
        match = re.search(r'listening on ([^\s"]+)["\n]', self.log.read_text())
        return match and match[1]

    def post(self, path, pool="default", **body):
        return post(self.client, f"{path}?pool={pool}", **body)

    def status(self, pool="default"):
        return self.client.get("/status", params={"pool": pool}).json()

    def kill(self):
        self.client.close()
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
