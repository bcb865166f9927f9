"""The speed suite: what a decision costs, the longest pauses, and the highest rate."""

from service.models.loading import Model
from simulator_client.bench.frame import Cases, Options
from simulator_client.bench.harness.servers import available_stores
from simulator_client.bench.speed import capacity, pairs, pauses
from simulator_client.bench.speed.workloads import Sizes, Workloads

PARTS = {
    "decision": pairs.decision,
    "http": pairs.http,
    "learner": pairs.learner,
    "batch": pairs.batch,
    "large pool": pairs.large_pool,
    "large workflows": pairs.large_workflows,
    "pauses": pauses.pauses,
    "rate": capacity.rate,
    "start-up": capacity.start_up,
}


def cases(options: Options) -> Cases:
    work = Workloads(Model.load(), Sizes(), available_stores(options.remark))
    return {name: part(work) for name, part in PARTS.items()}
