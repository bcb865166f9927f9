"""The histories suite: how near a replay comes to a recorded run that it was not fitted on."""

from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from statistics import median

from service.core.errors import InvalidInputError
from simulator_client.bench.figures import Figure, Table
from simulator_client.bench.frame import Cases, Options
from simulator_client.files.histories.history import History
from simulator_client.files.walking import read_histories
from simulator_client.gain.cluster import work_out_cluster
from simulator_client.gain.model import Model, build_model
from simulator_client.gain.period import DEFAULT_TASKS, choose_period
from simulator_client.gain.prediction import replayed_flowtime
from simulator_client.gain.summary import summarise

_TARGET = 10.0


def cases(options: Options) -> Cases:
    return {"replays": _replays(options), "predictions": _predictions(options)}


def _pipelines(options: Options) -> dict[str, list[Path]]:
    """Return each pipeline's runs: the files whose names differ only after the last `-`."""
    pipelines: dict[str, list[Path]] = {}
    for path in sorted(options.files.rglob("histories/*-*")) if options.files else ():
        pipelines.setdefault(path.name.rpartition("-")[0], []).append(path)
    if not any(len(runs) > 1 for runs in pipelines.values()):
        raise InvalidInputError(
            "missing_file",
            "this suite needs --files FOLDER, with a folder `histories` that has two runs of each "
            "pipeline, such as rnaseq-1.csv and rnaseq-2.csv",
        )
    return pipelines


def _read(path: Path) -> History:
    [history] = read_histories([path], print)
    return history


def _model(path: Path, fitted: Model | None = None) -> Model:
    history = _read(path)
    period = choose_period(history.runs, DEFAULT_TASKS)
    if fitted is None:
        return build_model(history, period, work_out_cluster(history))
    return build_model(history, period, fitted.cluster, fitted.delays)


def _replays(options: Options) -> Iterator[Figure | Table]:
    ways = ("machines and delays from the other run", "everything from the other run")
    rows, errors = [], []
    for runs in _pipelines(options).values():
        for fitted_on, checked_on in permutations(runs, 2):
            fitted = _model(fitted_on)
            checked = _model(checked_on, fitted)
            recorded = checked.recorded or 0.0
            errors.append([replayed_flowtime(each) / recorded - 1 for each in (checked, fitted)])
            name = checked_on.name.partition(".")[0]
            rows.append([name, f"{recorded:,.0f}", *(f"{error:+.1%}" for error in errors[-1])])
    yield Table(["checked on", "recorded (s)", *ways], rows)
    for way, each in zip(ways, zip(*errors, strict=True), strict=True):
        note = f"at worst {max(map(abs, each)):.1%}"
        error = 100 * median(map(abs, each))
        yield Figure(f"median error, {way}", error, "%", target=_TARGET, note=note)


def _predictions(options: Options) -> Iterator[Table]:
    rows = []
    for path in (path for runs in _pipelines(options).values() for path in runs):
        history = _read(path)
        found = summarise(history, work_out_cluster(history), DEFAULT_TASKS).prediction
        low, middle, high = (each / found.today for each in found.ours)
        smaller = [each.today for each in found.what_ifs if each.kind == "requests"]
        rows.append(
            [
                path.name.partition(".")[0],
                f"{found.error or 0.0:+.1%}",
                f"{middle:.2f} ({low:.2f} to {high:.2f})",
                found.verdict,
                f"{min(found.rules.values()) / found.today:.2f}",
                f"{smaller[0] / found.today:.2f}" if smaller else "",
            ]
        )
    yield Table(["run", "own check", "RAISE", "verdict", "best rule", "smaller requests"], rows)
