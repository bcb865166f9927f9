"""Which machines the actors may choose from. No weights can reach past these limits."""

import numpy as np

from service.core.forecast.table import MAX_SPEED_BANDS
from service.policies.arrays import Doubles, Ints
from service.policies.compiled import compiled
from service.policies.dispatch.costs import BAND, FREE_SHARE, SECONDS, WAIT, TaskFacts, TurnFacts

MOST_CANDIDATES = 2 * MAX_SPEED_BANDS


@compiled
def candidate_rows(task: TaskFacts, turn: TurnFacts, machines: Doubles, terms: Doubles) -> Ints:
    """Return the machines to score, with the rule's choice first.

    Each speed band offers its cheapest machine by the rule, and its first to finish, which among
    equals is the fullest. A task may start later than under the rule only if that finishes it
    sooner, or does not delay its workflow. A protected task may neither start nor finish later.
    """
    choice = 0
    for row in range(len(terms)):
        if terms[row, -1] < terms[choice, -1]:
            choice = row
    rules_wait = machines[WAIT, choice]
    rules_finish = rules_wait + machines[SECONDS, choice]
    latest_finish = max(rules_finish, turn.reserved_span - task.path_after)

    picks = np.full(MOST_CANDIDATES, -1)
    for row in range(len(terms)):
        wait, band = machines[WAIT, row], int(machines[BAND, row])
        finish = wait + machines[SECONDS, row]
        if turn.is_protected:
            is_allowed = wait <= rules_wait and finish <= rules_finish
        else:
            is_allowed = wait <= rules_wait or finish <= latest_finish
        if not is_allowed or finish == np.inf:
            continue
        cheapest, first = picks[2 * band], picks[2 * band + 1]
        if cheapest < 0 or terms[row, -1] < terms[cheapest, -1]:
            picks[2 * band] = row
        if first < 0 or (finish, machines[FREE_SHARE, row]) < (
            machines[WAIT, first] + machines[SECONDS, first],
            machines[FREE_SHARE, first],
        ):
            picks[2 * band + 1] = row

    rows, count = np.full(MOST_CANDIDATES, choice), 1
    for place in range(MOST_CANDIDATES):
        row = picks[place]
        if row >= 0 and row != choice and not (place % 2 and row == picks[place - 1]):
            rows[count] = row
            count += 1
    return rows[:count]
