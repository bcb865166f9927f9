"""`train`."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from raise_cli import options, output
from service.core.errors import InvalidInputError
from service.learning.settings import PROFILES, Profile, ProfileName
from simulator_client.traces.trace import REFERENCE_SPEED


def train(
    sources: options.Sources = None,
    out: Annotated[Path, typer.Option(help="The model store to add the result to.")] = Path(
        "raise-training/models"
    ),
    work_dir: Annotated[
        Path, typer.Option(help="Holds checkpoints. The same command resumes from them.")
    ] = Path("raise-training/checkpoints"),
    profile: Annotated[ProfileName, typer.Option(help="The settings to start from.")] = "default",
    changes: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="GROUP.NAME=VALUE", help="Change a setting: training.ppo_rounds=8."
        ),
    ] = None,
    machines: Annotated[
        str | None,
        typer.Option(metavar="AxB|FILE", help="Train for this pool alone, not for random ones."),
    ] = None,
    default_runtime: options.DefaultRuntime = None,
    reference_speed: options.ReferenceSpeed = REFERENCE_SPEED,
    seed: Annotated[int, typer.Option(min=0, help="Decides all that is random.")] = 0,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Processes to use.  [default: one a core]")
    ] = None,
    json: options.Json = False,
) -> None:
    """Pre-train an ensemble in the simulator: imitation, then PPO. Resumable."""
    from model_store import ModelStore
    from service.learning.training_run import TrainingRun
    from simulator_client.curriculum import Curriculum
    from simulator_client.machines import load_machines
    from simulator_client.sources import Runtimes, load_workflows

    settings = _changed(PROFILES[profile], changes or [])
    named = load_workflows(sources or [], Runtimes(default_runtime, reference_speed), output.remark)
    pool = load_machines(machines, output.remark) if machines else []
    curriculum = Curriculum([dag for _, dag in named], pool)
    out.mkdir(parents=True, exist_ok=True)

    from service.learning.pretraining import pretrain

    run = TrainingRun(settings, curriculum, seed, work_dir)
    command = shlex.join(["raise-scheduler", *sys.argv[1:]])
    with output.progress() as show:
        model = pretrain(run, command, workers or os.cpu_count() or 1, show)
    store = ModelStore(out)
    manifest = store.publish(*model)
    folder = store.path(manifest.version)
    if json:
        output.print_json({"path": str(folder), **manifest.model_dump(mode="json")})
    else:
        rows = [(name.replace("_", " "), f"{score:.4f}") for name, score in manifest.scores.items()]
        output.print_table(("score", "mean flowtime over eft's"), rows)
        print(f"Use it with: raise-scheduler serve --model {shlex.quote(str(folder))}")


def _changed(profile: Profile, changes: list[str]) -> Profile:
    groups = profile.model_dump()
    for change in changes:
        path, _, value = change.partition("=")
        group, _, name = path.partition(".")
        if name not in groups.get(group, {}):
            known = ", ".join(f"{group}.{name}" for group in groups for name in groups[group])
            raise InvalidInputError("unknown_setting", f"no setting {path!r}; there are: {known}")
        groups[group][name] = value
    try:
        return Profile.model_validate(groups)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise InvalidInputError("invalid_setting", f"--set {place}: {problem['msg']}") from None
