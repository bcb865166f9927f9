"""scripts/run and scripts/install, with mock Pythons whose pip only logs."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).resolve().parents[2]

# It answers scripts/check_platform.py with made-up facts, and hands all else to the real Python.
PYTHON = """#!{real} -I
import os, pathlib, platform, runpy, shutil, sys, sysconfig
facts, arguments = {facts!r}, sys.argv[1:]
if arguments == ["scripts/check_platform.py"]:
    platform.system = lambda: facts["system"]
    platform.machine = lambda: facts["machine"]
    platform.libc_ver = lambda: facts["libc"]
    platform.mac_ver = lambda: (facts["macos"], (), "")
    platform.python_implementation = lambda: facts["implementation"]
    sysconfig.get_config_var = lambda name: facts["free_threaded"]
    sys.version_info = facts["version"]
    runpy.run_path(arguments[0], run_name="__main__")
elif arguments[:2] == ["-m", "venv"]:
    shutil.rmtree(".venv", ignore_errors=True)
    os.makedirs(".venv/bin")
    shutil.copy(sys.argv[0], ".venv/bin/python")
    print("venv from", os.path.basename(sys.argv[0]))
elif arguments[:2] == ["-m", "pip"]:
    print("pip", *arguments[2:])
    if arguments[-1].startswith(".["):
        os.makedirs(".venv/lib/python3/site-packages/torch", exist_ok=True)
elif arguments[:3] == ["-P", "-m", "raise_cli"]:
    print("ran", *arguments[3:])
else:
    os.execv(sys.executable, [sys.executable, *arguments])
"""
LINUX = {
    "version": (3, 12),
    "implementation": "CPython",
    "free_threaded": 0,
    "system": "Linux",
    "machine": "x86_64",
    "libc": ("glibc", "2.28"),
    "macos": "",
}
MAC = {"system": "Darwin", "machine": "arm64", "libc": ("", ""), "macos": "14.0"}


class Checkout:
    def __init__(self, folder):
        self.root, self.bin = folder / "checkout", folder / "bin"
        shutil.copytree(ROOT / "scripts", self.root / "scripts")
        for name in ("pyproject.toml", "constraints.txt"):
            shutil.copy(ROOT / name, self.root)
        self.bin.mkdir()
        (self.root / "service" / "__pycache__").mkdir(parents=True)
        for program in ("bash", "cat", "cksum", "dirname", "find", "mkdir"):
            (self.bin / program).symlink_to(shutil.which(program))

    def add_python(self, name="python3", **changes):
        facts = LINUX | changes
        self._add(name, PYTHON.format(real=sys.executable, facts=facts))
        self._add("uname", f"#!/bin/sh\necho {facts['system']}\n")

    def _add(self, name, text):
        (self.bin / name).write_text(text)
        (self.bin / name).chmod(0o755)

    def run(self, *arguments, **variables):
        return subprocess.run(
            [self.root / "scripts" / "run", *arguments],
            env={"PATH": str(self.bin), **variables},
            capture_output=True,
            text=True,
        )


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"version": (3, 10)}, "is Python 3.10"),
        ({"version": (3, 15)}, "is Python 3.15"),
        ({"implementation": "PyPy"}, "is PyPy"),
        ({"free_threaded": 1}, "is a free-threaded build"),
        ({"libc": ("glibc", "2.27")}, "runs on glibc 2.27"),
        ({"libc": ("glibc", "2.5")}, "runs on glibc 2.5"),
        ({"libc": ("", "")}, "runs on a Linux without glibc"),
        ({"machine": "ppc64le"}, "runs on Linux ppc64le"),
        ({"system": "FreeBSD"}, "runs on FreeBSD x86_64"),
        (MAC | {"machine": "x86_64"}, "is built for Intel Macs"),
        (MAC | {"macos": "13.7.1"}, "runs on macOS 13.7.1"),
    ],
)
def test_an_unsupported_platform_is_refused_before_anything_is_installed(checkout, facts, reason):
    checkout.add_python(**facts)
    result = checkout.run("demo")
    assert (result.returncode, result.stdout) == (1, "")
    assert f"python3 {reason}\n" in result.stderr
    assert not (checkout.root / ".venv").exists()


@pytest.mark.parametrize(
    "facts", [{"version": (3, 11)}, {"version": (3, 14), "machine": "aarch64"}, MAC]
)
def test_the_size_of_cuda_is_given_on_linux_before_torch_is_installed(checkout, facts):
    checkout.add_python(**facts)
    result = checkout.run("train")
    assert result.stdout == "ran train\n"
    before, found, _ = result.stderr.partition("--editable .[bench]")
    assert found
    assert ("3 GB of CUDA" in before) is (facts is not MAC)


def test_a_supported_python_is_chosen_among_several_unless_one_is_named(checkout):
    checkout.add_python("python3", version=(3, 15))
    checkout.add_python("python3.14", version=(3, 14), free_threaded=1)
    checkout.add_python("python3.12")
    assert checkout.run("demo", PYTHON="python3").returncode == 1
    # As an install that failed on it leaves behind.
    (checkout.root / ".venv/bin").mkdir(parents=True)
    shutil.copy(checkout.bin / "python3", checkout.root / ".venv/bin/python")
    assert "venv from python3.12" in checkout.run("demo").stderr


def test_compiled_kernels_are_kept_until_the_source_changes(checkout):
    checkout.add_python()
    checkout.run("demo")
    cached = checkout.root / "service/__pycache__/caller.nbi"
    cached.touch()
    checkout.run("demo")
    assert cached.exists()
    (checkout.root / "service/callee.py").write_text("LIMIT = 2")
    checkout.run("demo")
    assert not cached.exists()


def test_torch_is_installed_once_and_only_when_a_command_needs_it(checkout):
    checkout.add_python()
    first = checkout.run("demo", "--json")
    assert first.stdout == "ran demo --json\n"
    assert ".[bench]" not in first.stderr
    listed = (checkout.root / ".venv/requirements.txt").read_text()
    assert ("numba" in listed, "matplotlib" in listed, "torch" in listed) == (True, True, False)
    assert checkout.run("serve", RAISE_LEARNER="off").stderr == ""
    assert "--editable .[bench]" in checkout.run("serve").stderr
    assert checkout.run("serve").stderr == checkout.run("demo").stderr == ""

    # Once it is there, it is kept at its pin like everything else.
    with (checkout.root / "constraints.txt").open("a") as pins:
        pins.write("# changed\n")
    again = checkout.run("demo").stderr
    assert ("--editable .[bench]" in again, "CUDA" in again) == (True, False)


@pytest.mark.parametrize("minor", range(10, 16))
def test_the_scripts_accept_the_pythons_that_the_package_does(checkout, minor):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    checkout.add_python(version=(3, minor))
    check = subprocess.run([checkout.bin / "python3", "scripts/check_platform.py"], cwd=ROOT)
    assert (check.returncode == 0) is (f"3.{minor}" in SpecifierSet(project["requires-python"]))


def test_every_recipe_for_a_cpu_only_torch_names_the_pinned_version():
    [pin] = re.findall(r"^torch==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    for file in ("Dockerfile", "scripts/install", "docs/reference/commands.md"):
        assert {*re.findall(r"pytorch-cpu=([\d.]+)", (ROOT / file).read_text())} == {pin}, file
