import random
from dataclasses import replace

import pytest

from service.models.loading import load_policy
from service.simulation import engine
from service.simulation.in_process import InProcessScheduler, simulate
from service.simulation.scenario import Cancellation, MachineIncident
from simulator_client.files.machines import paper_machines
from simulator_client.workloads.distortions import with_noise, without_workloads
from support.builders import stream


class Watched(InProcessScheduler):
    """Before each request, it checks the pool and reads forecasts of other times."""

    luck = random.Random(0)

    def transaction(self):
        pool = self.pool
        if self.luck.random() < 0.2:
            pool.validate()
        for workflow in pool.running.values():
            pool.projected_finish(workflow, pool.now + self.luck.uniform(-100, 1000))
        return super().transaction()


@pytest.mark.parametrize("asking", ["single", "defer", "inline"])
def test_no_read_changes_a_later_decision(asking):
    plain = stream(6, pool=paper_machines(3, 2))
    middle = plain.arrivals[3]
    incidents = [
        MachineIncident(middle.time, "s32-1", "lost"),
        Cancellation(middle.time + 50, middle.workflow_id),
    ]
    scenario = without_workloads(with_noise(plain, 0.5, 1))
    scenario = replace(scenario, asking=asking, incidents=incidents, failure_rate=0.05)
    policy = load_policy("raise")
    assert engine.run(scenario, Watched(policy)) == simulate(scenario, policy)
