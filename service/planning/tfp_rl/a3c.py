"""A3C: worker processes update one agent in shared memory, and never wait for each other."""

import json
import multiprocessing
import signal
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import numpy as np
import torch
import torch.multiprocessing

from service.core.errors import UnavailableError
from service.learning.offline.checkpoints import Checkpoint
from service.learning.offline.training_run import ProgressReport, holds_another_run
from service.planning.problem import Problem
from service.planning.tfp_rl import actor_critic
from service.planning.tfp_rl.networks import Agent
from service.planning.tfp_rl.settings import PlannerProfile

# Draws a problem with the given number of tasks. It is sent to the workers.
ProblemSource = Callable[[np.random.Generator, int], Problem]

CHECKPOINT_NAME = "a3c.safetensors"
_UPDATES_BETWEEN_CHECKPOINTS = 10
_POLL_SECONDS = 0.1
_WIDE_LAYER_INPUTS = 100
_MOMENTS = ("exp_avg", "exp_avg_sq", "step")
_UPDATE_STREAM, _VALIDATION_STREAM = 0, 1


@dataclass(frozen=True)
class PlannerRun:
    profile: PlannerProfile
    source: ProblemSource
    seed: int

    def draw(self, update: int) -> tuple[Problem, np.random.Generator]:
        """Return an update's problem and its own generator, so that resuming needs no state."""
        return self._draw(_UPDATE_STREAM, update)

    def validation_problems(self) -> list[Problem]:
        count = self.profile.training.validation_workflows
        return [self._draw(_VALIDATION_STREAM, number)[0] for number in range(count)]

    def identity(self) -> str:
        """Return a text that tells this run's checkpoint from another's."""
        sample, _ = self.draw(0)
        data = [sample.run_time.shape, f"{sample.workload.sum():.9g}", f"{sample.speed.sum():.9g}"]
        return json.dumps([self.profile.model_dump(), self.seed, data])

    def _draw(self, *key: int) -> tuple[Problem, np.random.Generator]:
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))
        sizes = sorted([self.profile.training.fewest_tasks, self.profile.training.most_tasks])
        return self.source(rng, int(rng.integers(sizes[0], sizes[1] + 1))), rng


class GlobalAgent:
    """The weights and Adam's moments, which every worker writes without a lock."""

    def __init__(self, run: PlannerRun) -> None:
        self.agent = Agent.untrained(run.profile.architecture, run.seed).share_memory()
        self._identity = run.identity()
        self._moments = {
            moment: {
                name: torch.zeros(() if moment == "step" else weight.shape).share_memory_()
                for name, weight in self.agent.named_parameters()
            }
            for moment in _MOMENTS
        }

    def optimiser(self) -> torch.optim.Adam:
        groups = [
            {"params": [each], "factor": _rate_factor(each)} for each in self.agent.parameters()
        ]
        adam = torch.optim.Adam(groups, betas=(0.9, 0.99))
        for name, weight in self.agent.named_parameters():
            adam.state[weight] = {moment: self._moments[moment][name] for moment in _MOMENTS}
        return adam

    def save(self, path: Path, updates: int) -> None:
        groups = {
            group: {name: tensor.numpy().copy() for name, tensor in members.items()}
            for group, members in self._tensors().items()
        }
        Checkpoint(groups, {"run": self._identity, "updates": updates}).save(path)

    def restore(self, path: Path) -> int:
        """Load a checkpoint of this run, and return its count of updates."""
        groups, notes = Checkpoint.load(path)
        if notes.get("run") != self._identity:
            raise holds_another_run(path.parent)
        for group, members in self._tensors().items():
            for name, tensor in members.items():
                tensor.copy_(torch.tensor(groups[group][name]))
        return int(notes["updates"])

    def _tensors(self) -> dict[str, dict[str, torch.Tensor]]:
        return {"weights": self.agent.state_dict(), **self._moments}


def train(run: PlannerRun, workers: int, work_dir: Path, report: ProgressReport) -> Agent:
    """Train an agent, resuming from the checkpoint in `work_dir` if there is one."""
    shared, path, total = GlobalAgent(run), work_dir / CHECKPOINT_NAME, run.profile.training.updates
    work_dir.mkdir(parents=True, exist_ok=True)
    saved_at = shared.restore(path) if path.exists() else 0

    context = torch.multiprocessing.get_context("spawn")
    claimed, applied = context.Value("q", saved_at), context.Value("q", saved_at)
    running = [
        context.Process(target=_work, args=(run, shared, claimed, applied), daemon=True)
        for _ in range(min(workers, total - saved_at))
    ]
    for process in running:
        process.start()
    try:
        while running:
            wait([process.sentinel for process in running], _POLL_SECONDS)
            if any(process.exitcode for process in running):
                raise UnavailableError(
                    "worker_failed", "a training worker failed; the same command resumes"
                )
            running = [process for process in running if process.exitcode != 0]
            if not running or applied.value >= saved_at + _UPDATES_BETWEEN_CHECKPOINTS:
                saved_at = applied.value
                shared.save(path, saved_at)
                report("A3C updates", saved_at, total)
    finally:
        for process in running:
            process.kill()
    return shared.agent


def _rate_factor(weight: torch.Tensor) -> float:
    """Return a layer's factor on the learning rate: lower if wide, or its noise would dominate."""
    inputs = weight.shape[-1]
    return float(inputs**-0.5 if inputs < _WIDE_LAYER_INPUTS else inputs**-0.8)


def _work(
    run: PlannerRun, shared: GlobalAgent, claimed: "Synchronized[int]", applied: "Synchronized[int]"
) -> None:
    """Run algorithm 1: copy the global weights, play, and apply the gradients to them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    training, leader = run.profile.training, multiprocessing.parent_process()
    local, optimiser = Agent(run.profile.architecture), shared.optimiser()
    while leader and leader.is_alive() and (update := _post_increment(claimed)) < training.updates:
        local.load_state_dict(shared.agent.state_dict())
        local.zero_grad()
        problem, rng = run.draw(update)
        episodes = actor_critic.play(local, problem, run.profile, rng)
        actor_critic.loss(local, episodes, training).backward()
        norm = torch.nn.utils.clip_grad_norm_(local.parameters(), training.max_gradient_norm)
        if norm.isfinite():
            for ours, theirs in zip(local.parameters(), shared.agent.parameters(), strict=True):
                theirs.grad = ours.grad
            rate = training.learning_rate * (1 - 0.9 * update / training.updates)
            for group in optimiser.param_groups:
                group["lr"] = rate * group["factor"]
            optimiser.step()
        _post_increment(applied)


def _post_increment(counter: "Synchronized[int]") -> int:
    with counter.get_lock():
        counter.value += 1
        return counter.value - 1
