"""What Snakemake needs from the distributions, and the machine files that the plugin reads."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from raise_client._files.errors import FileError
from raise_client._files.machines import read_machines
from simulator_client.files.machines import load_machines

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize("project", ["raise_client", "."])
def test_each_wheel_has_the_plugin_at_its_top_and_the_whole_client(tmp_path, project):
    litter = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
    shutil.copytree(ROOT / "raise_client", tmp_path / "raise_client", ignore=litter)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    sources = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.py")}
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path / project, check=True)
    [wheel] = tmp_path.rglob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if name.endswith(".py")}
    assert "snakemake_scheduler_plugin_raise/__init__.py" in shipped
    assert shipped == {name.removeprefix("raise_client/plugins/") for name in sources}


def read(tmp_path, text):
    (tmp_path / "nodes").write_text(text)
    return read_machines(tmp_path / "nodes", print)


def test_a_machine_file_means_what_it_does_to_the_command_line(tmp_path):
    text = (
        "id;speed;count;cores;memory (GiB);gpu;labels\nold;8;2;16;96;;\ngpu;96;;32;256;4;ssd,eu\n"
    )
    ours = [
        (m["id"], m["speed"], m["slots"], m["resources"], m["labels"]) for m in read(tmp_path, text)
    ]
    specs = load_machines(str(tmp_path / "nodes"), print)
    assert ours == [(s.id, s.speed, s.slots, dict(s.resources), s.labels) for s in specs]
    assert ours[2] == ("gpu", 96, 32, {"memory": 2**38, "gpu": 4}, ("ssd", "eu"))


@pytest.mark.parametrize(
    "text",
    [
        "hostname,cpus\nn01,4\n",
        "```csv\nid,cores\nn01,4\n```\n",
        "nodes:\n  - {name: n01, cores: 4}\n",
        "n01: {cores: 4}\n",
        '{"id": "n01", "slots": 4}',
    ],
)
def test_a_real_node_needs_no_speed(tmp_path, text):
    [node] = read(tmp_path, text)
    assert (node["id"], node["slots"], node["speed"]) == ("n01", 4, None)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("n01\nn02\n", "no column is headed 'id'"),
        ("id,cores\n", "there are no machines"),
        ("speed,cores\n1,4\n", "line 2 has no id"),
        ("id\na\nb\na\n", "'a' is listed twice"),
        ("id,speed\na,0\n", "needs a speed above 0"),
    ],
)
def test_a_wrong_machine_file_is_named_with_its_fault(tmp_path, text, problem):
    with pytest.raises(FileError, match=f"nodes: .*{problem}"):
        read(tmp_path, text)
