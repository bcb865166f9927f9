"""The flags of `simulate` and `replay` that describe a shared cluster."""

import pytest

from service.simulation.baselines import BASELINES
from support.commands import json_here, run_here

# Four tasks of 100 s, that each take 4 cores and 10 GiB.
JOB = """<job id="j{}" name="align" runtime="100" cores="4">
  <profile namespace="pegasus" key="memory">10240</profile></job>"""
ONE = ("wide.xml", "--machines", "pool.csv", "--policy", "eft")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "wide.xml").write_text(f"<adag>{''.join(map(JOB.format, range(4)))}</adag>")
    (tmp_path / "pool.csv").write_text("id,speed,slots,memory,gpu\nm,16,8,64 GiB,1\n")
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "seconds"),
    [
        ("", 200),
        ("--ask defer", 200),
        ("--ask batch", 200),
        ("--ask inline", 200),
        ("--no-recorded", 100),
        ("--recorded", 200),
        ("--ask dispatch", 200),
        ("--ask dispatch --no-recorded", 100),
        ("--need al*:gpu=1", 400),
        ("--ask dispatch --need align:cores=1,memory=20GiB", 200),
        ("--ask dispatch --need align:cores=1", 100),
    ],
)
def test_a_files_needs_count_unless_turned_off(folder, flags, seconds):
    report = json_here("simulate", *ONE, "-n", 1, "--compare", "spread", *flags.split(), cwd=folder)
    assert {report["mean_flowtime"], *report["rules"].values()} == {seconds}
    assert (report["rules"].keys() > BASELINES.keys()) == ("dispatch" in flags)


@pytest.mark.parametrize("asking", ["single", "dispatch"])
def test_needs_that_no_machine_declares_are_ignored_with_a_remark(folder, asking):
    result = run_here("simulate", "wide.xml", "-n", 1, "--ask", asking, cwd=folder)
    assert result.returncode == 0
    assert "wide.xml: its tasks' cores and memory: ignored" in result.stderr


def test_recorded_owners_priorities_and_deadlines_are_measured(folder):
    rows = "time,owner,priority,deadline\n0,ana,,150\n0,ana,5,\n1000,bo,,1200\n"
    (folder / "arrivals.csv").write_text(rows)
    flags = [*ONE, "--arrivals", "arrivals.csv"]
    report = json_here("simulate", *flags, "--ask", "dispatch", cwd=folder)
    expected = {
        "mean_flowtime": 800 / 3,
        "p95_flowtime": 380,
        "slowest_flowtime": 400,
        "deadlines": 2,
        "deadlines_missed": 1,
        "urgent_over_idle": 1,
        "mean_flowtime_by_owner": {"ana": 300, "bo": 200},
        "use": {"slots": 0.5, "gpu": 0, "memory": 20 / 64 / 2},
    }
    assert report["measures"] == report["rule_measures"]["first-fit"] == expected
    assert report["rule_measures"]["eft"]["urgent_over_idle"] == 2
    text = run_here("simulate", *flags, "--ask", "dispatch", cwd=folder).stdout
    assert all(words in text for words in ("1 of 2", "ana", "memory used"))
    as_released = run_here("simulate", *flags, "--ask", "batch", cwd=folder)
    assert "ignored 'owner', 'priority', 'deadline'" in as_released.stderr


def test_the_load_is_on_the_busiest_resource(folder):
    flags = [*ONE, "-n", 3, "--need", "align:gpu=1", "--flowtimes"]
    for name, pace in (("load.csv", ["--load", 0.5]), ("rate.csv", ["--rate", 4.5])):
        json_here("simulate", *flags, name, *pace, cwd=folder)
    assert (folder / "load.csv").read_text() == (folder / "rate.csv").read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--need align", "TYPE:NAME=AMOUNT"),
        ("--need sort:cores=2", "some are: align"),
        ("--need align:cores=0", "from 1 up"),
        ("--need align:gpu=0.5", "whole number"),
        ("--need align:memory=8", "8 GiB or 8 MiB"),
        ("--need align:memory=65GiB", "65 GiB of memory, and no machine"),
        ("--need align:label=ssd", "the label 'ssd'"),
        ("--owner a=0", "NAME=WEIGHT"),
        ("--owner a --ask inline", "use --ask dispatch"),
        ("--urgent 10", "--urgent is 10; give 0 to 1"),
        ("--deadlines nan", "--deadlines"),
        ("--load 0", "--load"),
        ("--load 1 --rate 3", "not both"),
        ("--site lab", "its own machines"),
        ("--compare backfill", "easy-backfill"),
    ],
)
def test_a_bad_flag_gets_one_clear_line(folder, flags, words):
    result = run_here("simulate", *ONE, *flags.split(), cwd=folder)
    [line] = result.stderr.splitlines()
    assert (result.returncode, words in line) == (2, True), line
