"""A small workflow engine and its whole adapter, to copy for your own engine.

    ./scripts/run serve                        # in one terminal
    .venv/bin/python examples/own_engine.py    # in another. Give a URL for another service

The engine runs Python functions on named groups of threads. Stop the service while it runs, and
every job still finishes.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from raise_client.adapters import Cancel, Session, Settings, Start, Task

THREADS = {"old": 2, "new": 2}
log = logging.getLogger("engine")


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    function: Callable[[], object]
    after: Sequence["Job"] = ()


class Engine:
    def __init__(self, url: str, threads: Mapping[str, int]) -> None:
        settings = Settings(url, pool="own-engine", engine="example", owns_machines=True)
        self.session = Session[Job](settings)
        self.workers = {name: ThreadPoolExecutor(count, name) for name, count in threads.items()}
        self.launched: set[Task[Job]] = set()
        for name, count in threads.items():
            self.session.set_machine({"id": name, "slots": count})

    def submit(self, jobs: Sequence[Job], owner: str) -> None:
        with self.session.batch():
            workflow = self.session.add_workflow(owner=owner)
            for job in jobs:
                kind = job.function.__name__
                self.session.add_task(workflow, job, id=job.name, type=kind, parents=job.after)
            for task in workflow.tasks.values():
                if not task.parents:
                    self.session.offer(task)

    def run(self) -> None:
        """Carry out the session's orders until every workflow is over."""
        with self.session:
            while self.session.workflows:
                with self.session.batch():
                    for order in self.session.take_orders(wait=0.2):
                        self._carry_out(order)

    def _carry_out(self, order: Start[Job] | Cancel[Job]) -> None:
        task = order.task
        if isinstance(order, Cancel):
            if task not in self.launched:
                self.session.cancelled(task)
            # A thread cannot be stopped, so its machine is free only once the job returns.
            self.session.cancel_workflow(task.workflow, still_running=True)
            return
        # The order has no machine while the service is away.
        machine = order.machine_id or self.session.least_busy_machine(task)
        assert machine, "every job takes one thread, and so fits every machine"
        self.session.placed(task, machine)
        self.launched.add(task)
        self.workers[machine].submit(self._execute, task, machine)

    def _execute(self, task: Task[Job], machine: str) -> None:
        try:
            if not task.has_ended:
                task.key.function()
                log.info("%s: %s ran on %s", task.workflow.owner, task.id, machine)
        except Exception as error:
            log.error("%s: %s failed: %s", task.workflow.owner, task.id, error)
            self.session.cancel_workflow(task.workflow, still_running=True)
        with self.session.batch():
            self.launched.remove(task)
            self.session.finished(task)
            tasks = task.workflow.tasks
            for child in tasks.values():
                is_ready = all(tasks[job].status == "finished" for job in child.parents)
                if task.key in child.parents and is_ready:
                    self.session.offer(child)


def work() -> None:
    time.sleep(0.05 if threading.current_thread().name.startswith("new") else 0.2)


def main(url: str = "http://127.0.0.1:8000") -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    engine = Engine(url, THREADS)
    for owner in ("ana", "bo"):
        parts = [Job(f"part-{number}", work) for number in range(12)]
        engine.submit([*parts, Job("merge", work, parts)], owner)
    engine.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
