"""The fields that are read from the answers of Airflow's REST API, in its versions 1 and 2."""

import ast
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta, Struct

from raise_client import ConfigurationError
from raise_client._engines.airflow_settings import Needs
from service.core.specs import MAX_SLOTS
from simulator_client.files.errors import broken
from simulator_client.files.histories.shapes import Name

_EMPTY_OPERATORS = ("EmptyOperator", "DummyOperator")
_LONGEST_CONFIG = 20_000


class _OfRun(Struct, kw_only=True, gc=False):
    dag_id: Name
    dag_run_id: str | None = None
    # Airflow's command line uses this name.
    run_id: str | None = None
    # Task instances had no run id before Airflow 2.3.
    execution_date: str | None = None
    logical_date: str | None = None
    state: str | None = None
    start_date: str | None = None
    end_date: str | None = None

    def run_name(self) -> str:
        name = self.dag_run_id or self.run_id or self.execution_date or self.logical_date
        if not name:
            raise broken("dag_run_id is missing")
        return name


class DagRun(_OfRun):
    pass


class Instance(_OfRun):
    """One try of a task instance."""

    task_id: Name
    map_index: int | Literal[""] | None = None
    try_number: int | None = None
    queued_when: str | None = None
    hostname: str | None = None
    queue: str | None = None
    pool_slots: Annotated[int, Meta(ge=0, le=MAX_SLOTS)] | None = None
    operator: str | None = None
    executor: str | None = None
    executor_config: object = None

    @property
    def index(self) -> int:
        """Its map index, or -1 if it is not mapped."""
        return self.map_index if isinstance(self.map_index, int) else -1

    @property
    def is_empty(self) -> bool:
        return self.operator in _EMPTY_OPERATORS

    def needs(self) -> Needs | None:
        """Return what it asks of the service in `executor_config`, if anything."""
        if not self.executor_config:
            return None
        text = str(self.executor_config)
        return _needs(text) if "raise" in text and len(text) <= _LONGEST_CONFIG else None


class Operator(Struct, gc=False):
    """A task as its DAG defines it."""

    task_id: Name
    downstream_task_ids: list[str] | None
    owner: str | None = None
    is_mapped: bool | None = None


def seconds(date: str | None, field: str) -> float | None:
    """Return a date's Unix time. Airflow's dates are in UTC unless they say otherwise."""
    if not date:
        return None
    try:
        moment = datetime.fromisoformat(date)
    except ValueError:
        raise broken(f"{field} is {date[:40]!r}; write it as 2026-01-31T14:05:00Z") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


@lru_cache(4096)
def _needs(config: str) -> Needs | None:
    # The API gives Python's `repr` of the configuration, which may hold any object.
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        parsed = ast.literal_eval(config)
        if isinstance(parsed, dict) and "raise" in parsed:
            with suppress(ConfigurationError):
                return Needs.of(parsed)
    return None
