"""Requests and commands of the first release give the plans that they gave there.

The digests were recorded by running these tests' inputs on that release. They never change.
"""

import hashlib

import pytest

from support.plan_checks import random_body
from support.planning import plan

REQUESTS = {
    "moheft": ({"max_evaluations": 600, "max_plans": 3, "deadline": 1500}, "f226e043b2419253"),
    "local-search": ({"max_evaluations": 600, "max_plans": 5}, "b502a202bd1a4615"),
    "ecmsmoo": ({"max_evaluations": 200, "max_plans": 2, "budget": 4}, "47d1d74674966772"),
    "tfp-rl": ({"max_evaluations": 8}, "a2e4959ec9c4e948"),
    "rl-np": ({"max_evaluations": 8, "max_plans": 1}, "1182b90143becb42"),
}
COMMAND = "plan sipht:30 --billing-unit 60 --max-evaluations 500 --time-limit 60 --json"
COMMAND_DIGEST = "ec8012661745ef31"


def digest(answer):
    """Times and costs count to six figures, since their last bits may differ by processor."""
    plans = [
        (
            f"{each['makespan']:.6g} {each['cost']:.6g} {each['method']}",
            [f"{a['task_id']} {a['machine_id']} {a['start']:.6g}" for a in each["assignments"]],
        )
        for each in answer["plans"]
    ]
    index = answer["choice"] and answer["choice"]["index"]
    machines = [sorted(each) for each in answer.get("machines", [])]
    return hashlib.sha256(repr((plans, index, machines)).encode()).hexdigest()[:16]


@pytest.mark.parametrize("method", REQUESTS)
def test_a_released_request_gives_the_same_plans(method):
    options, recorded = REQUESTS[method]
    assert digest(plan(random_body(1, 20, 6), methods=[method], **options)) == recorded


def test_a_released_command_gives_the_same_plans(run_in_process):
    assert digest(run_in_process(*COMMAND.split())) == COMMAND_DIGEST
