"""Pre-training of one actor and its critic: imitation, then PPO, a round at a time.

A dispatching actor has the form of its teacher. So it does not imitate, but searches on from there.
"""

from dataclasses import asdict, dataclass, field
from math import inf, isfinite

import numpy as np
import torch
from torch.optim import Adam, Optimizer

from service.learning import ppo
from service.learning.offline import imitation
from service.learning.offline.checkpoints import Checkpoint
from service.learning.offline.dispatch_search import search_alone, validation_score
from service.learning.offline.training_run import Stage, TrainingRun
from service.learning.rollouts import GreedyActors, SamplingActors, SamplingDispatcher, StudentActor
from service.policies.arrays import Floats
from service.policies.baselines.teacher import TeacherWeights
from service.policies.ensemble.networks import Actor, Critic, load_weights, new_actor, weights_of
from service.simulation.in_process import simulate

_PPO_EPOCHS = 2
# In decisions for each task. Under overload, a waiting task is decided about again and again.
_LONGEST_TRAJECTORY = 3
# The critic starts from nothing, so it learns fast, and alone for the first share of the rounds.
_CRITIC_LEARNING_RATE = 2e-3
_CRITIC_WARMUP_SHARE = 0.25
# A dispatching teacher is its search's last checkpoint.
AnyTeacher = TeacherWeights | Checkpoint | None


@dataclass
class MemberProgress:
    rounds_done: int = 0
    # Flowtime over the rule's on the validation scenarios: after imitation, then during PPO.
    validations: list[float] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)


def train_one_round(
    run: TrainingRun, member: int, teacher: AnyTeacher, checkpoint: Checkpoint | None
) -> Checkpoint:
    """Return the member's checkpoint after one more round. Only the run's seed affects it."""
    torch.set_num_threads(1)
    trainer = _MemberTrainer(run, member)
    if checkpoint:
        trainer.restore(checkpoint)
    trainer.train_round(teacher)
    return trainer.checkpoint()


class _MemberTrainer:
    def __init__(self, run: TrainingRun, member: int) -> None:
        self._run = run
        self._member = member
        self._settings = run.profile.training
        torch.manual_seed(int(run.rng(Stage.INITIAL_WEIGHTS, member).integers(2**62)))
        self._actor = new_actor(run.profile.architecture)
        self._critic = Critic(run.profile.architecture)
        self._best_actor = weights_of(self._actor)
        self._optimizers = {
            "imitation": Adam(self._actor.parameters()),
            "ppo": Adam(self._actor.parameters(), self._settings.ppo_learning_rate),
            "regression": Adam(self._critic.parameters(), _CRITIC_LEARNING_RATE),
        }
        self._progress = MemberProgress()

    def train_round(self, teacher: AnyTeacher) -> None:
        settings, done = self._settings, self._progress.rounds_done
        rng = self._run.rng(Stage.MEMBER_ROUND, self._member, done)
        ppo_round = done - settings.imitation_rounds
        if ppo_round >= 0:
            self._reinforce(ppo_round, rng)
        elif isinstance(teacher, Checkpoint):
            self._search(teacher, done)
        else:
            self._imitate(teacher, done / settings.imitation_rounds, rng)
        self._progress.rounds_done += 1
        ppo_done = ppo_round + 1
        due = ppo_done >= 0 and ppo_done % settings.ppo_rounds_per_validation == 0
        if due or ppo_done == settings.ppo_rounds:
            self._keep_if_best()

    def _search(self, teacher: Checkpoint, done: int) -> None:
        total, rounds = self._settings.member_generations, self._settings.imitation_rounds
        generations = range(done * total // rounds, (done + 1) * total // rounds)
        actor = weights_of(self._actor) if done else teacher.groups["actor"]
        load_weights(
            self._actor, search_alone(self._run, teacher, actor, self._member, generations)
        )

    def _imitate(
        self, teacher: TeacherWeights | None, share_done: float, rng: np.random.Generator
    ) -> None:
        architecture, settings = self._run.profile.architecture, self._settings
        assert isinstance(self._actor, Actor)
        if teacher and not share_done and architecture.features == "default":
            priming_rng = self._run.rng(Stage.PRIMING, self._member)
            imitation.prime(self._actor, teacher, self._run, priming_rng)
        student = StudentActor(architecture, self._actor, teacher)
        for scenario in self._run.scenarios(settings.scenarios_per_round, rng):
            simulate(scenario, student)
        optimizer, decay = self._optimizers["imitation"], imitation.cosine_decay(share_done)
        optimizer.param_groups[0]["lr"] = settings.imitation_learning_rate * decay
        imitation.imitate(self._actor, optimizer, student, rng)

    def _reinforce(self, ppo_round: int, rng: np.random.Generator) -> None:
        profile, actor, critic = self._run.profile, self._actor, self._critic
        epochs = dict.fromkeys(("actor_epochs", "critic_epochs"), _PPO_EPOCHS)
        update = profile.update.model_copy(update=epochs)
        trajectories = []
        for scenario in self._run.scenarios(self._settings.scenarios_per_round, rng):
            policy = (
                SamplingDispatcher(profile.architecture, actor, rng)
                if profile.part == "dispatch"
                else SamplingActors(profile.architecture, [actor], rng)
            )
            simulate(scenario, policy)
            trajectories.append(policy.transitions[: _LONGEST_TRAJECTORY * scenario.task_count])
        experience = ppo.Experience(trajectories, [critic], update)
        ppo.update_critic(critic, self._optimizers["regression"], experience, update, rng)
        if ppo_round >= int(_CRITIC_WARMUP_SHARE * self._settings.ppo_rounds):
            optimizer, control = self._optimizers["ppo"], ppo.GradientControl(enabled=False)
            steps = ppo.update_actor(actor, optimizer, control, experience, update, rng)
            self._progress.gradient_norms += filter(isfinite, (s.gradient_norm for s in steps))

    def _keep_if_best(self) -> None:
        if self._run.profile.part == "dispatch":
            score = validation_score(self._run, weights_of(self._actor))
        else:
            policy = GreedyActors(self._run.profile.architecture, [self._actor])
            score = self._run.score(policy, Stage.VALIDATION)
        if score < min(self._progress.validations, default=inf):
            self._best_actor = weights_of(self._actor)
        self._progress.validations.append(score)

    def checkpoint(self) -> Checkpoint:
        groups = {
            "actor": weights_of(self._actor),
            "best_actor": self._best_actor,
            "critic": weights_of(self._critic),
            **{name: _moments_of(optimizer) for name, optimizer in self._optimizers.items()},
        }
        return Checkpoint(groups, asdict(self._progress))

    def restore(self, checkpoint: Checkpoint) -> None:
        load_weights(self._actor, checkpoint.groups["actor"])
        load_weights(self._critic, checkpoint.groups["critic"])
        self._best_actor = checkpoint.groups["best_actor"]
        for name, optimizer in self._optimizers.items():
            _load_moments(optimizer, checkpoint.groups.get(name, {}))
        self._progress = MemberProgress(**checkpoint.notes)


def _moments_of(optimizer: Optimizer) -> dict[str, Floats]:
    return {
        f"{parameter}.{name}": tensor.numpy()
        for parameter, moments in optimizer.state_dict()["state"].items()
        for name, tensor in moments.items()
    }


def _load_moments(optimizer: Optimizer, arrays: dict[str, Floats]) -> None:
    saved = optimizer.state_dict()
    for key, array in arrays.items():
        parameter, name = key.split(".")
        saved["state"].setdefault(int(parameter), {})[name] = torch.tensor(array)
    optimizer.load_state_dict(saved)
