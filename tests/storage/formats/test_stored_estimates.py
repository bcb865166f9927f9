import shutil
from contextlib import closing
from pathlib import Path

import pytest

from service.core import events
from service.core.dag import Dag
from service.core.specs import MachineSpec, TaskSpec
from service.core.workflow import Workflow
from service.storage.formats.journal import decode_entry, encode_entry
from service.storage.formats.versions import format_needed
from service.storage.opening import open_store
from service.storage.recovery import Recovery
from support.format_fixtures import POOL
from support.learning_pool import LearningPool


def test_a_large_submissions_estimates_by_size_come_back_from_the_journal():
    learner = LearningPool()
    for size in (1, 2, 4, 8) * 3:
        learner.run("align", 30 * size, size=size)
    frozen = learner.pool.estimates.freeze_workloads()
    plain = events.WorkflowSubmitted(0.0, "w", Dag([TaskSpec("t")]), estimates=frozen)
    assert format_needed([plain]) == 3
    spec = TaskSpec("t", type="align", size=50)
    event = events.WorkflowSubmitted(0.0, "w", Dag([spec]), estimates=frozen)
    [stored] = decode_entry(encode_entry([event]))
    built = Workflow.of(stored, LearningPool().pool.estimates)
    assert built.total_work == learner.submit(spec).total_work == pytest.approx(1500, rel=0.3)


def test_the_first_releases_estimates_are_where_learning_goes_on_from(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/sqlite", tmp_path / "d")
    learner = LearningPool()
    with closing(open_store(folder, None)) as store:
        recovery = Recovery(store, POOL)
        recovery.catch_up()
    learner.pool = recovery.pool
    learner.declare(MachineSpec("new", 4))
    assert learner.seconds("y")["new"] == pytest.approx(4)
    for size in (1, 10) * 10:
        learner.run("y", 4 * size, "new", size=size)
    assert learner.seconds("y", size=10)["new"] == pytest.approx(40, rel=0.3)


def test_a_size_that_comes_with_an_offer_needs_format_3():
    sized, plain = (events.TaskRevised(1.0, "w", "a", ("m",), size=size) for size in (5.0, None))
    assert (format_needed([sized]), format_needed([plain])) == (3, 1)
    stored = b'[{"type":"task_revised","time":1.0,"workflow_id":"w","task_id":"a","size":5.0}]'
    assert decode_entry(stored) == [events.TaskRevised(1.0, "w", "a", size=5.0)]
