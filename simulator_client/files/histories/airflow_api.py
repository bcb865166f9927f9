"""Fetches a history from a running Airflow."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from urllib.parse import quote

from service.core.errors import InvalidInputError
from simulator_client.files.histories.airflow import AirflowRecords
from simulator_client.files.histories.airflow_answers import DagRun, Instance
from simulator_client.files.histories.airflow_client import (
    CONNECTIONS,
    AirflowClient,
    NotFoundError,
)
from simulator_client.files.histories.history import History, require_few_enough
from simulator_client.files.histories.shapes import convert

_MAX_DAYS = 36_500
# It bounds the answers that wait in memory.
_RUNS_AT_ONCE = 8 * CONNECTIONS


def fetch_airflow(
    url: str, token: str | None, user: str | None, password: str | None, days: float
) -> History:
    """Return the DAG runs that started in the last `days` and have ended."""
    if not days > 0:
        raise InvalidInputError("invalid_request", f"the days are {days:g}; give a number above 0")
    since = datetime.now(UTC) - timedelta(days=min(days, _MAX_DAYS))
    records, missing = AirflowRecords(), 0
    with closing(AirflowClient(url, token, user, password)) as client, _naming(client.url):
        client.connect()
        runs = _list_runs(client, since, records)
        ended = [run for run in runs if run.state in ("success", "failed")]
        if not ended:
            raise InvalidInputError(
                "no_tasks",
                f"Airflow at {client.url} shows no DAG run that started in the last {days:g} days "
                "and has ended; give more days",
            )
        for dag_id in sorted({run.dag_id for run in ended}):
            # A DAG whose file is gone keeps its runs.
            with suppress(NotFoundError):
                records.add(client.get(_path("dags", dag_id, "tasks")) | {"dag_id": dag_id})
        # Run by run, since pages of all task instances shift while Airflow works.
        with ThreadPoolExecutor(CONNECTIONS) as threads:
            for first in range(0, len(ended), _RUNS_AT_ONCE):
                some = ended[first : first + _RUNS_AT_ONCE]
                for answers in threads.map(partial(_answers_about, client), some):
                    missing += not answers
                    for answer in answers:
                        records.add(answer)
        history = records.finish()
    history.note(len(runs) - len(ended), "run", "that had not ended left out")
    history.note(missing, "run", "that Airflow lists but does not find left out")
    return history


@contextmanager
def _naming(url: str) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        if url in error.detail:
            raise
        raise InvalidInputError(error.code, f"{url}: {error.detail}") from error


def _list_runs(client: AirflowClient, since: datetime, records: AirflowRecords) -> list[DagRun]:
    runs = {}
    query = {"start_date_gte": since.isoformat(), "order_by": "id"}
    for count, item in enumerate(client.items("dags/~/dagRuns", "dag_runs", query), 1):
        require_few_enough(count)
        records.add({"dag_runs": [item]})
        run = convert(item, DagRun)
        runs[run.dag_id, run.run_name()] = run
    return [*runs.values()]


def _answers_about(client: AirflowClient, run: DagRun) -> list[dict[str, Any]]:
    """Return a run's task instances, and the tries of those that have had several."""
    path = _path("dags", run.dag_id, "dagRuns", run.run_name(), "taskInstances")
    items = []
    try:
        # Most releases of version 1 refuse `order_by` here.
        for item in client.items(
            path, "task_instances", {"order_by": "id"} if client.version == 2 else {}
        ):
            items.append(item)
            require_few_enough(len(items))
    except NotFoundError:
        return []
    answers = [{"task_instances": items}]
    for instance in convert(items, list[Instance], "task_instances"):
        if (instance.try_number or 0) > 1:
            index = [str(instance.index)] if instance.index >= 0 else []
            # Airflow keeps tries from 2.10 on.
            with suppress(NotFoundError):
                answers.append(client.get(f"{path}/{_path(instance.task_id, *index, 'tries')}"))
    return answers


def _path(*parts: str) -> str:
    return "/".join(quote(part, safe="") for part in parts)
