"""The scenarios of the suites that compare policies, and each suite's usual policies."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from service.core.specs import MachineSpec
from service.simulation.scenario import Scenario
from simulator_client.bench.frame import Options, find_file
from simulator_client.files.machines import paper_machines
from simulator_client.workloads.arrivals import NamedDag, poisson_arrivals
from simulator_client.workloads.sources import DEFAULT_SHAPES, Runtimes, load_workflows

COMPARISONS = ("paper", "loaded", "held-out", "baselines", "ablations")

_OURS = ("raise", "teacher", "eft-ranked")
_BASELINES = (*_OURS, "raise-paper", "goodrl", "gphh", "erl-dws", "heft", "peft", "est")
_ABLATIONS = (
    "raise",
    "raise:voting.aggregation=value",
    "raise:voting.aggregation=probability",
    "raise:voting.critic_sets=adaptive",
    "raise:architecture.members=3",
    "raise:architecture.members=1",
    "teacher",
)

PAPER_FILES = ("CyberShake_30.xml", "Montage_25.xml", "Inspiral_30.xml", "Sipht_30.xml")
_PAPER_RATES = ((5.4, 7.2, 9), (5.4, 9, 12.6), (9, 7.2, 5.4), (12.6, 9, 5.4))
_LOADED_RATES = ((36,), (54,), (18, 36, 54))
PAPER_WORKFLOWS = 20_000
# For each pool and those rates, the lowest mean flowtime of any method in the paper's Table 1.
_BEST_PUBLISHED = {
    (6, 4): (292.96, 298.30, 286.81, 292.16),
    (5, 7): (390.07, 394.28, 386.40, 389.24),
    (4, 10): (516.76, 517.58, 503.91, 503.02),
}

# No family of these is in training, and neither is any of the pools.
_HELD_OUT_FILES = {
    "Epigenomics (synthetic)": "Epigenomics_46.xml",
    "BLAST": "blast-chameleon-small-001.json",
    "Epigenomics": "epigenomics-chameleon-hep-1seq-50k-001.json",
    "eager": "eager-nextflow-chameleon-001.json",
    "SoyKB": "soykb-chameleon-10fastq-10ch-001.json",
    "Seismology": "seismology-chameleon-100p-001.json",
    "BWA": "bwa-chameleon-small-001.json",
    "methylseq": "methylseq-dirt02-001.json",
    "1000Genome": "1000genome-chameleon-8ch-250k-001.json",
    "Cycles": "cycles-chameleon-1l-1c-9p-001.json",
    "SRA search": "srasearch-chameleon-20a-001.json",
    "taxprofiler": "taxprofiler-dirt02-001.json",
}
_HELD_OUT_SHAPES = tuple(f"epigenomics:{size}" for size in (24, 46, 73, 100))
# Each machine's speed and slots.
_HELD_OUT_POOLS = {
    "7 speeds": [(8 * 1.5**step, 1) for step in range(7) for _ in range(4)],
    "4 nodes": [(8.0 * 2**step, 8) for step in range(4)],
    "2 tiers": [(8.0, 1)] * 30 + [(48.0, 1)] * 3,
    "48 speeds": [(8 * 8 ** (step / 47), 1) for step in range(48)],
}
_HELD_OUT_LOADS = (0.3, 0.5, 0.7)
_OWN_LOAD_FACTORS = (0.5, 1.0, 1.5)


class Case(NamedTuple):
    name: str
    scenario: Scenario
    best_published: float | None = None


class Suite(NamedTuple):
    name: str
    cases: list[Case]
    policies: Sequence[str]


def load(
    options: Options, files: Sequence[str], stand_ins: Sequence[str], with_inputs: bool = False
) -> list[NamedDag]:
    """Load these public workflow files, or without `--files` generate the stand-ins."""
    folder = options.files
    sources = [str(find_file(folder, name)) for name in files] if folder else stand_ins
    return load_workflows(sources, Runtimes(), options.remark, with_inputs)


def papers_workflows(options: Options) -> list[NamedDag]:
    return load(options, PAPER_FILES, DEFAULT_SHAPES)


def build_suite(name: str, options: Options) -> Suite:
    if name == "held-out":
        return Suite(name, _held_out_cases(options), _OURS)
    dags = papers_workflows(options)

    def case(pool: tuple[int, int], rates: Sequence[float], count: int) -> Case:
        count = options.workflows or count
        arrivals = poisson_arrivals(dags, count, rates, options.seed)
        published = None
        is_the_papers = options.files and options.seed is None and count == PAPER_WORKFLOWS
        if is_the_papers and rates in _PAPER_RATES:
            published = _BEST_PUBLISHED[pool][_PAPER_RATES.index(rates)]
        title = f"{pool[0]}x{pool[1]} at {', '.join(map(str, rates))}"
        return Case(title, Scenario(paper_machines(*pool), arrivals), published)

    if name in ("paper", "loaded"):
        all_rates = _PAPER_RATES if name == "paper" else _LOADED_RATES
        cases = [case(pool, r, PAPER_WORKFLOWS) for pool in _BEST_PUBLISHED for r in all_rates]
        return Suite(name, cases, _OURS)
    few = [((6, 4), _PAPER_RATES[0]), ((5, 7), (36,)), ((4, 10), (54,))]
    cases = [case(pool, rates, 1000) for pool, rates in few]
    return Suite(name, cases, _BASELINES if name == "baselines" else _ABLATIONS)


def own_suite(scenario: Scenario) -> Suite:
    """Return a user's scenario as it is, and with its workflows arriving less and more often."""
    cases = [
        Case(
            "as given" if factor == 1 else f"{factor:g} times the arrivals",
            replace(scenario, arrivals=[a.moved_to(a.time / factor) for a in scenario.arrivals]),
        )
        for factor in _OWN_LOAD_FACTORS
    ]
    return Suite("yours", cases, _OURS)


def at_load(
    dags: Sequence[NamedDag],
    machines: Sequence[MachineSpec],
    share: float,
    count: int,
    seed: int | None,
) -> Scenario:
    """Return a scenario whose arrivals keep this share of the capacity busy."""
    capacity = sum((machine.speed or 1.0) * machine.slots for machine in machines)
    rate = 3600 * share * capacity / fmean(dag.total_work for _, dag in dags)
    return Scenario(machines, poisson_arrivals(dags, count, [rate], seed))


def _held_out_cases(options: Options) -> list[Case]:
    """Give each of the twelve families its own pair of a pool and a load."""
    dags = load(options, list(_HELD_OUT_FILES.values()), _HELD_OUT_SHAPES)
    families = _HELD_OUT_FILES if options.files else _HELD_OUT_SHAPES
    pools, cases = list(_HELD_OUT_POOLS.items()), []
    for number, (family, dag) in enumerate(zip(families, dags, strict=True)):
        pool, sizes = pools[number % len(pools)]
        share = _HELD_OUT_LOADS[number % len(_HELD_OUT_LOADS)]
        machines = [MachineSpec(f"m{i}", speed, slots) for i, (speed, slots) in enumerate(sizes)]
        scenario = at_load([dag], machines, share, options.workflows or 2000, options.seed)
        cases.append(Case(f"{family} on {pool}", scenario))
    return cases
