"""The list of suites, and running the chosen ones.

To add a suite, write a module with `cases(options) -> Cases`, and name it in `MEASUREMENTS`.
"""

import os
import platform
from collections.abc import Collection, Sequence
from importlib import import_module

from service.core.errors import InvalidInputError
from service.simulation.scenario import Scenario
from simulator_client.bench.figures import Figure, Table
from simulator_client.bench.flowtime import learning
from simulator_client.bench.flowtime.close_up import close_up
from simulator_client.bench.flowtime.comparison import compare
from simulator_client.bench.flowtime.entrants import Entrant, learning_model, model_folders
from simulator_client.bench.flowtime.scenarios import COMPARISONS, build_suite, own_suite
from simulator_client.bench.frame import Cases, Options, Result

# Each suite's module, and the flags that it takes beside --only.
MEASUREMENTS = {
    "dispatch": ("flowtime.dispatching", "--files -n --seed --policy --model"),
    "shared": ("flowtime.shared", "--files -n --seed --policy --model"),
    "structure": ("flowtime.structure", "-n --seed"),
    "recorded": ("flowtime.recorded", "--files -n --seed --against"),
    "forecast": ("flowtime.expected_finishes", "-n --seed --policy --model"),
    "models": ("flowtime.stored_models", ""),
    "clusters": ("flowtime.clusters", "--files -n --seed"),
    "reference": ("flowtime.reference", "--files"),
    "dask-plugin": ("flowtime.dask_plugin", "--seed"),
    "snakemake": ("flowtime.snakemake_runs", "--seed"),
    "airflow": ("flowtime.airflow_runs", "--seed"),
    "histories": ("gain.replays", "--files"),
    "prediction": ("gain.real_run", ""),
    "long-histories": ("gain.long_histories", ""),
    "planning": ("planning.methods", "--files --seed"),
    "planning-latency": ("planning.latency", ""),
    "speed": ("speed.suite", ""),
    "throughput": ("speed.throughput", "--against"),
    "scaling": ("speed.scaling", ""),
    "release": ("speed.release", "--against"),
    "console": ("speed.console", ""),
    "isolation": ("speed.isolation", ""),
    "readers": ("speed.readers", ""),
    "soak": ("operations.soak.suite", "-n --seed --minutes"),
    "memory": ("operations.memory", "-n"),
    "takeover": ("operations.takeover", "-n"),
    "failover": ("operations.failover", ""),
    "backups": ("operations.backups", ""),
}
_POLICY_FLAGS = "--files -n --seed --policy --model"
FLAGS = {
    **dict.fromkeys(COMPARISONS, _POLICY_FLAGS),
    "learning": f"{_POLICY_FLAGS} --learning-budget",
    **{name: flags for name, (_, flags) in MEASUREMENTS.items()},
}


def check_flags(names: Sequence[str], given: Collection[str]) -> None:
    """Refuse an unknown suite, and a flag that none of the named suites takes."""
    for name in set(names) - set(FLAGS):
        raise InvalidInputError(
            "unknown_suite", f"no suite {name!r}; there are: {', '.join(FLAGS)}"
        )
    taken = " ".join(FLAGS[name] for name in names) if names else "-n --seed --policy --model"
    for flag in set(given) - set(taken.split()):
        takers = ", ".join(name for name, flags in FLAGS.items() if flag in flags.split())
        usable = ", ".join(dict.fromkeys(["--only", *taken.split()]))
        raise InvalidInputError(
            "conflicting_flags", f"{flag} needs --suite {takers}; this run takes {usable}"
        )


def run(chosen: Sequence[str] | Scenario, only: str, options: Options) -> Result:
    """Run the named suites, or compare policies on a scenario. Check all input before any work."""
    if isinstance(chosen, Scenario):
        names, suites = [], [own_suite(chosen)]
    else:
        names = list(dict.fromkeys(chosen))
        suites = [build_suite(name, options) for name in names if name in COMPARISONS]
    experiments = learning.experiments(options) if "learning" in names else []
    measurements: dict[str, Cases] = {
        name: import_module(f"{__package__}.{MEASUREMENTS[name][0]}").cases(options)
        for name in names
        if name in MEASUREMENTS
    }
    titles = [case.name for suite in suites for case in suite.cases] + [e.name for e in experiments]
    titles += [title for cases in measurements.values() for title in cases]
    if not any(only in title for title in titles):
        listed = "; ".join(dict.fromkeys(titles))
        raise InvalidInputError("unknown_case", f"no case has {only!r} in its name: {listed}")
    suites = [
        suite._replace(cases=cases, policies=("eft", *(options.policies or suite.policies)))
        for suite in suites
        if (cases := [case for case in suite.cases if only in case.name])
    ]
    experiments = [each for each in experiments if only in each.name]

    learners = options.policies or ["raise"]
    folders = model_folders(learners, options.model)
    entrants = {label: Entrant.named(label, folders) for s in suites for label in s.policies}
    models = {label: learning_model(label, folders) for label in learners if experiments}
    options.out.mkdir(parents=True, exist_ok=True)
    results: Result = {
        "stand_ins": not options.files and any("--files" in FLAGS[name] for name in names),
        "suites": [compare(suite, entrants, options) for suite in suites],
        "learning": learning.run(experiments, models, options) if experiments else [],
        "close_up": close_up(suites[0], entrants.values()) if suites else None,
    }
    measured = {
        name: measure(name, wanted, options)
        for name, cases in measurements.items()
        if (wanted := {title: case for title, case in cases.items() if only in title})
    }
    return {**results, "speed": measured.pop("speed", None), "measurements": measured}


def measure(suite: str, cases: Cases, options: Options) -> Result:
    found: list[Figure | Table] = []
    for number, (name, case) in enumerate(cases.items(), 1):
        options.remark(f"{suite} {number}/{len(cases)}: {name}")
        found += case
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    return {
        "machine": machine,
        "figures": [each.as_json() for each in found if isinstance(each, Figure)],
        "tables": [each._asdict() for each in found if isinstance(each, Table)],
    }
