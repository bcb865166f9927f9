"""The soak's engines on their shared nodes, and the operator who declares and audits them."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from random import Random

from raise_client import Client, NotFoundError, RaiseError, bodies
from raise_client.adapters import Settings
from simulator_client.bench.operations.soak.engine import Engine
from simulator_client.bench.operations.soak.ledger import Ledger
from simulator_client.bench.operations.soak.workload import NODES, SHARES

POOL = "soak"
# The workflows that each engine keeps under way. Together they ask for more than the nodes have.
# The last is often quiet, and so depends on long polls.
_BACKLOGS = {"first": 7, "second": 6, "third": 4, "fourth": 1}


class Cluster:
    """Any thread may call it. A method that calls the service raises `UnavailableError`."""

    def __init__(self, urls: Sequence[str], ledger: Ledger, random: Random) -> None:
        self._ledger, self._lock = ledger, threading.Lock()
        self._lost_nodes: set[str] = set()
        self.operator = Client(urls, pool=POOL, retries=1)
        self.engines = [
            Engine(Settings(urls, pool=POOL, engine=name), backlog, ledger, Random(random.random()))
            for name, backlog in _BACKLOGS.items()
        ]

    def declare(self) -> None:
        machines = [node.declaration() for node in NODES.values()]
        self.operator.declare_machines(machines, clock="wall")
        self.operator.set_shares(SHARES)

    def take_orders(self) -> None:
        with self._lock:
            for engine in self.engines:
                engine.take_orders(self._lost_nodes)

    def step(self, takes_new_work: bool) -> None:
        with self._lock:
            for engine in self.engines:
                engine.step(takes_new_work)

    def start_engine(self, engine: Engine) -> None:
        with self._lock:
            engine.connect()

    def stop_engine(self, engine: Engine) -> None:
        """End an engine's session. The orders that it has not taken are never carried out."""
        with self._lock:
            session = engine.disconnect()
        if session:
            session.close(cancel=False)

    def lose_node(self, node_id: str) -> None:
        """End every task on a node, and start no more there. The service has yet to be told."""
        with self._lock:
            self._lost_nodes.add(node_id)
            for engine in self.engines:
                engine.lose_node(node_id)

    def report_lost(self, node_id: str) -> None:
        self.operator.report([{"type": "machine_lost", "machine_id": node_id}], time=time.time())

    def bring_back(self, node_id: str) -> None:
        with self._lock:
            self._lost_nodes.discard(node_id)
        self.operator.declare_machines([NODES[node_id].declaration()], time=time.time())

    def audit(self) -> None:
        """Have the ledger check each finished workflow that the service no longer has running."""
        for engine in self.engines:
            with self._lock:
                finished = engine.finished_workflows()
            for workflow_id in finished:
                view = None
                with suppress(NotFoundError):
                    view = self.operator.workflow(workflow_id, wait=0)
                if view is None or view["status"] != "running":
                    with self._lock:
                        self._ledger.close_workflow(workflow_id, view)
                        engine.forget(workflow_id)

    def status(self) -> bodies.Status | None:
        with suppress(RaiseError):
            return self.operator.status()
        return None

    def close(self) -> None:
        for engine in self.engines:
            self.stop_engine(engine)
        self.operator.close()
