"""The public Python API. A new name is added here, and none is ever taken out."""

import inspect
import pkgutil
from typing import Literal, get_origin, is_typeddict

import pytest

import raise_client
from raise_client import AsyncClient, Client, adapters, bodies, dask, parsl

# Each is its positional parameters, and after `*` those that go by keyword only.
METHODS = {
    "declare_machines": "machines * clock time timeout",
    "submit_workflow": "workflow_id tasks * open plan owner priority deadline time timeout",
    "add_tasks": "workflow_id tasks * time timeout",
    "assign": "workflow_id task_id * task explain time timeout",
    "assign_batch": "tasks * defer lookahead explain time timeout",
    "report": "events * time timeout",
    "sync": "machines workflows * engine clock time timeout",
    "dispatch": "* engine after clock machines workflows tasks events ready lookahead wait explain "
    "time timeout",
    "workflows": "* status owner q deadline sort limit next wait timeout",
    "attention": "* wait timeout",
    "set_shares": "shares * timeout",
    "pool_settings": "* timeout",
    "workflow": "workflow_id * task status q limit offset wait timeout",
    "status": "* timeout",
    "gain": "* timeout",
    "plan": "tasks machines * billing billing_unit deadline budget methods time_limit "
    "max_evaluations max_plans seed timeout",
    "delete_pool": "* timeout",
    "request": "path body * timeout",
    "close": "",
}
SESSION_METHODS = {
    "start": "wait",
    "stop": "",
    "close": "* cancel",
    "batch": "",
    "take_orders": "wait",
    "set_machine": "machine * draining",
    "lose_machine": "machine_id",
    "least_busy_machine": "task",
    "add_workflow": "id * owner priority deadline open time",
    "add_task": "workflow key * id parents type workload size slots resources labels candidates",
    "announce": "workflow",
    "close_workflow": "workflow",
    "cancel_workflow": "workflow * still_running",
    "offer": "task * priority size candidates inputs",
    "placed": "task machine_id",
    "started": "task",
    "finished": "task machine_id * started_at run_time",
    "failed": "task machine_id",
    "reset": "task",
    "skipped": "task",
    "cancelled": "task * still_running",
}
BASES_OF_ERRORS = {
    "RaiseError": "Exception",
    "ConfigurationError": "RaiseError",
    "UnavailableError": "RaiseError",
    "DeadlineError": "UnavailableError",
    "RefusedError": "RaiseError",
    "UnauthorizedError": "RefusedError",
    "NotFoundError": "RefusedError",
    "ConflictError": "RefusedError",
    "InvalidRequestError": "RefusedError",
}
MODULES = "adapters airflow bodies dask parsl"
BODIES = """Clock SyncedStatus EventType Machine Input TaskDescription Task Offer Event MachineState
    TaskState WorkflowState MachineView Machines TaskView Workflow AddedTasks TaskRef Assignment
    Deferred Unplaceable Batch AppliedEvent IgnoredEvent Receipt Synced Deleted Gain Status
    WorkflowStatus Submission Addition WaitingFor ListedWorkflow Workflows Dispatched
    PoolSettings WorkflowOrder DeadlineStatus Attention Billing Rental PlannedTask Plan PlanChoice
    Plans"""


def parameters(function):
    taken = [*inspect.signature(function).parameters.values()][1:]
    by_keyword = [each.name for each in taken if each.kind is each.KEYWORD_ONLY]
    by_position = [each.name for each in taken if each.name not in by_keyword]
    return " ".join(by_position + ["*"] * bool(by_keyword) + by_keyword)


def test_the_public_modules_keep_their_names():
    modules = {module.name for module in pkgutil.iter_modules(raise_client.__path__)}
    assert {name for name in modules if not name.startswith("_")} == {*MODULES.split()}
    assert {*raise_client.__all__} == {"Client", "AsyncClient", *BASES_OF_ERRORS}
    assert (dask.__all__, parsl.__all__) == (["RaisePlugin"], ["RaiseExecutor"])
    types = {n for n, t in vars(bodies).items() if is_typeddict(t) or get_origin(t) is Literal}
    assert types == {*BODIES.split()}


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_both_clients_keep_their_methods_and_parameters(kind):
    assert parameters(kind.__init__) == "url * pool api_key timeout retries"
    assert {n: parameters(m) for n, m in vars(kind).items() if not n.startswith("_")} == METHODS


def test_the_engines_keep_their_parameters():
    shared = "pool api_key timeout shadow defer lookahead"
    assert parameters(dask.RaisePlugin.__init__) == f"url * {shared} speeds min_task_seconds"
    assert parameters(parsl.RaiseExecutor.__init__) == (
        f"url executors * label {shared} slots speeds strategy working_dir storage_access "
        "remote_monitoring_radio"
    )


def test_the_kit_keeps_its_names_and_parameters():
    assert adapters.__all__ == ["Cancel", "Session", "Settings", "Start", "Task", "Workflow"]
    methods = inspect.getmembers(adapters.Session, inspect.isfunction)
    assert {n: parameters(m) for n, m in methods if not n.startswith("_")} == SESSION_METHODS
    assert parameters(adapters.Session.__init__) == "settings on_orders"
    assert parameters(adapters.Settings.__init__) == (
        "url * pool engine api_key timeout lookahead owns_machines shadow"
    )


def test_the_errors_keep_their_tree_and_attributes():
    bases = {name: getattr(raise_client, name).__bases__[0].__name__ for name in BASES_OF_ERRORS}
    assert bases == BASES_OF_ERRORS
    assert {*vars(raise_client.RaiseError("", ""))} == {"code", "detail", "status", "reasons"}
