"""Joins the histories of several files into one."""

import re
from collections import Counter

from msgspec import structs

from service.core.errors import InvalidInputError
from simulator_client.files.histories.history import History, Placer, Run, require_few_enough

_NOTES_SHOWN = 8
_COUNTED = re.compile(r"(\d[\d,]{0,20}) (.*)")


def joined(histories: list[History]) -> History:
    """Return all the runs. An attempt that is in several files counts once."""
    placers: Counter[Placer] = Counter()
    for each in histories:
        placers[each.placer] += each.attempt_count
    require_few_enough(placers.total())
    notes = _added_up([note for each in histories for note in each.notes])
    if not placers.total():
        why = f" ({'; '.join(notes[:_NOTES_SHOWN])})" if notes else ""
        raise InvalidInputError("no_workflows", f"no task in the history ran{why}")
    if len(notes) > _NOTES_SHOWN:
        notes[_NOTES_SHOWN:] = [f"{len(notes) - _NOTES_SHOWN:,} more such notes; see `inspect`"]
    formats = " and ".join(dict.fromkeys(each.format for each in histories))
    history = History(formats, [], placers.most_common(1)[0][0], [], notes)
    history.is_partial = any(each.is_partial for each in histories)
    if len(histories) > 1:
        history.note(_drop_repeats(histories), "task", "that another file has too left out")
    sites = [*dict.fromkeys(frozenset(each.machines) for each in histories if each.machines)]
    by_id: dict[str, Run] = {}
    for each in histories:
        if len(sites) > 1 and each.machines:
            _keep_to_own_machines(each, f"site {sites.index(frozenset(each.machines)) + 1}")
        for run in (run for run in each.runs if run.tasks):
            known = by_id.setdefault(run.id, run) if each.has_lasting_ids else run
            if known is run:
                history.runs.append(run)
            else:
                known.tasks = sorted([*known.tasks, *run.tasks], key=lambda task: task.start or 0.0)
    history.machines = [*{m.id: m for each in histories for m in each.machines}.values()]
    history.fill_in_starts()
    if not any(task.seconds or task.workload for run in history.runs for task in run.tasks):
        raise InvalidInputError("no_runtimes", "no task in the history has a run time above 0")
    if len(sites) > 1:
        history.notes.append("each run keeps to the machines that its own file lists")
    return history


def _added_up(notes: list[str]) -> list[str]:
    """Merge the notes that differ only in the count that they start with."""
    totals: Counter[str] = Counter()
    wordings: dict[str, str] = {}
    for note in notes:
        match = _COUNTED.fullmatch(note)
        count, words = (int(match[1].replace(",", "")), match[2]) if match else (0, note)
        key = re.sub(r"s\b", "", words)
        totals[key] += count
        wordings[key] = max(words, wordings.get(key, ""), key=len)
    return [f"{n:,} {wordings[key]}" if n else wordings[key] for key, n in totals.items()]


def _drop_repeats(histories: list[History]) -> int:
    seen: set[int] = set()
    dropped = 0
    for history in histories:
        own: set[int] = set()
        for run in history.runs:
            keys = [hash((task.id, task.start, task.end, task.machine)) for task in run.tasks]
            kept = [
                task
                for task, key in zip(run.tasks, keys, strict=True)
                if task.start is None or key not in seen
            ]
            dropped += len(run.tasks) - len(kept)
            run.tasks = kept
            own.update(keys)
        seen |= own
    return dropped


def _keep_to_own_machines(history: History, site: str) -> None:
    history.machines = [
        structs.replace(each, id=f"{each.id} ({site})", labels=(*each.labels, site))
        for each in history.machines
    ]
    for task in (task for run in history.runs for task in run.tasks):
        task.machine = task.machine and f"{task.machine} ({site})"
        task.labels = (*task.labels, site)
