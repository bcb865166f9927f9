"""The parts of the Airflow executor that need no Airflow."""

import json
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from uuid import uuid4

import pytest

from raise_client import ConfigurationError
from raise_client._engines.airflow_attempts import Attempt
from raise_client._engines.airflow_dags import Dag, DagRun, Instance, InstanceKey, Operator
from raise_client._engines.airflow_runs import Run, workflow_id
from raise_client._engines.airflow_settings import Needs, Options
from raise_client._engines.airflow_sleep import IdleSleep
from raise_client._engines.airflow_workers import WorkerWatch
from raise_client.adapters import Session, Settings
from support.processes import wait_for

URL = "http://127.0.0.1:1"
DIAMOND = {"a": (), "b": ("a",), "c": ("a",), "d": ("b", "c")}


@pytest.mark.parametrize(
    ("rule", "default_totals"),
    [("downstream", (4, 2, 2, 1)), ("upstream", (1, 2, 2, 4)), (None, (1, 1, 1, 1))],
)
def test_only_the_part_of_a_weight_that_users_set_is_a_priority(rule, default_totals):
    dag = Dag({name: Operator(parents, weight_rule=rule) for name, parents in DIAMOND.items()})
    for name, total in zip(DIAMOND, default_totals, strict=True):
        assert [dag.priority(name, total + extra) for extra in (0, 9, -1)] == [0, 9, -1]


def test_the_owner_is_that_of_most_tasks_whatever_their_order():
    def owner(*names):
        return Dag({str(n): Operator(owner=name) for n, name in enumerate(names)}).owner

    assert owner("ops", "vision", "vision") == "vision"
    assert owner("ops", "vision") == owner("vision", "ops")


def test_mapped_instances_have_their_own_edges_where_the_dag_fixes_them():
    mapped = {"is_mapped": True, "instances": 2, "mapped_group": "g"}
    dag = Dag({"a": Operator(**mapped), "b": Operator(("a",), **mapped), "join": Operator(("b",))})
    assert dag.parents("b", 1) == [("a", 1)]
    assert dag.parents("join", 0) == [("b", 0), ("b", 1)]
    assert dag.parents("added in a later version", 0) == []


def test_needs_take_units_and_leave_other_executors_settings_alone():
    given = {"slots": 2, "resources": {"memory": "2 GiB", "gpu": 1, "licence": 0.5}}
    needs = Needs.of({"raise": given, "pod_override": object()})
    assert needs.resources.amounts == {"memory": 2**31, "gpu": 1, "licence": 0.5}
    assert Needs.of({"raise": {"resources": {"memory": 32e9}}}).resources.memory == 32e9
    assert needs.are_special
    assert not Needs.of({"raise": {"workload": 60}}).are_special
    assert not Needs.of(None).are_special


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("big", "its value: Input should be a valid dictionary"),
        ({"memory": 1}, "memory: there is no such setting"),
        ({"slots": 0}, "slots: Input should be greater than or equal to 1"),
        ({"labels": "ssd"}, "labels: Input should be"),
        ({"workload": float("nan")}, "workload: Input should be"),
        ({"resources": {"gpu": 0.5}}, "resources.gpu: Input should be a valid integer"),
        ({"resources": {"memory": "lots"}}, "resources.memory: could not"),
        ({"resources": {"memory": -1}}, "resources.memory: "),
        ({"resources": {"licence": "one"}}, "resources.licence: Input should be a valid number"),
        ({"resources": {"slots": 2}}, "slots are not a resource"),
    ],
)
def test_a_wrong_need_is_named(given, message):
    with pytest.raises(ConfigurationError, match=message):
        Needs.of({"raise": given})


def test_a_worker_has_the_traits_of_the_first_pattern_that_matches():
    workers = {"gpu*": {"kind": "a100", "resources": {"gpu": 4}}, "*": {"labels": ["ssd"]}}
    options = Options.of({"url": URL, "workers": json.dumps(workers), "pool": ""})
    gpu, other = (options.machine(name, 8, frozenset({"default"})) for name in ("gpu1", "cpu1"))
    assert (gpu["kind"], gpu["resources"], gpu["labels"]) == ("a100", {"gpu": 4}, ["queue:default"])
    assert (other["resources"], other["labels"]) == ({}, ["queue:default", "ssd"])
    assert options.session_settings().pool == "airflow"


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"url": ""}, "url: Field required"),
        ({"url": "scheduler"}, "http"),
        ({"url": URL, "pol": "a"}, "pol: there is no such setting"),
        ({"url": URL, "timeout": "0"}, "timeout: Input should be greater"),
        ({"url": URL, "workers": "{gpu"}, "workers: Invalid JSON"),
        ({"url": URL, "workers": '{"a": {"gpu": 1}}'}, "workers.a.gpu: there is no such setting"),
    ],
)
def test_a_wrong_option_is_named(section, message):
    with pytest.raises(ConfigurationError, match=message):
        Options.of(section)


class Control:
    """Celery's remote control, over workers that a test changes."""

    def __init__(self, **queues):
        self.queues = {f"celery@{name}": {*its} for name, its in queues.items()}
        self.silent, self.deaf = set(), set()

    def inspect(self, connection):
        return self

    def add_consumer(self, queue, destination, connection):
        for node in {*destination} - self.deaf:
            self.queues[node].add(queue)

    def active_queues(self):
        answering = self.queues.keys() - self.silent
        return {node: [{"name": name} for name in self.queues[node]] for node in answering} or None

    def stats(self):
        return {node: {"pool": {"max-concurrency": 2}} for node in self.queues}


def surveyor(control):
    watch = WorkerWatch(SimpleNamespace(control=control), interval=1)
    return lambda: watch.survey(None).workers


def test_a_worker_is_lost_only_after_several_missed_replies_in_a_row():
    control = Control(a=["default"])
    survey = surveyor(control)
    for _ in range(2):
        control.silent = set()
        assert survey()["a"][:3] == ("raise.a", {"default"}, 2)
        control.silent = {"celery@a"}
        assert all("a" in survey() for _ in range(3))
    assert not survey()


def test_a_worker_that_has_lost_its_own_queue_has_restarted_and_one_without_is_left_out():
    control = Control(a=["default"], b=["default"])
    control.deaf = {"celery@b"}
    survey = surveyor(control)
    assert {name: worker.restarts for name, worker in survey().items()} == {"a": 0}
    control.queues["celery@a"] = {"default"}
    assert [survey()["a"].restarts for _ in range(2)] == [1, 1]


def dag_run():
    return DagRun("etl", "manual", "running", datetime.now(UTC) - timedelta(hours=2), None)


def instance(task_id="a", map_index=-1):
    return Instance("etl", task_id, "manual", map_index, uuid4(), "queued", 1, 1, 7, *[None] * 3)


@pytest.fixture
def session(service, pool):
    with Session(Settings(service.url, pool=pool, engine="airflow", owns_machines=True)) as session:
        session.set_machine({"id": "w", "labels": ["queue:default"]})
        yield session


def start_attempt(session):
    run, row = Run(session, dag_run(), Dag({"a": Operator()}), None), instance()
    run.declare([row.key])
    session.offer(run.tasks[row.key])
    (order,) = wait_for(session.take_orders, "the order")
    return Attempt(run, order.task, None, row, released_at=time.time() - 60), row


@pytest.mark.parametrize(
    ("changes", "has_failed"),
    [
        ({"state": "failed"}, True),
        ({"state": "running"}, True),
        ({"state": "up_for_retry", "id": uuid4()}, True),
        ({"state": "queued", "id": uuid4(), "try_number": 2}, True),
        ({"state": "deferred"}, False),
        ({"state": "up_for_reschedule"}, False),
        ({"state": "restarting", "id": uuid4()}, False),
        ({"state": "queued", "id": uuid4(), "try_number": 2, "max_tries": 2}, False),
    ],
)
def test_a_failure_counts_against_the_worker_and_a_wait_or_a_clear_does_not(
    session, changes, has_failed
):
    attempt, row = start_attempt(session)
    attempt.report_end(session, row._replace(**changes))
    assert (attempt.task.status, bool(attempt.task.failed_on)) == ("pending", has_failed)


@pytest.mark.parametrize(("duration", "learned"), [(20.0, 20.0), (3600.0, 30.0)])
def test_the_service_learns_the_time_on_the_worker_and_not_a_deferral(
    session, api, duration, learned
):
    attempt, row = start_attempt(session)
    end = datetime.fromtimestamp(attempt.released_at + 30, UTC)
    attempt.report_end(session, row._replace(state="success", duration=duration, end_date=end))
    (estimate,) = wait_for(
        lambda: [each for each in api.status()["estimates"] if each["observations"]], "an estimate"
    )
    assert (estimate["type"], estimate["workload"]) == ("etl.a", pytest.approx(learned, rel=0.05))


def test_the_first_instance_of_a_mapped_task_keeps_its_childrens_edges(session):
    dag = Dag({"a": Operator(is_mapped=True), "b": Operator(("a",))})
    run = Run(session, dag_run(), dag, None)
    unexpanded, child = instance().key, instance("b").key
    run.declare([unexpanded, child])
    expanded = [InstanceKey("etl", "a", "manual", index) for index in range(2)]
    run.declare(expanded)
    run.follow(unexpanded, None)
    assert {task.id: task.status for task in run.workflow.tasks.values()} == dict.fromkeys(
        ["a[0]", "a[1]", "b"], "pending"
    )
    assert run.unfinished_parents(child) == expanded[:1]


def test_a_run_keeps_its_id_until_it_starts_again():
    row = dag_run()
    assert workflow_id(row) == workflow_id(row._replace(state="failed"))
    assert workflow_id(row) != workflow_id(row._replace(start_date=datetime.now(UTC)))


def test_the_idle_sleep_ends_at_a_tasks_end_or_when_it_is_woken():
    ends = [False, False, True]
    idle = IdleSleep(lambda: ends.pop(0))
    idle.sleep(3600)
    assert not ends
    idle.wake()
    idle.sleep(3600)


def test_a_slow_result_backend_is_asked_less_often_and_the_sleep_still_ends():
    looks = []
    idle = IdleSleep(lambda: looks.append(time.sleep(0.3)))
    idle.wake()
    idle.sleep(3600)
    for _ in range(2):
        idle.sleep(0.5)
    assert len(looks) == 1
