"""The faults that a soak injects. Each returns once its cause is over."""

from collections.abc import Callable
from contextlib import suppress
from random import Random

import psutil

from raise_client import UnavailableError
from simulator_client.bench.operations.soak.cluster import Cluster
from simulator_client.bench.operations.soak.deployment import Deployment
from simulator_client.bench.operations.soak.waiting import Waiter
from simulator_client.bench.operations.soak.workload import NODES

Fault = Callable[[], None]


class Faults:
    """Has two groups of faults, which are injected independently and so can overlap."""

    def __init__(
        self,
        deployment: Deployment,
        cluster: Cluster,
        waiter: Waiter,
        longest_absence: float,
        random: Random,
    ) -> None:
        self._deployment, self._cluster, self._waiter = deployment, cluster, waiter
        self._longest_absence, self._random = longest_absence, random
        self.of_the_service: dict[str, Fault] = {
            "kill -9 of the learner": self._kill_learner,
            "kill -9 of the server": self._kill_server,
        }
        if deployment.redis:
            self.of_the_service["Redis failover"] = deployment.redis.fail_over
        self.of_the_cluster: dict[str, Fault] = {
            "engine restart": self._restart_engine,
            "node lost and back": self._lose_node,
        }

    def wait_for_recovery(self) -> None:
        """Wait until every engine has started tasks from a call that it made after now."""
        # The first answer may have come already, and the second may be on its way.
        goals = {engine: engine.answers_with_starts + 3 for engine in self._cluster.engines}
        self._waiter.until(
            lambda: all(engine.answers_with_starts >= goal for engine, goal in goals.items()),
            "every engine to start tasks again",
        )

    def _kill_learner(self) -> None:
        for learner in self._waiter.until(self._deployment.learners, "a learner to kill"):
            with suppress(psutil.NoSuchProcess):
                learner.kill()

    def _kill_server(self) -> None:
        servers = self._deployment.servers
        owner, *_ = self._waiter.until(
            lambda: [each for each in servers if each.has_a_pool()], "the pool's owner"
        )
        owner.kill()
        if len(servers) > 1:
            self.wait_for_recovery()  # The other must take over without it.
        owner.start()

    def _restart_engine(self) -> None:
        engine = self._random.choice(self._cluster.engines)
        self._cluster.stop_engine(engine)
        self._stay_away()
        self._cluster.start_engine(engine)

    def _lose_node(self) -> None:
        node = self._random.choice([*NODES.values()])
        self._cluster.lose_node(node.id)
        self._until_answered(lambda: self._cluster.report_lost(node.id))
        self._stay_away()
        # An order from before the loss must not reach the node once it is back.
        self.wait_for_recovery()
        self._until_answered(lambda: self._cluster.bring_back(node.id))

    def _stay_away(self) -> None:
        self._waiter.sleep(self._longest_absence * self._random.random() ** 3)

    def _until_answered(self, call: Callable[[], None]) -> None:
        def is_answered() -> bool:
            with suppress(UnavailableError):
                call()
                return True
            return False

        self._waiter.until(is_answered, "an answer to the operator")
