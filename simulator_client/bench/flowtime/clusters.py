"""Wrong hints and deferring: `python -m simulator_client.bench.flowtime.clusters FOLDER [CASE ...]`.

FOLDER holds the public workflow files. Each finished run is kept in `build/clusters/`, so that a
stopped benchmark resumes; delete that folder to start again.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

from model_store import write_atomically
from raise_cli.output import print_table, remark
from raise_cli.scenario_flags import ScenarioFlags
from service.models.loading import Model
from service.policies.rules import EFT
from simulator_client.bench.flowtime.reference import WORKFLOWS, synthetic
from simulator_client.replay.runs import run_in_process

RESULTS = Path("build/clusters")
SEEDS = (1, 2, 3)


def cases(folder: Path) -> dict[str, ScenarioFlags]:
    usual = ScenarioFlags(synthetic(folder, WORKFLOWS), "6x4", 1500, [18])
    large = synthetic(folder, [f"{name.partition('_')[0]}_100" for name in WORKFLOWS])
    return {
        "slow": replace(usual, slow=[f"s96-{number}=0.25" for number in (1, 2, 3)]),
        "types": replace(usual, hide="workloads"),
        "noise": replace(usual, noise=0.5),
        "defer": replace(usual, sources=large, rates=[9], ask="defer"),
    }


def mean_flowtimes(name: str, flags: ScenarioFlags) -> dict[str, float]:
    path = RESULTS / f"{name}-{flags.seed}.json"
    if not path.exists():
        remark(f"{name}, seed {flags.seed}")
        run = run_in_process(flags.scenario(), Model.load().ensemble(), [EFT], lambda *_: None)
        RESULTS.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(run.report).encode())
    report = json.loads(path.read_text())
    return {"ours": report["mean_flowtime"], **report["rules"]}


def main(folder: Path, names: list[str]) -> None:
    rows = []
    for name, flags in cases(folder).items():
        if names and name not in names:
            continue
        runs = [mean_flowtimes(name, replace(flags, seed=seed)) for seed in SEEDS]
        truth = "eft-on-truth" if "eft-on-truth" in runs[0] else "eft"
        for policy in runs[0].keys() - {truth}:
            overall = sum(run[policy] for run in runs) / sum(run[truth] for run in runs)
            each = [f"{run[policy] / run[truth]:.3f}" for run in runs]
            rows.append((f"{name}: {policy}", f"{overall:.3f}", *each))
    headings = ("over eft that knows the truth", "all", *(f"seed {seed}" for seed in SEEDS))
    print_table(headings, sorted(rows))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])
