"""`kill -9` at random moments under load. `KILLS=200` makes it the long run, for each store."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count

import httpx2
import psutil
import pytest

from raise_client import Client, UnavailableError
from support.processes import has_ended, post_until_answered, wait_for
from support.shared_cluster import SharedCluster

KILLS = int(os.environ.get("KILLS", "3"))
TASKS = [{"id": "a", "type": "x"}, *({"id": n, "type": "y", "parents": ["a"]} for n in "bcd")]


class Engine:
    """It runs workflows one after another, and remembers all that it was told."""

    def __init__(self, name):
        self.name = name
        self.submitted, self.answers, self.finished = [], {}, set()
        self.checked = 0
        self._steps = (step for number in count() for step in self._workflow(f"{name}-{number}"))
        self._step = next(self._steps)

    def _workflow(self, name):
        def submit(client):
            client.submit_workflow(name, TASKS)
            self.submitted.append(name)

        def assign(client):
            self.answers[name, "a"] = client.assign(name, "a")

        def assign_rest(client):
            batch = client.assign_batch([{"workflow_id": name, "task_id": n} for n in "bcd"])
            self.answers.update({(name, each["task_id"]): each for each in batch["assignments"]})

        def finishing(tasks):
            def finish(client):
                client.report(
                    {"type": "task_finished", "workflow_id": name, "task_id": n} for n in tasks
                )
                self.finished.update((name, n) for n in tasks)

            return finish

        return submit, assign, finishing("a"), assign_rest, finishing("bcd")

    def run(self, client, stop):
        """A request that got no answer is the first to be sent in the next run."""
        with suppress(UnavailableError):
            while not stop.is_set():
                self._step(client)
                self._step = next(self._steps)

    def check(self, client, since):
        for name in self.submitted[since:]:
            tasks = {task["id"]: task for task in client.workflow(name)["tasks"]}
            for task_id, task in tasks.items():
                if answer := self.answers.get((name, task_id)):
                    assert task["assignment_id"] == answer["assignment_id"]
                    assert client.assign(name, task_id) == answer
                assert task["status"] == "finished" or (name, task_id) not in self.finished
            # A request that got no answer has landed whole, or not at all.
            assert len({tasks[n]["status"] == "finished" for n in "bcd"}) == 1
            assert len({tasks[n]["assignment_id"] is None for n in "bcd"}) == 1
        self.checked = max(0, len(self.submitted) - 1)


class Dispatchers:
    """Engines that share another pool through `/dispatch`, and call on across every kill."""

    def __init__(self, client, thread):
        self.urls = []
        # They take steps only in the moments before a kill, and repeat the last until answered.
        self.is_due, self._stop = threading.Event(), threading.Event()
        self._send = partial(post_until_answered, client, self._latest_url, "shared")
        self._is_abandoned = False
        self._result = thread.submit(self._run)

    def finish(self):
        """Wait until all that can has run, and return how many assignments were started."""
        self._stop.set()
        self.is_due.set()
        return self._result.result()

    def abandon(self):
        self._is_abandoned = True
        self.is_due.set()

    def _latest_url(self):
        assert not self._is_abandoned
        return self.urls[-1:]

    def _run(self):
        cluster = SharedCluster(7, self._send, names="pq")
        while self.is_due.wait() and not (self._stop.is_set() and len(cluster.ledger.started) > 10):
            cluster.step()
        cluster.drain()
        cluster.assert_all_that_can_has_run()
        return len(cluster.ledger.started)


@pytest.fixture
def dispatchers():
    with httpx2.Client(timeout=60, trust_env=False) as client, ThreadPoolExecutor(1) as thread:
        dispatchers = Dispatchers(client, thread)
        yield dispatchers
        dispatchers.abandon()


def test_nothing_acknowledged_is_lost(start_server, store_flags, store, dispatchers):
    rng, engines = random.Random(7), [Engine(name) for name in "pqrs"]
    flags = ["--learner", "external", "--window", 64, "--snapshot-every", 8, *store_flags]
    snapshots, kills_in_a_snapshot = set(), 0
    for kill in range(KILLS):
        server, stop = start_server(*flags), threading.Event()
        dispatchers.urls.append(server.url)
        with Client(server.url, retries=0, timeout=60) as client, ThreadPoolExecutor(4) as threads:
            client.declare_machines({"id": f"m{speed}", "speed": speed} for speed in (1, 2, 4))
            for engine in engines:
                engine.check(client, engine.checked)
            running = [threads.submit(engine.run, client, stop) for engine in engines]
            try:
                if kill % 10 == 1:
                    wait_for(lambda: {*store.snapshots("default")} - snapshots, "a snapshot")
                dispatchers.is_due.set()
                time.sleep(rng.uniform(0.02, 1.2))
                children = psutil.Process(server.process.pid).children()
            finally:
                server.kill()
                stop.set()
                dispatchers.is_due.clear()
            for each in running:
                each.result()
        wait_for(lambda gone=children: all(map(has_ended, gone)), "its children to end")
        kills_in_a_snapshot += bool(children)
        snapshots.update(store.snapshots("default"))

    dispatchers.urls.append(url := start_server(*flags).url)
    dispatched = dispatchers.finish()
    with Client(url, timeout=60) as client:
        for engine in engines:
            engine.check(client, 0)
        numbers = [a["assignment_id"] for engine in engines for a in engine.answers.values()]
        assert len(numbers) == len({*numbers}) > 10
        # At most one unanswered batch for each engine.
        assert 0 <= client.status()["assignments"] - len(numbers) <= 3 * len(engines)
    print(
        f"{KILLS} kills, {kills_in_a_snapshot} of them in a snapshot: "
        f"{len(numbers)} assignments, {dispatched} by /dispatch, and {len(snapshots)} snapshots"
    )
