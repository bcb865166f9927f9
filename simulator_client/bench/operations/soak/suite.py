"""The soak suite's cases, its bounds, and the figures that say whether a soak has passed."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from simulator_client.bench.figures import Figure, Table
from simulator_client.bench.frame import Cases, Options
from simulator_client.bench.harness.servers import available_stores
from simulator_client.bench.operations.soak.deployment import Deployment, unexpected_errors
from simulator_client.bench.operations.soak.ledger import VIOLATIONS
from simulator_client.bench.operations.soak.run import ENGINES_GROWTH, Outcome, Plan, Soak

# The most that each may take at any time, in MiB. The store is SQLite's data folder with its
# models, or what Redis counts as used. The engines share the command's process with the ledger.
BOUNDS_MIB = {
    "server": 400,
    "learner": 1200,
    "snapshots' process": 400,
    "store": 300,
    "Redis process": 500,
    ENGINES_GROWTH: 100,
}

_DEFAULT_MINUTES, _MINUTES_A_ROUND, _WORKFLOWS_A_MINUTE = 60, 10, 50
_SERVER_FLAGS = (
    # A round of learning is cut short, so that it can reach its verdict between two kills.
    *("--learner-cpu", "0.3", "--set", "replay.generations=8"),
    *("--set", "gate.fewest_streams=3", "--set", "gate.most_streams=3"),
    # The audit's reads would keep a forecast running, on a core of its own.
    "--no-forecasts",
)


def cases(options: Options) -> Cases:
    plan = plan_for(options)
    return {store: _on_store(store, plan, options) for store in available_stores(options.remark)}


def plan_for(options: Options) -> Plan:
    workflows = options.workflows or 0
    minutes = options.minutes or (0 if workflows else _DEFAULT_MINUTES)
    rounds = round(max(minutes, workflows / _WORKFLOWS_A_MINUTE) / _MINUTES_A_ROUND)
    return Plan(60 * minutes, workflows, max(1, rounds), _SERVER_FLAGS, options.seed or 0)


def _on_store(store: str, plan: Plan, options: Options) -> Iterator[Figure | Table]:
    logs = options.out / f"soak-{store}"
    logs.mkdir(parents=True, exist_ok=True)
    options.remark(f"The servers' and engines' logs are in {logs}")
    with _client_log(logs / "engines.log"), Deployment(store, plan.flags, logs) as deployment:
        outcome = Soak(deployment, plan, options.remark).run()
        log_lines = deployment.log_lines()
    yield from tables(store, outcome)
    found = [each._replace(name=f"{store}: {each.name}") for each in figures(outcome, log_lines)]
    missed = "; ".join(each.name for each in found if each.met is False)
    options.remark(f"The soak has FAILED. {missed}" if missed else f"The soak on {store} passed.")
    yield from found


def figures(outcome: Outcome, log_lines: Sequence[str]) -> Iterator[Figure]:
    ledger = outcome.ledger
    yield Figure("duration", outcome.seconds / 60, "minutes")
    yield Figure("the servers' CPU time", outcome.server_cpu_seconds, "s")
    yield Figure("workflows", ledger.workflows_added, "")
    for ending, count in sorted(ledger.endings.items(), key=lambda item: -item[1]):
        yield Figure(f"tasks {ending}", count, "")
    for resource, count in ledger.tight_starts.items():
        yield Figure(f"starts that left no room for a like task, in {resource}", count, "")
    for violation in VIOLATIONS:
        note = ledger.first_violation.get(violation, "")
        yield Figure(violation, ledger.violations[violation], "", target=0, note=note[:200])
    yield Figure("ended early", int(bool(outcome.breakdown)), "", target=0, note=outcome.breakdown)
    errors = unexpected_errors(log_lines)
    yield Figure("errors in the servers' logs", len(errors), "", target=0, note="".join(errors[:1]))
    yield Figure("windows learned", outcome.windows, "")
    yield Figure(
        "windows learned after the last fault", outcome.windows_after_faults, "", None, 1, "less"
    )
    verdicts = Counter(
        verdict
        for line in log_lines
        for verdict in ("promoted", "refused", "discarded")
        if '"gate_verdict"' in line and f" is {verdict}:" in line
    )
    yield Figure("verdicts of the gate", verdicts.total(), "")
    yield Figure("promotions", verdicts["promoted"], "")
    for name, bound in BOUNDS_MIB.items():
        if name in outcome.peaks:
            yield Figure(f"peak of the {name}", outcome.peaks[name], "MiB", target=bound)


def tables(store: str, outcome: Outcome) -> Iterator[Table]:
    """Tabulate the peak sizes over each tenth of the soak, and the faults."""
    sizes = [name for name in BOUNDS_MIB if name in outcome.peaks]
    columns = ["seconds", "tasks", "windows", *sizes]
    yield Table(
        [f"{store}: seconds", "tasks", "windows", *(f"{name} (MiB)" for name in sizes)],
        [[f"{row[name]:,.0f}" if name in row else "-" for name in columns] for row in outcome.rows],
    )
    yield Table(
        [f"{store}: fault", "times", "longest from its start until every engine went on (s)"],
        [[name, str(len(s)), f"{max(s):.1f}"] for name, s in sorted(outcome.recoveries.items())],
    )


@contextmanager
def _client_log(path: Path) -> Iterator[None]:
    """Write the adapter kit's warnings to a file, since each kill brings one from each engine."""
    logger, handler = logging.getLogger("raise_client"), logging.FileHandler(path, "w")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()
