"""What `gain` works out from a record, against the simulation that made the record."""

import pytest
from msgspec import structs

from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.specs import MachineSpec, TaskSpec
from simulator_client.files.histories.edges import infer_parents
from simulator_client.files.histories.history import History, Run, TaskRecord
from simulator_client.files.histories.joining import joined
from simulator_client.gain.cluster import work_out_cluster
from simulator_client.gain.model import build_model
from simulator_client.gain.oversized import oversized_types
from simulator_client.gain.period import choose_period
from simulator_client.gain.prediction import replayed_flowtime
from simulator_client.gain.schedules import breakdown, recorded_schedule
from support.histories import GIB, nodes, pipeline, recorded


def model_of(history, most_tasks=10_000, machines=None):
    cluster = work_out_cluster(history, machines)
    return build_model(history, choose_period(history.runs, most_tasks), cluster)


def ancestors(parents):
    dag = Dag(TaskSpec(name, parents=each) for name, each in parents.items())
    found = {}
    for task in dag.order:
        found[task] = {*dag.parents[task]}.union(*(found[each] for each in dag.parents[task]))
    return {dag.specs[task].id: {dag.specs[n].id for n in each} for task, each in found.items()}


@pytest.mark.parametrize("seed", range(5))
def test_inferred_edges_give_each_task_its_true_ancestors(seed):
    dag = pipeline(12, seed)
    [run] = recorded([dag], nodes(2), handover=3, startup=2, with_edges=False).runs
    assert infer_parents(run)
    inferred = ancestors({task.id: task.parents for task in run.tasks})
    assert inferred == ancestors({spec.id: spec.parents for spec in dag.specs})


def test_without_tags_every_inferred_parent_ended_before_its_child_was_submitted():
    [run] = recorded([pipeline(12)], nodes(2), handover=3, with_edges=False).runs
    tasks = {task.id: structs.replace(task, tag=None) for task in run.tasks}
    infer_parents(Run("w", [*tasks.values()]))
    assert [task.id for task in tasks.values() if not task.parents] == ["index"]
    assert all(tasks[name].end <= task.submit for task in tasks.values() for name in task.parents)


def test_sizes_speeds_and_delays_are_recovered():
    speeds = {"n0": 1.0, "n1": 1.0, "n2": 0.4}
    dags = [pipeline(15, seed) for seed in range(3)]
    model = model_of(recorded(dags, nodes(3), 500, speeds, handover=4, startup=6))
    assert [structs.replace(m, speed=None) for m in model.cluster.machines] == nodes(3)
    assert [m.speed for m in model.cluster.machines] == pytest.approx([1, 1, 0.4], rel=0.1)
    assert model.delays == pytest.approx((4, 6), rel=0.15)
    assert replayed_flowtime(model) == pytest.approx(model.recorded, rel=0.1)
    assert sum(breakdown(model, recorded_schedule(model))) == pytest.approx(model.recorded)


def test_equal_machines_are_not_taken_for_unequal_ones():
    cluster = work_out_cluster(recorded([pipeline(30)], nodes(6)))
    assert {machine.speed for machine in cluster.machines} == {1}


def test_the_scheduler_is_told_no_run_time_and_no_speed():
    scenario = model_of(recorded([pipeline(3)], nodes(2))).scenario
    assert {machine.speed for machine in scenario.machines} == {None}
    assert {spec.workload for spec in scenario.arrivals[0].dag.specs} == {None}


def test_recorded_times_hold_on_given_machines_whatever_their_speeds_are_called():
    history = recorded([pipeline(6)], nodes(2))
    given = [structs.replace(machine, speed=16.0) for machine in nodes(2)]
    model = model_of(history, machines=given)
    assert replayed_flowtime(model) == pytest.approx(model.recorded, rel=0.02)
    with pytest.raises(InvalidInputError, match="no machine fits the task 'align s0'"):
        model_of(
            history, machines=[MachineSpec("small", slots=2, resources=(("memory", 8 * GIB),))]
        )


@pytest.mark.parametrize("host", [lambda task: None, lambda task: f"pod of {task.id}"])
def test_without_lasting_hosts_the_cluster_is_one_machine_of_the_peak_size(host):
    history = recorded([pipeline(12)], nodes(2))
    for task in history.runs[0].tasks:
        task.machine = host(task)
    assert [machine.slots for machine in work_out_cluster(history).machines] == [8]


def test_a_task_keeps_to_its_partition():
    jobs = [TaskRecord(f"{n}", "job", 0.0, 10.0 * n, 10.0 * n + 10, machine="a") for n in range(4)]
    jobs = [structs.replace(job, labels=("cpu",), parents=()) for job in jobs]
    other = TaskRecord("g", "job", 0.0, 0.0, 1.0, machine="b", labels=("gpu",), parents=())
    model = model_of(History("test", [Run("array", [*jobs, other])], "batch"))
    assert replayed_flowtime(model) == model.recorded == 40


def test_a_retry_follows_its_failed_attempt_and_its_children_follow_the_retry():
    attempts = [
        TaskRecord("a", "t", 0.0, 0.0, 5.0, failed=True, cores=1, parents=()),
        TaskRecord("a", "t", 5.0, 5.0, 25.0, cores=1, parents=()),
        TaskRecord("b", "t", 25.0, 25.0, 26.0, cores=4, parents=("a",)),
    ]
    assert replayed_flowtime(model_of(History("test", [Run("w", attempts)]))) == pytest.approx(26)


def test_a_period_of_a_long_history_starts_with_the_queue_that_it_had():
    # The cluster is overloaded, so each workflow's time is mostly the queue before it.
    history = recorded([pipeline(3, seed) for seed in range(40)], nodes(2), gap=150)
    model = model_of(history, most_tasks=110)
    assert len(model.period.tasks) == 110
    assert not model.period.workflows[0].is_measured
    assert replayed_flowtime(model) == pytest.approx(model.recorded, rel=0.1)
    assert any("Only 110 of the 440 tasks" in each for each in model.assumptions)


def test_a_workflow_that_is_longer_than_the_period_is_cut():
    model = model_of(recorded([pipeline(30)], nodes(2)), most_tasks=50)
    assert len(model.period.tasks) == 50
    assert replayed_flowtime(model) == pytest.approx(model.recorded, rel=0.05)


def test_types_that_ask_for_far_too_much_are_found():
    def task(name, used_cores, used_memory, failed=False):
        asked = {"cores": 8, "memory": 32 * GIB, "runtime": 10.0, "failed": failed}
        return TaskRecord(name, name, used_cores=used_cores, used_memory=used_memory, **asked)

    tasks = [
        task("idle", 0.9, GIB),
        task("idle", 1.5, 3 * GIB),
        task("full", 7.5, 20 * GIB),
        task("killed once", 7.5, GIB, failed=True),
        task("unmeasured", None, None),
    ]
    [found] = oversized_types(History("test", [Run("w", tasks)]))
    assert (found.type, found.cores, found.memory) == (
        "idle",
        (8, 1.5, 2),
        (32 * GIB, 3 * GIB, 5 * GIB),
    )


def test_given_speeds_explain_the_scatter_of_a_record_without_hosts():
    speeds = {"n0": 4.0, "n1": 1.0, "n2": 0.5}
    bag = Dag(TaskSpec(f"t{n}", 100.0, "step") for n in range(200))
    history = recorded([bag], nodes(3, slots=1), speeds=speeds)
    for task in history.runs[0].tasks:
        task.machine = task.submit = None
    given = [structs.replace(each, speed=speeds[each.id]) for each in nodes(3, slots=1)]
    [arrival] = model_of(history, machines=given).scenario.arrivals
    assert arrival.true_dag.workloads == pytest.approx([100] * 200, rel=0.25)


def test_a_job_with_only_a_runtime_started_that_long_before_its_end():
    jobs = [TaskRecord(f"{n}", "t", 0.0, None, 3.0 + n, n, parents=()) for n in (1.0, 2.0, 9.0)]
    model = model_of(joined([History("test", [Run("w", jobs)])]))
    assert (model.cluster.machines[0].slots, model.delays.startup) == (3, 3)
    assert replayed_flowtime(model) == pytest.approx(model.recorded)


def test_the_notes_of_several_files_add_up():
    run = Run("w", [TaskRecord("a", "t", runtime=1.0)])
    notes = ["1 job left out", "1,200 jobs left out", "1 job left out", "no cpus", "no cpus"]
    histories = [History("test", [run], notes=[note]) for note in notes]
    assert joined(histories).notes == ["1,202 jobs left out", "no cpus"]


@pytest.mark.parametrize(
    ("name", "owners", "ratio"), [("wrap", "aa", 3), ("align", "ab", 3), ("align", "aa", 15)]
)
def test_unlike_jobs_of_one_name_do_not_make_a_host_seem_fast(name, owners, ratio):
    runs = []
    for number in range(40):
        host, is_short = f"n{number % 4}", number % 4 == 3
        seconds = (100 + number) * (1 if is_short else ratio)
        job = TaskRecord("j", name, None, 5000.0 * number, 5000.0 * number + seconds, machine=host)
        runs.append(Run(str(number), [job], owner=owners[is_short]))
    assert {machine.speed for machine in work_out_cluster(History("t", runs)).machines} == {1}


def test_memory_that_a_listed_machine_leaves_out_is_no_limit():
    tasks = [TaskRecord(f"{n}", "t", runtime=10.0, machine="m", memory=GIB) for n in range(4)]
    history = History("test", [Run("w", tasks)], machines=[MachineSpec("m", slots=4)])
    assert replayed_flowtime(model_of(history)) == pytest.approx(10)


def test_given_machines_keep_the_partitions_of_the_record():
    tasks = [TaskRecord(host, "t", 0.0, 0.0, 1.0, machine=host, labels=(host,)) for host in "ab"]
    cluster = work_out_cluster(History("t", [Run("w", tasks)]), [*map(MachineSpec, "abc")])
    assert [machine.labels for machine in cluster.machines] == [("a",), ("b",), ()]


def test_a_local_executors_turns_are_not_taken_for_dependencies():
    bag = Dag(TaskSpec(f"t{n}", 100.0 + 7 * n, "step") for n in range(9))
    [run] = recorded([bag], nodes(1, slots=2), with_edges=False).runs
    for task in run.tasks:
        task.submit = task.start
    assert infer_parents(run) == 0


def test_inferred_edges_grow_linearly():
    def edges(count):
        first = [TaskRecord(f"map {n}", "map", 0.0, 0.0, 9.0 + n / count) for n in range(count)]
        second = [TaskRecord(f"{n}th", f"{n}th", 11.0, 11.0, 20.0) for n in range(count)]
        return infer_parents(Run("w", first + second))

    assert edges(1000) <= 11 * edges(100)


def test_a_killed_tasks_use_of_cores_is_not_believed():
    killed = TaskRecord("a", "t", runtime=9.0, failed=True, cores=32, used_cores=0.01)
    assert oversized_types(History("test", [Run("w", [killed])])) == []
