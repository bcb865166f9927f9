"""The image's compiled kernels, by the steps in the Dockerfile, without a Docker engine."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from service.planning.request import METHOD_NAMES
from service.settings import POLICY_NAMES
from support.marks import long
from support.processes import run_command

DOCKERFILE = Path(__file__).resolve().parents[2] / "Dockerfile"
LAST_STAGE = DOCKERFILE.read_text().replace("\\\n", "").rpartition("\nFROM ")[2]


def test_kernels_are_compiled_by_the_images_user_into_a_folder_that_it_owns():
    """Numba passes over a cache that it cannot write to, even for reading."""
    as_root, _, as_user = LAST_STAGE.partition("\nUSER 10001\n")
    [cache] = re.findall(r"NUMBA_CACHE_DIR=(\S+)", as_root)
    [owned] = re.findall(r"install -d -o raise -g raise (.*)", as_root)
    assert "useradd --uid 10001 --create-home raise" in as_root
    assert cache in owned.split()
    assert "\nRUN " in f"\n{as_user}"
    # A volume would hide the cache, or keep an older release's.
    assert not any(Path(cache).is_relative_to(v) for v in re.findall(r"VOLUME (\S+)", LAST_STAGE))


@long
def test_after_the_images_last_step_serving_and_planning_compile_nothing(tmp_path, monkeypatch):
    [step] = re.findall(r"^RUN python (.*)", LAST_STAGE, re.MULTILINE)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    # Which kernels are cached does not depend on it, and it compiles faster.
    monkeypatch.setenv("NUMBA_OPT", "0")
    subprocess.run([sys.executable, "-P", *shlex.split(step)], check=True)
    cached = {*tmp_path.rglob("*.nbc")}
    assert {path.parent.name.partition("_")[0] for path in cached} >= {"policies", "planning"}

    methods = [f"--method={name}" for name in METHOD_NAMES]
    for command in (
        ["demo", "-n", 3],
        ["simulate", "-n", 5, "--ask", "batch", *(f"--compare={name}" for name in POLICY_NAMES)],
        ["simulate", "-n", 5, "--ask", "defer"],
        ["plan", "montage:25", "--max-evaluations", 40, *methods],
    ):
        result = run_command(*command)
        assert result.returncode == 0, result.stderr
        assert {*tmp_path.rglob("*.nbc")} == cached, command
