import subprocess

import numpy as np
import psutil
import pytest
import torch

from model_store import SHIPPED_MODELS, ModelError, read_model
from service.core.errors import ConflictError
from service.learning.offline.checkpoints import Checkpoint
from service.models.profiles import with_changes
from service.planning.front import Front, hypervolume
from service.planning.request import NETWORK_NAMES
from service.planning.search import Search
from service.planning.tfp_rl import a3c, actor_critic
from service.planning.tfp_rl.networks import Agent
from service.planning.tfp_rl.numpy_agent import NumpyAgent, Shortlist
from service.planning.tfp_rl.preferences import PreferenceRange
from service.planning.tfp_rl.rollouts import NetworkMethod, pareto_selection
from service.planning.tfp_rl.settings import PLANNER_PROFILES, PlannerProfile, Screening
from simulator_client.workloads.planning_curriculum import PlanningCurriculum
from support.processes import COMMAND, has_ended, wait_for


def problem_of(size, seed=7):
    return PlanningCurriculum()(np.random.default_rng(seed), size)


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_numpy_and_torch_agree_and_every_weight_gets_a_gradient(name, monkeypatch):
    profile = with_changes(PLANNER_PROFILES[name], ["training.rollouts=2"])
    agent, seen = Agent.untrained(profile.architecture, 0), []
    shortlist = NumpyAgent.shortlist
    monkeypatch.setattr(NumpyAgent, "shortlist", lambda *a: seen.append(shortlist(*a)) or seen[-1])
    problem = problem_of(15)
    episodes = actor_critic.play(agent, problem, profile, np.random.default_rng(0))
    assert len(seen) == problem.task_count

    expected = actor_critic.final_scores(agent, episodes).detach().numpy()
    for step, (slots, is_real, scores) in enumerate(seen):
        ours, theirs = scores[:, is_real], expected[:, step, :, : slots.shape[1]][:, is_real]
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    actor_critic.loss(agent, episodes, profile.training).backward()
    assert all(torch.any(weight.grad != 0) for weight in agent.parameters())


def test_pareto_selection_keeps_the_non_dominated_pairs():
    time, cost = [3, 2, 1, 1, 2, 9], [1, 2, 3, 2, 2, 9]
    is_real = np.array([[True] * 5 + [False]])
    shortlist = Shortlist(np.arange(6)[None], is_real, np.array([[time], [cost]], np.float32))
    assert pareto_selection(shortlist).tolist() == [[True, True, True, False, True, False]]


def test_without_screening_the_pointer_reads_every_distinct_pair():
    problem = problem_of(12)
    everything = Screening(ready_tasks=1000, pairs=1000, drop_dominated=False)
    preferences = PreferenceRange(problem).at(np.array([0.5]))
    profile = PlannerProfile(screening=everything)
    method = NetworkMethod(profile, read_model(SHIPPED_MODELS / "tfp-rl").weights)
    queues = problem.heft_order[None].copy()
    first = next(method.roll_out(problem, preferences, queues, np.random.default_rng(0)))
    roots, kinds = (np.diff(problem.parent_offsets) == 0).sum(), (problem.previous_twin < 0).sum()
    assert first.counts.tolist() == [roots * kinds]


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_the_shipped_network_beats_its_untrained_self(name):
    manifest, profile = read_model(SHIPPED_MODELS / name).manifest, PLANNER_PROFILES[name]
    assert manifest.command.startswith(f"raise-scheduler train --profile {name} ")
    assert manifest.settings == profile.model_dump()
    blank = Agent.untrained(profile.architecture, manifest.seed).weights()
    networks = NetworkMethod.load(name), NetworkMethod(profile, blank)
    margins = []
    for problem in (problem_of(40, seed) for seed in range(3)):
        fronts = Front(problem), Front(problem)
        for network, front in zip(networks, fronts, strict=True):
            network(Search(name, problem, front, np.random.default_rng(0), np.inf, 16))
        both = np.vstack([front.points for front in fronts])
        margins.append(hypervolume(fronts[0].points, both) - hypervolume(fronts[1].points, both))
    assert min(margins) > 0
    assert np.mean(margins) > 0.1


def test_a_model_of_another_kind_is_refused():
    with pytest.raises(ModelError, match="needs 'tfp-rl'"):
        NetworkMethod.load("tfp-rl", SHIPPED_MODELS / "rl-np")


def test_killed_training_leaves_no_worker_and_resumes(tmp_path, run_in_process):
    sizes = [f"architecture.{layer}_hidden=8" for layer in ("pointer", "fusion", "attention")]
    amounts = ["fewest_tasks=8", "most_tasks=12", "validation_workflows=4", "updates=40"]
    changes = [f"--set={each}" for each in sizes + [f"training.{each}" for each in amounts]]
    flags = ["train", "--profile=tfp-rl", f"--work-dir={tmp_path}", f"--out={tmp_path}", *changes]
    path = tmp_path / a3c.CHECKPOINT_NAME

    with subprocess.Popen([*COMMAND, *flags, "--workers=2"], stderr=subprocess.DEVNULL) as training:
        wait_for(lambda: path.exists() and Checkpoint.load(path).notes["updates"], "a checkpoint")
        workers = psutil.Process(training.pid).children()
        training.kill()
    assert workers
    wait_for(lambda: all(map(has_ended, workers)), "the workers to end")
    # A mark in Adam's counts shows that the next run went on from this checkpoint.
    checkpoint = Checkpoint.load(path)
    steps = checkpoint.groups["step"]
    checkpoint.groups["step"] = {name: np.array(count + 1000) for name, count in steps.items()}
    checkpoint.save(path)

    manifest = run_in_process(*flags, "--workers=1", "--json")
    assert manifest["scores"]["validation_trained"] > manifest["scores"]["validation_untrained"]
    groups, notes = Checkpoint.load(path)
    assert notes["updates"] == 40
    assert all(1030 <= count <= 1050 for count in groups["step"].values())
    assert NetworkMethod.load("tfp-rl", tmp_path).agent.sizes.fusion_hidden == 8
    with pytest.raises(ConflictError, match="another --work-dir"):
        run_in_process(*flags, "--seed=1")
