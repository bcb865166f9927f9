"""The `train` command."""

import shlex
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from raise_cli import options, output, plan_training, workers
from service.core.errors import InvalidInputError
from service.models.profiles import EVOLUTION_PROFILES, PROFILES, ProfileName, with_changes
from service.planning.request import NetworkName
from simulator_client.files.traces.trace import REFERENCE_SPEED

if TYPE_CHECKING:
    from model_store import StoredModel
    from service.learning.offline.training_run import ScenarioSource

# These train the two parts of one model.
_OURS = ("default", "dispatch")
_POLICY_FLAGS = {"paper": "raise-paper", "default": "raise", "dispatch": "raise"}


def train(
    sources: options.Sources = None,
    out: Annotated[
        Path | None,
        typer.Option(
            help="The model store to add the result to.  "
            "[default: raise-training/models, or raise-training/PROFILE for a baseline]"
        ),
    ] = None,
    work_dir: Annotated[
        Path | None,
        typer.Option(
            help="Holds checkpoints. The same command resumes from them.  "
            "[default: raise-training/checkpoints/PROFILE]"
        ),
    ] = None,
    profile: Annotated[
        Literal[ProfileName, NetworkName],
        typer.Option(help="The method, and the settings to start from."),
    ] = "default",
    changes: options.Changes = None,
    machines: Annotated[
        str | None,
        typer.Option(
            metavar="AxB|FILE",
            help="Train for this pool alone, not for random ones. A planner needs prices.",
        ),
    ] = None,
    default_runtime: options.DefaultRuntime = None,
    reference_speed: options.ReferenceSpeed = REFERENCE_SPEED,
    recorded: Annotated[
        bool,
        typer.Option(help="Use the cores, memory and GPUs in workflow files, on --machines."),
    ] = True,
    seed: Annotated[int, typer.Option(min=0, help="Decides all that is random.")] = 0,
    local_workers: Annotated[
        int | None,
        typer.Option("--workers", min=1, help="Worker processes to start.  [default: one a core]"),
    ] = None,
    dask: options.Dask = None,
    json: output.Json = False,
) -> None:
    """Train an ensemble, one of its baselines, or a planning network. Resumable."""
    from simulator_client.workloads.curriculum import Curriculum, papers_offline_scenario
    from simulator_client.workloads.dispatch_curriculum import DispatchCurriculum
    from simulator_client.workloads.needs import require_a_machine_for_each
    from simulator_client.workloads.sources import Runtimes, load_with_machines

    out = out or Path("raise-training", "models" if profile in _OURS else profile)
    work_dir = work_dir or Path("raise-training/checkpoints", profile)
    runtimes, command = Runtimes(default_runtime, reference_speed), options.command_line()
    if profile == "tfp-rl" or profile == "rl-np":
        if dask:
            raise InvalidInputError(
                "conflicting_flags", f"{profile}'s workers share memory; use --workers, not --dask"
            )
        run = plan_training.prepare(profile, changes, sources, machines, runtimes, seed)
        options.warn_of_default_speed(reference_speed, machines if sources else None)
        out.mkdir(parents=True, exist_ok=True)
        model = plan_training.train(profile, run, local_workers, work_dir, command)
        use = ["plan", "WORKFLOW", "--method", profile]
        _publish(model, out, json, "share of the hypervolume", use)
        return

    workers.require_extra()
    is_dispatch = profile == "dispatch"
    named, pool = load_with_machines(
        sources or [],
        machines or None,
        runtimes,
        output.remark,
        with_needs=recorded,
        check_equipment=is_dispatch,
    )
    options.warn_of_default_speed(reference_speed, machines if sources else None)
    if pool:
        require_a_machine_for_each(named, pool)
    curriculum = DispatchCurriculum if is_dispatch else Curriculum
    source: ScenarioSource = curriculum([dag for _, dag in named], pool)
    if profile not in _OURS and not (named or pool):
        source = papers_offline_scenario

    trainer = _trainer(profile, changes or [], source, seed, work_dir, command)
    out.mkdir(parents=True, exist_ok=True)
    with workers.dask_executor(dask, local_workers) as executor, output.progress() as show:
        model = trainer(executor, show)
    if profile in _OURS:
        model = _with_what_is_there(model, out)
    use = ["serve", "--policy", _POLICY_FLAGS.get(profile, profile)]
    baseline = "the rule's" if is_dispatch else "eft's"
    _publish(model, out, json, f"mean flowtime over {baseline}", use)


def _trainer(
    profile: ProfileName,
    changes: list[str],
    source: "ScenarioSource",
    seed: int,
    work_dir: Path,
    command: str,
) -> Callable[[Executor, output.ShowProgress], "StoredModel"]:
    """Return the function that trains. A wrong setting is refused before torch is loaded."""
    from service.learning.offline.training_run import Run

    if profile in PROFILES:
        settings = with_changes(PROFILES[profile], changes)
        from service.learning.offline.pretraining import pretrain

        return partial(pretrain, Run(settings, source, seed, work_dir), command)
    evolution = with_changes(EVOLUTION_PROFILES[profile], changes)
    from service.learning.offline.evolution import evolve

    return partial(evolve, profile, Run(evolution, source, seed, work_dir), command)


def _with_what_is_there(model: "StoredModel", out: Path) -> "StoredModel":
    """Keep the other part of the store's newest model, so that one folder serves with both."""
    from model_store import ModelError, ModelStore
    from service.models.registry import with_other_part

    store = ModelStore(out)
    for version in store.versions()[-1:]:
        try:
            return with_other_part(model, store.load(version))
        except ModelError as error:
            output.remark(f"nothing is kept of {store.path(version)}: {error}")
    return model


def _publish(model: "StoredModel", out: Path, json: bool, measure: str, use: list[str]) -> None:
    from model_store import ModelStore

    store = ModelStore(out)
    manifest = store.publish(*model)
    folder = store.path(manifest.version)
    if json:
        output.print_json({"path": str(folder), **manifest.model_dump(mode="json")})
    else:
        rows = [
            (name.replace("_", " "), f"{score:.4f}")
            for name, score in manifest.scores.items()
            if not name.startswith(("assign_", "dispatch_"))  # Those of a part that was only kept.
        ]
        output.print_table(("score", measure), rows)
        print(f"Use it with: raise-scheduler {shlex.join([*use, '--model', str(folder)])}")
