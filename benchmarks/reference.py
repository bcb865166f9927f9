"""The rules against the reference figures: `python -m benchmarks.reference FOLDER`.

FOLDER holds `workflows/synthetic/` and `reference/`. Each finished run is kept in
`build/reference.json`, so that a stopped benchmark resumes; delete that file to start again.
"""

import csv
import json
import sys
from pathlib import Path

from model_store import write_atomically
from raise_cli.output import print_table, remark
from raise_cli.scenarios import build_scenario
from service.policies.rules import EFT, RULES
from service.simulation.in_process import simulate
from service.simulation.scenario import Scenario

WORKFLOWS = ("CyberShake_30", "Montage_25", "Inspiral_30", "Sipht_30")
RESULTS = Path("build/reference.json")
# Each rule's column of scenarios.csv, and the relative difference allowed.
COLUMNS = {
    "eft": ("eft", 0.001),
    "eft-ranked": ("eft_ranked", 0.01),
    "heft": ("published_heft", 0.01),
    "peft": ("published_peft", 0.01),
    "est": ("published_est", 0.01),
}


def scenario(folder: Path, machines: str, rates: str, count: int) -> Scenario:
    files = [str(folder / "workflows" / "synthetic" / f"{name}.xml") for name in WORKFLOWS]
    return build_scenario(files, machines, count, [float(rate) for rate in rates.split()])


def read_rows(folder: Path, name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((folder / "reference" / name).read_text().splitlines()))


def main(folder: Path) -> int:
    expected = [float(row["flowtime"]) for row in read_rows(folder, "eft_6x4_200.csv")]
    found = simulate(scenario(folder, "6x4", "9", len(expected)), EFT).flowtimes
    largest = max(abs(a - b) for a, b in zip(found, expected, strict=True))
    print(f"{len(expected)} flowtimes under eft: the largest difference is {largest:g} s")
    passed = largest < 1e-9

    RESULTS.parent.mkdir(exist_ok=True)
    means = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    table = []
    for rule, (column, allowed) in COLUMNS.items():
        differences = []
        for row in (row for row in read_rows(folder, "scenarios.csv") if row[column]):
            machines, rates = row["machines"], row["rates_per_hour"]
            key = f"{rule} on {machines} at {rates}"
            if key not in means:
                remark(key)
                stream = scenario(folder, machines, rates, 20_000)
                means[key] = simulate(stream, RULES[rule]).mean_flowtime
                write_atomically(RESULTS, json.dumps(means).encode())
            differences.append(abs(means[key] / float(row[column]) - 1))
        passed &= max(differences) <= allowed
        table.append((rule, str(len(differences)), f"{max(differences):.3%}", f"{allowed:.1%}"))
    print_table(("rule", "scenarios", "largest difference", "allowed"), table)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
