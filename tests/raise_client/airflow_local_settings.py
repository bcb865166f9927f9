"""What test_airflow.py adds to its Airflow's processes. Only Airflow imports this file."""

import json
import os
import sys
from pathlib import Path

HOME = Path(os.environ["AIRFLOW_HOME"])


def task_instance_mutation_hook(task_instance):
    if task_instance.task_id == "moved":
        task_instance.queue = "solo"


def note_deadline(**_):
    (HOME / "deadline-missed").touch()


def watch_the_session():
    """Record what the service does not show, and raise one error when a file asks for it."""
    from raise_client.adapters import Session

    take_orders = Session.take_orders

    def recording(method, name):
        def record(self, task, **values):
            with (HOME / f"{name}.jsonl").open("a") as file:
                file.write(json.dumps([task.workflow.id, task.id, values.get(name)]) + "\n")
            method(self, task, **values)

        return record

    def failing(self, wait):
        if (HOME / "fault").exists():
            (HOME / "fault").unlink()
            raise RuntimeError("the test has asked for a fault")
        return take_orders(self, wait)

    Session.finished = recording(Session.finished, "run_time")
    Session.offer = recording(Session.offer, "priority")
    Session.take_orders = failing


if "scheduler" in sys.argv:
    watch_the_session()
