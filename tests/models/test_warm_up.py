"""No request may wait for a kernel to be compiled or loaded."""

import subprocess
import sys

_PROGRAM = """
import gc
from dataclasses import replace

from service.models.loading import Model, warm_up
from service.simulation.in_process import simulate
from simulator_client.workloads.shared_nodes import shared_nodes


def signatures():
    kernels = [each for each in gc.get_objects() if type(each).__name__ == "CPUDispatcher"]
    return {(each.__name__, signature) for each in kernels for signature in each.signatures}


model = Model.load()
warm_up(model.ensemble())
warm = signatures()
for policy in (model.ensemble(), model.ensemble(record=True).for_warm_up()):
    for asking in ("dispatch", "single", "defer"):
        simulate(replace(shared_nodes(1000, 3.0, runs=3), asking=asking), policy)
print(sorted(name for name, _ in signatures() - warm), len(warm) > 10)
"""


def test_the_warm_up_covers_ties_and_transitions():
    assert subprocess.check_output([sys.executable, "-c", _PROGRAM], text=True) == "[] True\n"
