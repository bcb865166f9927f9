"""The rules against the reference figures: `python -m simulator_client.bench.flowtime.reference FOLDER [RULE ...]`.

FOLDER holds the workflow files and the reference figures, at any depth. Each finished run is kept
in `build/reference/`, so that a stopped benchmark resumes; delete that folder to start again.
"""

import csv
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from model_store import write_atomically
from raise_cli.output import print_table, remark
from raise_cli.scenario_flags import ScenarioFlags
from service.policies.rules import EFT, RULES
from service.simulation.in_process import simulate
from service.simulation.scenario import Scenario

WORKFLOWS = ("CyberShake_30", "Montage_25", "Inspiral_30", "Sipht_30")
RESULTS = Path("build/reference")
# Each rule's column of scenarios.csv, and the relative difference allowed.
COLUMNS = {
    "eft": ("eft", 0.001),
    "heft": ("published_heft", 0.01),
    "peft": ("published_peft", 0.01),
    "est": ("published_est", 0.01),
}


def _find(folder: Path, name: str) -> Path:
    return min(folder.rglob(name), default=None) or sys.exit(f"{folder} has no {name}")


def synthetic(folder: Path, names: Sequence[str]) -> list[str]:
    return [str(_find(folder, f"{name}.xml")) for name in names]


def scenario(folder: Path, machines: str, rates: str, count: int) -> Scenario:
    files = synthetic(folder, WORKFLOWS)
    return ScenarioFlags(files, machines, count, [float(r) for r in rates.split()]).scenario()


def read_rows(folder: Path, name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(_find(folder, name).read_text().splitlines()))


def main(folder: Path, rules: list[str]) -> int:
    expected = [float(row["flowtime"]) for row in read_rows(folder, "eft_6x4_200.csv")]
    found = simulate(scenario(folder, "6x4", "9", len(expected)), EFT).flowtimes
    largest = max(abs((a or 0) - b) for a, b in zip(found, expected, strict=True))
    print(f"{len(expected)} flowtimes under eft: the largest difference is {largest:g} s")
    passed = largest < 1e-9

    RESULTS.mkdir(parents=True, exist_ok=True)
    table = []
    for rule in rules or COLUMNS:
        (column, allowed), path = COLUMNS[rule], RESULTS / f"{rule}.json"
        means = json.loads(path.read_text()) if path.exists() else {}
        differences = []
        for row in (row for row in read_rows(folder, "scenarios.csv") if row[column]):
            machines, rates = row["machines"], row["rates_per_hour"]
            key = f"{rule} on {machines} at {rates}"
            if key not in means:
                remark(key)
                stream = scenario(folder, machines, rates, 20_000)
                means[key] = simulate(stream, RULES[rule]).mean_flowtime
                write_atomically(path, json.dumps(means).encode())
            differences.append(abs(means[key] / float(row[column]) - 1))
        passed &= max(differences) <= allowed
        table.append((rule, str(len(differences)), f"{max(differences):.3%}", f"{allowed:.1%}"))
    print_table(("rule", "scenarios", "largest difference", "allowed"), table)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]) if len(sys.argv) > 1 else __doc__)
