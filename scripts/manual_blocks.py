"""Runs the manual's `sh` and `python` blocks as written, in a fresh clone of HEAD.

Each page gets a new service on port 8000, which must be free. A page that runs `pip install` gets
a new virtual environment too. Words after a block's language say more:

  file=NAME   The block is saved under that name, for the page's later blocks.
  serves      The block starts the page's service, and runs until the page ends.
  needs=WHAT  The block is only listed, unless --with names WHAT.

The blocks of results.md are benchmarks, so each counts as `needs=long`.
"""

import argparse
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

ROOT = Path(__file__).resolve().parents[1]
_ADDRESS = ("127.0.0.1", 8000)
_FENCE = re.compile(r"^```(\w+)([^\n]*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# `curl` succeeds on a refusal, and an adapter goes on without the service, so both are looked for.
_TROUBLE = re.compile(r'^\{"code": .*|cannot use the scheduling service', re.MULTILINE)
_SECONDS_TO_START = 1800
_USUAL_SERVICE = "./scripts/run serve --learner off"


class BlockError(Exception):
    pass


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    options: dict[str, str]
    code: str


def blocks_of(page: Path) -> Iterator[Block]:
    text = page.read_text()
    for fence in _FENCE.finditer(text):
        options = {name: value for name, _, value in (w.partition("=") for w in fence[2].split())}
        yield Block(text.count("\n", 0, fence.start()) + 1, fence[1], options, fence[3])


def _is_listening() -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(_ADDRESS)
        except OSError:
            return True
    return False


def _is_ready() -> bool:
    connection = HTTPConnection(*_ADDRESS, timeout=5)
    try:
        connection.request("GET", "/readyz")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def _text_of(output: IO[bytes]) -> str:
    output.seek(0)
    return output.read().decode(errors="replace")


class PageRun:
    """One page's blocks, in the clone. They share its files, service and environment."""

    def __init__(self, clone: Path, cleanup: ExitStack, shows_output: bool) -> None:
        self._clone, self._cleanup, self._shows_output = clone, cleanup, shows_output
        self._has_service = False
        self._environment = {k: v for k, v in os.environ.items() if not k.startswith("RAISE_")}
        self._venv = clone / ".venv"
        cleanup.callback(self._remove_all_but, {*clone.iterdir(), self._venv})

    def run(self, block: Block) -> None:
        if "serves" in block.options:
            self._serve(block.code)
            return
        if not self._has_service:
            self._serve(_USUAL_SERVICE)
        if block.code.startswith("pip install"):
            self._venv = Path(self._cleanup.enter_context(TemporaryDirectory()))
            subprocess.run([sys.executable, "-m", "venv", self._venv], check=True)
        with self._started(block.language, block.code) as (process, output):
            process.wait()
            printed = _text_of(output)
        if process.returncode or _TROUBLE.search(printed):
            raise BlockError(printed)
        if self._shows_output:
            print(printed)

    def _serve(self, code: str) -> None:
        if _is_listening():
            raise SystemExit("error: the manual's blocks use port 8000, and it is taken")
        process, output = self._cleanup.enter_context(self._started("sh", code))
        deadline = time.monotonic() + _SECONDS_TO_START
        while not _is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise BlockError(f"the service did not start:\n{_text_of(output)}")
            time.sleep(0.5)
        self._has_service = True

    @contextmanager
    def _started(
        self, language: str, code: str
    ) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
        # With -P, Python imports the installed client and not the clone's.
        shell = ["python", "-P"] if language == "python" else ["bash", "-e", "-o", "pipefail"]
        environment = {**self._environment, "PATH": f"{self._venv}/bin:{os.environ['PATH']}"}
        with TemporaryFile() as output:
            process = subprocess.Popen(
                [*shell, "-c", code],
                cwd=self._clone,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                yield process, output
            finally:
                _end_group(process)

    def _remove_all_but(self, kept: set[Path]) -> None:
        for path in {*self._clone.iterdir()} - kept:
            if path.is_file():
                path.unlink()
            elif path.suffix != ".egg-info":
                shutil.rmtree(path)


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """End the process and its children, and wait until they have gone or ten seconds pass."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        for _ in range(100):
            process.poll()
            os.killpg(process.pid, 0)
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_page(page: Path, clone: Path, options: argparse.Namespace) -> Iterator[str]:
    """Print and yield each block's outcome."""
    with ExitStack() as cleanup:
        run = PageRun(clone, cleanup, options.verbose)
        for block in blocks_of(page):
            if name := block.options.get("file"):
                (clone / name).write_text(block.code)
            if block.language not in ("sh", "python"):
                continue
            outcome, detail = "ok", ""
            need = block.options.get("needs", "long" if page.name == "results.md" else None)
            if need and need not in options.have:
                outcome, detail = "skipped", f"needs {need}: {block.code.splitlines()[0]}"
            else:
                try:
                    run.run(block)
                except BlockError as error:
                    outcome, detail = "FAILED", f"\n{error}"
            print(f"{outcome:8}{os.path.relpath(page, ROOT)}:{block.line} {detail}", flush=True)
            yield outcome


def main() -> None:
    parser = argparse.ArgumentParser(
        "test-manual", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("pages", nargs="*", type=Path, help="The default is all of them.")
    parser.add_argument("--with", dest="have", action="append", default=[], metavar="WHAT")
    parser.add_argument("--clone", type=Path, help="Use this clone, which may be installed.")
    parser.add_argument("--verbose", action="store_true", help="Show what the blocks print.")
    options = parser.parse_args()
    # An exception ends the page's processes on its way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    pages = options.pages or [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    with TemporaryDirectory() as folder:
        clone = (options.clone or Path(folder)).resolve()
        if not options.clone:
            subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
        elif (clone / "raise-data").exists():
            raise SystemExit(f"error: the blocks would change {clone}/raise-data; move it away")
        counts = Counter(outcome for page in pages for outcome in run_page(page, clone, options))
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    sys.exit(1 if counts["FAILED"] else 0)


if __name__ == "__main__":
    main()
