"""Runs the real Snakemake of examples/snakemake/.venv, which is installed if it is missing."""

import fcntl
import os
import signal
import subprocess
import textwrap
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from support.processes import wait_for

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "snakemake"
VENV = EXAMPLE / ".venv"

# `note` logs a job's start, with its node. `gate` holds a job until its file or `go` exists.
PRELUDE = """
def note(name):
    return f'echo "{name} ${{{{NODE:-${{{{SLURMD_NODENAME:-here}}}}}}}}" >> ran.log; '

def gate(name):
    return f"until [ -e go ] || [ -e go-{name} ]; do sleep 0.05; done; "
"""


@cache
def install():
    with (EXAMPLE / "install").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Other workers of pytest may be installing it too.
        subprocess.run([EXAMPLE / "install", "--with-slurm"], check=True)


class Project:
    """A folder with a Snakefile."""

    def __init__(self, folder, snakefile, url, pool):
        install()
        self.folder, self.processes = folder, []
        self.flags = ["--scheduler", "raise", "--scheduler-raise-url", url]
        self.flags += ["--scheduler-raise-pool", pool, "--scheduler-raise-timeout", 60]
        folder.mkdir()
        self.write("Snakefile", PRELUDE + textwrap.dedent(snakefile))

    def write(self, name, text=""):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text)
        if text.startswith("#!"):
            (self.folder / name).chmod(0o755)
        return self.folder / name

    def start(self, *flags, **variables):
        with (self.folder / f"snakemake-{len(self.processes)}.log").open("w") as log:
            process = subprocess.Popen(
                [VENV / "bin" / "python", "-m", "snakemake", *map(str, [*self.flags, *flags])],
                cwd=self.folder,
                env=os.environ | {name: str(value) for name, value in variables.items()},
                stdout=log,
                stderr=log,
                start_new_session=True,
                # A shell leaves SIGINT ignored in what it runs in the background.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.processes.append(process)
        return process

    def finish(self, code=0, may_fail_over=False):
        assert self.processes[-1].wait(300) == code, self.log
        assert may_fail_over or "the plugin has failed" not in self.log, self.log
        return self.log

    def run(self, *flags, code=0, **variables):
        self.start(*flags, **variables)
        return self.finish(code)

    def wait_until(self, condition, what):
        def holds():
            assert self.processes[-1].poll() is None, self.log
            return condition()

        return wait_for(holds, what)

    @property
    def log(self):
        return (self.folder / f"snakemake-{len(self.processes) - 1}.log").read_text()

    @property
    def placed(self):
        """Each start's job and node, in order."""
        with suppress(FileNotFoundError):
            lines = (self.folder / "ran.log").read_text().splitlines()
            return [tuple(line.split(" ", 1)) for line in lines]
        return []

    @property
    def ran(self):
        return [name for name, _ in self.placed]

    def kill(self):
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture
def project(tmp_path, service, pool):
    projects = []

    def make(snakefile, url=service.url):
        projects.append(Project(tmp_path / f"run{len(projects)}", snakefile, url, pool))
        return projects[-1]

    yield make
    for each in projects:
        each.kill()


def workflows_in(api):
    """The pool's workflows with their tasks by id, oldest first."""
    views = [api.workflow(each["id"]) for each in reversed(api.workflows()["workflows"])]
    return [view | {"tasks": {task["id"]: task for task in view["tasks"]}} for view in views]
