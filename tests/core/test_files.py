import pytest

from service.core import events, files, transfers
from service.core.specs import Input, MachineSpec, TaskSpec
from support.learning_pool import LearningPool

GENOME = (Input(1000, id="genome"),)


@pytest.fixture(params=[16, 0], ids=["one by one", "as columns"])
def learner(request, monkeypatch):
    monkeypatch.setattr(transfers, "_MANY_COPIES", request.param)
    return LearningPool(*(MachineSpec(name, 1, 2, bandwidth=10) for name in ("m", "n")))


def fetch_seconds(learner, task=None, inputs=GENOME):
    task = task or learner.task("read", workload=5, inputs=inputs)
    pool, context = learner.pool, learner.context(task)
    seconds = context.transfer_seconds.tolist()
    one_by_one = [
        transfers.seconds_to(pool, context.workflow, task, m) for m in pool.fleet.machines
    ]
    assert seconds == pytest.approx(one_by_one)
    return seconds


def test_a_machine_fetches_a_named_file_once_for_all_workflows(learner):
    assert fetch_seconds(learner) == [100, 100]
    learner.run("read", 105, workload=5, inputs=GENOME)
    assert fetch_seconds(learner) == [0, 100]
    assert fetch_seconds(learner, inputs=(Input(1000), *GENOME, *GENOME)) == [100, 200]


def test_a_reader_beside_the_first_waits_for_the_rest_of_the_fetch(learner):
    learner.start(learner.task("read", workload=5, inputs=GENOME))
    learner.run("other", 30, "n")
    assert fetch_seconds(learner) == [70, 100]


def test_only_the_first_readers_time_has_the_fetch_taken_off(learner):
    learner.run("read", 400, inputs=GENOME)
    for _ in range(3):
        learner.run("read", 300, inputs=GENOME)
    assert learner.seconds("read", inputs=GENOME) == pytest.approx({"m": 300, "n": 400})


def test_a_fetch_that_was_cut_short_leaves_no_copy(learner):
    learner.fail(learner.task("read", workload=5, inputs=GENOME), "m")
    assert fetch_seconds(learner) == [100, 100]


def test_a_restart_loses_a_machines_copies(learner):
    learner.run("read", 105, workload=5, inputs=GENOME)
    learner.pool.apply(events.MachineChanged(200, "m", "restarted"))
    assert fetch_seconds(learner) == [100, 100]


def test_a_parents_file_is_its_workflows_own_and_is_new_once_written_again(learner):
    def written():
        readers = [
            TaskSpec(name, 5, parents=("write",), inputs=(Input(1000, "write", id="genome"),))
            for name in "ab"
        ]
        writer, first, second = learner.submit(TaskSpec("write", 1), *readers).tasks
        learner.start(writer)
        learner.finish(writer, 1)
        return writer, first, second

    writer, first, second = written()
    learner.start(first, "n")
    learner.finish(first, 105)
    assert fetch_seconds(learner, second) == [0, 0]
    assert (fetch_seconds(learner, written()[1]), fetch_seconds(learner)) == ([0, 100], [100, 100])
    learner.pool.apply(events.TaskStopped(learner.pool.now, *writer.key, "reset"))
    learner.start(writer)
    learner.finish(writer, 1)
    assert fetch_seconds(learner, second) == [0, 100]


def test_the_files_read_longest_ago_are_forgotten(learner, monkeypatch):
    monkeypatch.setattr(files, "MAX_COPIES", 3)
    for name in "abcad":
        learner.run("read", 105, workload=5, inputs=(Input(1000, id=name),))
    assert [name for _, name in learner.pool.files.copies] == ["c", "a", "d"]
