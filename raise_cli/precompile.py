"""Fills Numba's cache with the kernels of every policy and every planning method.

The Docker image runs it when it is built: `python -m raise_cli.precompile`.
"""

from service.models.loading import load_policy, warm_up
from service.planning.planner import Planner
from service.planning.request import METHOD_NAMES
from service.settings import POLICY_NAMES

if __name__ == "__main__":
    for name in POLICY_NAMES:
        warm_up(load_policy(name))
    Planner().prepare(METHOD_NAMES)
