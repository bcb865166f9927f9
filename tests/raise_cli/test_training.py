import signal
import subprocess
from dataclasses import replace

import psutil
import pytest

from raise_cli import output
from service.models.loading import Model, load_policy
from service.policies.architecture import Architecture
from support.builders import decisions_of, publish, stream, untrained_networks
from support.commands import json_here, run_here
from support.marks import long
from support.processes import has_ended, start_command, wait_for


def tiny(**changes):
    settings = {
        "architecture.members": 2,
        "architecture.actor_hidden": 16,
        "architecture.critic_hidden": 8,
        "training.teacher_generations": 2,
        "training.teacher_streams": 2,
        "training.priming_streams": 4,
        "training.priming_steps": 400,
        "training.imitation_rounds": 2,
        "training.ppo_rounds": 4,
        "training.scenarios_per_round": 2,
        "training.scenario_decisions": 400,
        "training.validation_scenarios": 3,
    } | {f"training.{name}": value for name, value in changes.items()}
    return [f"--set={name}={value}" for name, value in settings.items()]


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(tmp_path, dask_address):
    changes = tiny(teacher_decisions=400, priming_steps=200, scenario_decisions=200)
    flags = ["inspiral:30", "sipht:30", "--machines", "6x4", *changes, "--out", tmp_path / "out"]
    unbroken = json_here("train", *flags, "--work-dir", tmp_path / "one", "--dask", dask_address)
    assert unbroken["scores"]["test_ensemble"] < 0.99
    assert unbroken["settings"]["update"]["max_gradient_norm"] > 0

    flags += ["--work-dir", tmp_path / "two"]
    with start_command("train", *flags, "--workers", 2, stderr=subprocess.DEVNULL) as training:
        wait_for((tmp_path / "two" / "member-1.safetensors").exists, "a checkpoint")
        workers = psutil.Process(training.pid).children()
        training.kill()
    assert training.returncode == -signal.SIGKILL
    wait_for(lambda: all(map(has_ended, workers)), "the workers to end")
    teacher_written = (tmp_path / "two" / "teacher-busy.safetensors").stat().st_mtime_ns

    flags += ["--dask", dask_address]
    resumed = json_here("train", *flags)
    assert (resumed["version"], resumed["weights_sha256"]) == (2, unbroken["weights_sha256"])
    assert (tmp_path / "two" / "teacher-busy.safetensors").stat().st_mtime_ns == teacher_written
    weights = Model.load(tmp_path / "out").weights
    assert (weights["actors.0.head.0.weight"] != weights["actors.1.head.0.weight"]).all()

    other = run_here("train", *flags, "--seed", 1)
    assert other.returncode == 1
    assert "another --work-dir" in other.stderr


def test_the_paper_profile_trains_and_serves(tmp_path, dask_address):
    changes = tiny(teacher_generations=0, imitation_rounds=1, ppo_rounds=1, scenario_decisions=50)
    manifest = json_here(
        "train", "--profile", "paper", *changes, "--dask", dask_address, cwd=tmp_path
    )
    assert manifest["settings"]["update"]["max_gradient_norm"] == 0.075
    model = Model.load(tmp_path / manifest["path"])
    assert model.weights["actors.0.gat1.lin.weight"].shape[1] == 7
    assert {decision.policy for decision in decisions_of(model.ensemble(), stream(2))} == {"raise"}


@long
@pytest.mark.parametrize(("method", "generations"), [("gphh", 4), ("erl-dws", 8)])
def test_an_evolved_baseline_improves_with_training(tmp_path, dask_address, method, generations):
    def trained(name, generations, population, *flags):
        settings = {"generations": generations, "population": population, "scenario_decisions": 1}
        changes = [f"--set=training.{key}={value}" for key, value in settings.items()]
        flags = ["--profile", method, "--work-dir", name, "--dask", dask_address, *changes, *flags]
        return json_here("train", *flags, "--set=training.validation_scenarios=3", cwd=tmp_path)

    barely, manifest = trained("one", 1, 2), trained("two", generations, 12)
    assert manifest["scores"]["test"] < barely["scores"]["test"]
    # With every generation in its folder, it goes straight to the same result.
    assert trained("two", generations, 12)["weights_sha256"] == manifest["weights_sha256"]
    policy = load_policy(method, tmp_path / manifest["path"])
    assert {decision.policy for decision in decisions_of(policy, stream(2))} == {method}


@pytest.mark.parametrize(
    ("change", "words"),
    [("training.rounds=1", "training.ppo_rounds"), ("update.clip=wide", "update.clip")],
)
def test_a_wrong_setting_is_named(tmp_path, change, words):
    result = run_here("train", "--set", change, cwd=tmp_path)
    assert result.returncode == 2
    assert words in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_dispatcher_trains_on_a_users_pool_and_joins_the_model_that_is_there(
    tmp_path, dask_address
):
    publish(tmp_path / "raise-training/models", untrained_networks(Architecture(members=1)))
    (tmp_path / "pool.csv").write_text("id,speed,slots\nslow,8,4\nfast,48,2\n")
    sizes = {
        "teacher_decisions": 300,
        "refining_generations": 1,
        "member_generations": 2,
        "scenario_decisions": 60,
    }
    changes = tiny(**sizes, ppo_rounds=1, scenarios_per_round=1, validation_scenarios=1)
    flags = ["inspiral:12", "--machines", "pool.csv", "--profile", "dispatch", *changes]
    manifest = json_here("train", *flags, "--dask", dask_address, cwd=tmp_path)
    assert manifest["command"].startswith("a test && raise-scheduler train")
    model = Model.load(tmp_path / manifest["path"])
    for asking, votes in (("single", 1), ("dispatch", 2)):
        decisions = decisions_of(model.ensemble(), replace(stream(1), asking=asking))
        assert {(each.policy, len(each.votes)) for each in decisions} == {("raise", votes)}
    weights = model.parts["dispatch"].weights
    first, second = (weights[f"actors.{n}.machine.second.weight"] for n in (0, 1))
    assert first.any()
    assert (first != second).any()


def test_a_stage_with_nothing_to_do_shows_no_progress(capsys):
    with output.progress() as show:
        show("teacher", 0, 0)
        show("actors", 1, 1)
    assert capsys.readouterr().err == "actors: 1/1\n"
