"""A journaled pool that a test feeds, for the learner to work on."""

from dataclasses import replace

from service.models.loading import Model
from service.simulation import engine
from service.simulation.in_process import InProcessScheduler
from service.storage.journaled_pool import JournaledPool

# Small enough for a round and a verdict to take about a second.
QUICK_LEARNING = (
    "update.window=100",
    "replay.windows=1",
    "replay.generations=1",
    "gate.fewest_workflows=4",
    "gate.stream_decisions=60",
    "gate.most_streams=6",
)


class FedPool(InProcessScheduler):
    def __init__(self, store, name="p", policy=None):
        super().__init__(policy or Model.load().ensemble(record=True))
        self._journal = JournaledPool(name, store)
        self.pool = self._journal.current()

    def transaction(self):
        return self._journal.transaction()

    def feed(self, scenario):
        """After whatever it has run before."""
        start = self.pool.now
        arrivals = [
            a._replace(time=start + a.time, workflow_id=f"{a.workflow_id}@{start}")
            for a in scenario.arrivals
        ]
        return engine.run(replace(scenario, arrivals=arrivals), self)
