"""The features of each pair of task and machine. Each is free of units, and at least 0.

Paths are measured by a machine's speed. Load and prices are measured by its throughput, which with
one slot is the same, so one set of weights serves machines of any size.
"""

import numpy as np

from service.planning.evaluator import billed_seconds
from service.planning.partial_schedules import COST_GROWTH, FINISH, LEASE_GROWTH, START, Partials
from service.planning.problem import Problem
from service.planning.tfp_rl.pairs import Pairs
from service.planning.tfp_rl.preferences import Preferences
from service.policies.arrays import Doubles, Floats
from service.policies.compiled import compiled

FEATURE_VERSION = 1

# A row holds time's own features, those that both sub-agents read, and cost's own.
_OWN, _OF_THE_PAIR, STATE_SIZE = 6, 7, 11
INPUT_SIZE = _OWN + _OF_THE_PAIR + STATE_SIZE
_ROW_SIZE = INPUT_SIZE + _OWN
_STATE = _OWN + _OF_THE_PAIR
# The columns that describe the schedule, whatever the pair.
STATE_COLUMNS = slice(_STATE, INPUT_SIZE)

# One decision moves an objective by about a hundredth.
_STEP_SCALE = 100.0
_LARGEST = 1e3
# These features are taken relative to the best of the schedule's pairs.
_RELATIVE_COLUMNS = (0, 1, 2, 3, _OWN, _OWN + 1, _OWN + 2, _OWN + 3)


def log_scaled(raw: Doubles) -> Floats:
    """Return raw features as the networks read them. fmax and fmin also clear any NaN."""
    return np.log1p(np.fmin(np.fmax(raw, 0), _LARGEST).astype(np.float32))


def by_sub_agent(features: Floats) -> Floats:
    """Return the time sub-agent's inputs and the cost sub-agent's, in a new first axis."""
    return np.stack([features[..., :INPUT_SIZE], features[..., _OWN:]])


@compiled
def raw_features(
    problem: Problem,
    batch: Partials,
    pairs: Pairs,
    preferences: Preferences,
    projected: Doubles,
    work_left: Doubles,
) -> Doubles:
    """Return features by schedule, pair and column. `projected` is a lower bound on makespan."""
    raw = np.zeros((len(projected), pairs.counts.max(), _ROW_SIZE))
    speeds, prices, unit = problem.speed, problem.price_per_second, problem.billing_unit
    throughputs = problem.throughput
    top_speed, top_throughput, best_rate, all_work = 0.0, 0.0, np.inf, 0.0
    for machine in range(len(speeds)):
        top_speed = max(top_speed, speeds[machine])
        top_throughput = max(top_throughput, throughputs[machine])
        best_rate = min(best_rate, prices[machine] / throughputs[machine])
    for work in problem.work:
        all_work += work

    for row in range(len(raw)):
        weight, seconds = preferences.weight[row], preferences.seconds[row]
        money, left = preferences.money[row], work_left[row]
        per_second, per_money = _STEP_SCALE * weight / seconds, _STEP_SCALE * (1 - weight) / money
        fleet = capacity = fastest = booked = paid_work = 0.0
        for machine in range(len(speeds)):
            if batch.used[row, machine]:
                leased = batch.leased_seconds[row, machine]
                fleet += 1
                capacity += throughputs[machine]
                fastest = max(fastest, speeds[machine])
                booked += throughputs[machine] * batch.free[row, machine]
                paid_work += throughputs[machine] * (billed_seconds(leased, unit) - leased)
        lead = pairs.tasks[row, 0]
        path_left = problem.workload[lead] + problem.work_after[lead]

        for slot in range(pairs.counts[row]):
            task, machine = pairs.tasks[row, slot], pairs.machines[row, slot]
            offer, out = pairs.offers[row, slot], raw[row, slot]
            speed, price, work = speeds[machine], prices[machine], problem.work[task]
            throughput = throughputs[machine]
            is_new = 0.0 if batch.used[row, machine] else 1.0
            best_speed = max(fastest, speed)
            # Two guesses at the makespan on this fleet: by its load, and by the longest path.
            added = is_new * throughput
            by_load = (booked + left + added * offer[START]) / (capacity + added)
            by_path = offer[FINISH] + problem.work_after[task] / best_speed
            path_time = path_left / best_speed
            leased = batch.leased_seconds[row, machine] + offer[LEASE_GROWTH]
            spent = offer[COST_GROWTH] * per_money
            waste = (offer[LEASE_GROWTH] * price - work * best_rate) * per_money
            unpaid_work = max(0.0, left - paid_work - added * unit)

            # Time's own: finish, start, both guesses, the delay beyond them, and slowness.
            out[0] = offer[FINISH] * per_second
            out[1] = offer[START] * per_second
            out[2] = by_load * per_second
            out[3] = path_time * per_second
            out[4] = (by_path - max(projected[row], by_load)) * per_second
            out[5] = top_speed / speed - 1

            # Both read four myopic blends of time and cost, whether the machine is new, how much
            # less urgent the task is than the first, and the idle time left before it.
            out[_OWN] = out[0] + spent
            out[_OWN + 1] = out[0] + waste
            out[_OWN + 2] = out[2] + out[3] + spent + unpaid_work * best_rate * per_money
            out[_OWN + 3] = max(by_load, by_path, projected[row]) * per_second + spent
            out[_OWN + 4] = 2 * is_new
            out[_OWN + 5] = 20 * (1 - problem.upward_rank[task] / problem.upward_rank[lead])
            out[_OWN + 6] = (offer[START] - batch.free[row, machine]) * (1 - is_new) * per_second

            # The schedule's state. The constant factors bring each near 1.
            out[_STATE] = 3 * weight
            out[_STATE + 1] = 3 * left / all_work
            out[_STATE + 2] = projected[row] / seconds
            out[_STATE + 3] = (booked + left) / (capacity if fleet else top_throughput) / seconds
            out[_STATE + 4] = path_left / (fastest if fleet else top_speed) / seconds
            out[_STATE + 5] = batch.cost[row] / money
            out[_STATE + 6] = max(0.0, left - paid_work) * best_rate / money
            out[_STATE + 7] = min(unit / seconds, 10.0)
            out[_STATE + 8] = fleet / 4
            out[_STATE + 9] = pairs.ready_counts[row] / (fleet + 1) / 2
            out[_STATE + 10] = batch.makespan[row] / seconds

            # Cost's own: the bill's growth, rent above the best rate, the rate, paid time left
            # over, the task's least cost, and what this rate would add to the remaining work.
            out[INPUT_SIZE] = spent
            out[INPUT_SIZE + 1] = waste
            out[INPUT_SIZE + 2] = price / throughput / best_rate - 1
            out[INPUT_SIZE + 3] = (billed_seconds(leased, unit) - leased) * price * per_money
            out[INPUT_SIZE + 4] = work * best_rate * per_money
            out[INPUT_SIZE + 5] = (price / throughput - best_rate) * left * per_money * is_new

        for column in _RELATIVE_COLUMNS:
            least = np.inf
            for slot in range(pairs.counts[row]):
                least = min(least, raw[row, slot, column])
            for slot in range(pairs.counts[row]):
                raw[row, slot, column] -= least
    return raw
