import numpy as np

from service.core.dag import Dag
from service.core.specs import MachineSpec, TaskSpec
from service.learning.offline.teacher_search import features_under, with_one_slot_tasks
from service.policies.baselines.teacher import Rates, TeacherWeights
from service.policies.features.candidate_features import NAMES
from service.simulation.scenario import Arrival, Scenario


def test_the_teacher_sees_wide_tasks_as_narrow_ones_at_the_same_load():
    memory = (("memory", 1e9),)
    dag = Dag([TaskSpec("a", 50, slots=7, resources=memory), TaskSpec("b", 50)])
    machines = [MachineSpec("m", 1, 8, resources=memory)]
    wide = Scenario(machines, [Arrival(40.0 * n, str(n), dag) for n in range(30)])

    narrow = with_one_slot_tasks(wide)
    assert {(spec.slots, spec.resources) for spec in narrow.arrivals[0].dag.specs} == {(1, ())}
    assert [arrival.time for arrival in narrow.arrivals[:3]] == [0, 10, 20]
    assert with_one_slot_tasks(narrow) is narrow

    rates = Rates.untrained(np.zeros((1, len(NAMES)), np.float32), np.random.default_rng(0))
    teacher = TeacherWeights(rates, rates)
    assert (features_under(teacher, wide) == features_under(teacher, narrow)).all()
