"""`train`."""

import shlex
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raise_cli import options, output, workers
from service.learning.settings import EVOLUTION_PROFILES, PROFILES, ProfileName, with_changes
from simulator_client.traces.trace import REFERENCE_SPEED

if TYPE_CHECKING:
    from model_store import StoredModel
    from service.learning.training_run import ScenarioSource

_POLICY_FLAGS = {"paper": "raise-paper", "default": "raise"}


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
        ProfileName, typer.Option(help="The method, and the settings to start from.")
    ] = "default",
    changes: options.Changes = None,
    machines: Annotated[
        str | None,
        typer.Option(metavar="AxB|FILE", help="Train for this pool alone, not for random ones."),
    ] = None,
    default_runtime: options.DefaultRuntime = None,
    reference_speed: options.ReferenceSpeed = REFERENCE_SPEED,
    seed: Annotated[int, typer.Option(min=0, help="Decides all that is random.")] = 0,
    local_workers: options.Workers = None,
    dask: options.Dask = None,
    json: options.Json = False,
) -> None:
    """Train an ensemble, or one of the paper's baselines, in the simulator. Resumable."""
    from model_store import ModelStore
    from service.learning.training_run import Run
    from simulator_client.curriculum import Curriculum, papers_offline_scenario
    from simulator_client.machines import load_machines
    from simulator_client.sources import Runtimes, load_workflows

    workers.require_extra()
    pool = load_machines(machines, output.remark) if machines else []
    named = load_workflows(
        sources or [],
        Runtimes(default_runtime, reference_speed),
        output.remark,
        with_inputs=any(machine.bandwidth for machine in pool),
    )
    source: ScenarioSource = Curriculum([dag for _, dag in named], pool)
    if profile != "default" and not (named or pool):
        source = papers_offline_scenario
    out = out or Path("raise-training", "models" if profile == "default" else profile)
    work_dir = work_dir or Path("raise-training/checkpoints", profile)
    command = options.command_line()

    if profile in PROFILES:
        run = Run(with_changes(PROFILES[profile], changes or []), source, seed, work_dir)

        def learn(executor: Executor, show: output.ShowProgress) -> "StoredModel":
            from service.learning.pretraining import pretrain

            return pretrain(run, command, executor, show)
    else:
        settings = with_changes(EVOLUTION_PROFILES[profile], changes or [])

        def learn(executor: Executor, show: output.ShowProgress) -> "StoredModel":
            from service.learning.evolution import evolve

            return evolve(profile, Run(settings, source, seed, work_dir), command, executor, show)

    out.mkdir(parents=True, exist_ok=True)
    with workers.dask_executor(dask, local_workers) as executor, output.progress() as show:
        model = learn(executor, show)
    store = ModelStore(out)
    manifest = store.publish(*model)
    folder = store.path(manifest.version)
    if json:
        output.print_json({"path": str(folder), **manifest.model_dump(mode="json")})
    else:
        rows = [(name.replace("_", " "), f"{score:.4f}") for name, score in manifest.scores.items()]
        output.print_table(("score", "mean flowtime over eft's"), rows)
        flags = ["--policy", _POLICY_FLAGS.get(profile, profile), "--model", str(folder)]
        print(f"Use it with: raise-scheduler serve {shlex.join(flags)}")
