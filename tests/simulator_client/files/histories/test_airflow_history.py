from itertools import permutations

import pytest
from airflow_documents import T0, dag_run, date, instance, page, tasks

from service.core.errors import InvalidInputError
from simulator_client.files.histories import history as limits
from simulator_client.files.histories.airflow import AirflowRecords, is_airflow


def read(*documents):
    records = AirflowRecords()
    for document in documents:
        assert is_airflow(document)
        records.add(document)
    return records.finish()


def parents(run):
    return {task.id: task.parents and {*task.parents} for task in run.tasks}


def test_answers_join_in_any_order_and_repeats_are_dropped():
    last = instance("a", 20, 30, queued=18, try_number=2, pool_slots=2)
    documents = [
        page(last, instance("b", 31, 40, hostname="w2")),
        page(instance("a", 5, 8, "failed", pool_slots=2), last),
        {"dag_runs": [dag_run(1)]},
        tasks({"a": "b", "b": ""}),
    ]
    history = read(*documents)
    (run,) = history.runs
    assert (run.id, run.arrival, run.owner) == ("etl/r1", T0 + 1, "ops")
    assert [
        (t.type, t.submit - T0, t.seconds, t.failed, t.machine, t.cores) for t in run.tasks
    ] == [
        ("etl.a", 5, 3, True, "w1", 2),
        ("etl.a", 18, 10, False, "w1", 2),
        ("etl.b", 31, 9, False, "w2", 1),
    ]
    assert parents(run) == {"a": (), "b": {"a"}}
    assert all(read(*order, *order) == history for order in permutations(documents))


def test_edges_pass_through_tasks_that_never_ran():
    history = read(
        page(
            instance("a", 0, 5),
            instance("empty", 6, 6, operator="EmptyOperator", hostname=""),
            instance("skipped", 6, 6, "skipped"),
            instance("bad", 0, 3, "failed"),
            instance("never", 4, 4, "upstream_failed"),
            instance("z", 7, 9),
            instance("late", 9, None, "running"),
        ),
        tasks(
            {"a": "empty", "empty": "skipped", "skipped": "z", "bad": "never", "never": "z"}
            | {"z": "late", "late": ""}
        ),
    )
    assert parents(history.runs[0]) == {"a": (), "bad": (), "z": {"a", "bad"}}
    assert [note.split(" (")[0] for note in history.notes] == [
        "3 tasks that never ran",
        "1 task that had not ended left out",
    ]


def test_a_mapped_group_pairs_its_instances_and_a_mapped_task_waits_for_all():
    steps = ["g.a", "g.b", "each"]
    rows = [
        instance(name, 10 * step, 10 * step + 5, map_index=index)
        for step, name in enumerate(steps)
        for index in (0, 1)
    ]
    definition = tasks({"g.a": "g.b", "g.b": "each", "each": ""}, mapped=["each"])
    (run,) = read(rows, definition).runs
    assert parents(run)["g.b[1]"] == {"g.a[1]"}
    assert parents(run)["each[0]"] == {"g.b[0]", "g.b[1]"}
    assert {task.type for task in run.tasks} == {f"etl.{name}" for name in steps}


def test_a_parent_that_a_task_did_not_wait_for_is_dropped():
    rows = page(instance("fast", 0, 5), instance("slow", 0, 50), instance("any", 6, 9))
    (run,) = read(rows, tasks({"fast": "any", "slow": "any", "any": ""})).runs
    assert parents(run)["any"] == {"fast"}


def test_a_tasks_answer_is_used_only_for_the_dag_that_it_clearly_fits():
    rows = [instance("a", 0, 1), instance("b", 2, 3)]
    other = [row | {"dag_id": "other"} for row in (*rows, instance("c", 4, 5))]
    etl, wider = read(rows, other, tasks({"a": "b", "b": "c", "c": ""})).runs
    assert (parents(etl)["b"], parents(wider)["b"]) == (None, {"a"})
    chain, apart = tasks({"a": "b", "b": ""}), tasks({"a": "", "b": ""})
    assert parents(read(rows).runs[0])["b"] is None
    assert "without edges" in read(rows, chain, apart).notes[0]
    assert parents(read(rows, chain | {"dag_id": "etl"}, apart).runs[0])["b"] == {"a"}


def test_a_deferred_task_counts_from_when_it_was_queued_again():
    history = read(page(instance("sensor", 0, 3605, queued=3600)))
    assert history.runs[0].tasks[0].seconds == 5
    assert "deferral" in history.notes[0]


def test_a_cleared_run_is_two_runs():
    rows = [instance("a", 1, 5), instance("b", 6, 9), instance("b", 901, 905, try_number=2)]
    first, again = read(rows, [dag_run(900)], tasks({"a": "b", "b": ""})).runs
    assert (parents(first), first.arrival) == ({"a": (), "b": {"a"}}, None)
    assert (parents(again), again.arrival) == ({"b": ()}, T0 + 900)


def test_needs_and_queues_are_those_that_the_executor_sends():
    config = "{'raise': {'size': 7, 'slots': 3, 'resources': {'memory': '1 GiB', 'gpu': 1}}}"
    plain = instance("a", 0, 1, executor_config="{'raise': <object>}")
    special = instance("b", 2, 3, queue="gpu", executor_config=config)
    assert read([plain]).runs[0].tasks[0].labels == ()
    a, b = read([plain, special]).runs[0].tasks
    assert (a.labels, a.size, b.labels) == (("queue:default",), None, ("queue:gpu",))
    assert (b.size, b.cores, b.memory, b.gpus) == (7, 3, 2**30, 1)


def test_pods_are_not_machines():
    history = read([instance(f"t{n}", n, n + 1, hostname=f"pod-{n}") for n in range(20)])
    assert history.placer == "kubernetes"
    assert {task.machine for task in history.runs[0].tasks} == {None}


def test_old_answers_without_run_ids_and_lists_of_pages_are_read():
    old = {"dag_id": "etl", "task_id": "a", "execution_date": date(0), "state": "success"}
    old |= {"start_date": date(1), "end_date": date(4), "map_index": ""}
    (run,) = read([page(old), page(old | {"task_id": "b"})]).runs
    assert [(task.id, task.seconds) for task in run.tasks] == [("a", 3), ("b", 3)]


@pytest.mark.parametrize("document", [None, [], [1], {}, {"id": "w", "tasks": [{"id": "a"}]}])
def test_other_documents_are_not_airflows(document):
    assert not is_airflow(document)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (page(instance("a", 0, 1, end_date="noon")), r"task_instances\[0\]: end_date is 'noon'"),
        (page(instance("a", pool_slots="many")), r"task_instances\[0\].pool_slots: expected"),
        (page(instance("a", dag_run_id=None)), "dag_run_id is missing"),
        ({"task_instances": None}, "task_instances: expected 'array'"),
        (tasks({"a": "b", "b": "a"}), "cycle"),
        ({"dag_runs": [dag_run(0)]}, "no task instances"),
        (page(instance("a", state="queued")), "no task instance that ran"),
        ([instance(name, 0, 1) for name in "abc"], "the limit"),
    ],
)
def test_bad_answers_are_refused(document, message, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ATTEMPTS", 2)
    with pytest.raises(InvalidInputError, match=message):
        read(document)
