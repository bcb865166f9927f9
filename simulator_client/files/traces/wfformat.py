"""Reads WfCommons WfFormat 1.0 to 1.6. The fields present tell the layout, not the version."""

import posixpath
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

from raise_client._files import values
from raise_client._files.errors import FileError
from raise_client._files.values import Record
from service.core.resources import MEMORY, SLOTS, resources_from
from service.core.specs import MAX_SLOTS, MachineSpec
from simulator_client.files.errors import broken
from simulator_client.files.traces.draft import Draft, DraftTask
from simulator_client.files.traces.needs import WFFORMAT_FIELDS, Fields
from simulator_client.files.traces.trace import Trace

# A name without this is the type: `blastall_ID000022`, `TABIX__chr1__ID0000001`, `FASTQC (s1)`.
_TASK_NUMBER = re.compile(r"(?<=.)((__.{0,200})?__ID\d+|_(ID)?\d+| \(.{0,200}\))$")
_CPU_FIELDS: Fields = {"coreCount": (SLOTS, None), "count": (SLOTS, None)}


def read_wfformat(document: dict[str, Any]) -> Trace:
    workflow = execution = values.fields(document["workflow"], "workflow")
    runs: dict[str, Record] = {}
    sizes: dict[str, float | None] = {}
    if "specification" in workflow:
        specification = values.fields(workflow["specification"], "workflow.specification")
        records = values.records(specification.get("tasks"), "workflow.specification.tasks")
        ids = _ids(records, "id", "name")
        execution = values.fields(workflow.get("execution"), "workflow.execution")
        runs = _runs(execution, set(ids))
        for place, file in values.records(specification.get("files"), "specification.files"):
            sizes[values.name(file.get("id"), f"{place}.id")] = _size(file, place)
    else:
        key = "jobs" if "jobs" in workflow else "tasks"
        records = values.records(workflow.get(key), f"workflow.{key}")
        ids = _ids(records, "name", "id")

    draft = Draft()
    ran_on: dict[str, str] = {}
    for task_id, (place, record) in zip(ids, records, strict=True):
        run_place, run = runs.get(task_id, (place, record))
        key = "runtimeInSeconds" if "runtimeInSeconds" in run else "runtime"
        runtime = values.number(run.get(key), f"{run_place}.{key}")
        task = DraftTask(task_id, _type(record, place), runtime)
        task.needs = draft.needs_in(run, WFFORMAT_FIELDS)
        if machine := _machine_name(run.get("machines") or run.get("machine")):
            ran_on[task_id] = machine
        _add_files(task, record, place, sizes)
        draft.add_task(task, place)
    _add_edges(draft, records, ids)
    version = document.get("schemaVersion")
    machines = _machines(draft, execution.get("machines"))
    trace = draft.finish(f"WfFormat {version if isinstance(version, str | float) else ''}".strip())
    return replace(trace, machines=machines, ran_on=ran_on, makespan=_makespan(execution))


def _makespan(execution: dict[str, Any]) -> float | None:
    """Return the recorded makespan. Generated files have 0, and one that is no number is none."""
    with suppress(FileError):
        seconds = values.number(execution.get("makespanInSeconds", execution.get("makespan")), "")
        return seconds if seconds and seconds > 0 else None
    return None


def _machine_name(value: object) -> str | None:
    """Return a machine's name, or the first of a list of them. Anything else gives None."""
    if isinstance(value, list) and value:
        value = value[0]
    is_name = type(value) in (str, int) and values.clean(str(value)).isprintable()
    return values.optional_name(value, "a machine's name") if is_name else None


def _machines(draft: Draft, listed: object) -> list[MachineSpec]:
    """Return the listed machines. No command needs them, so a faulty one is only left out."""
    entries = listed if isinstance(listed, list) else [listed] if listed else []
    machines: dict[str, MachineSpec] = {}
    faulty = 0
    for entry in entries:
        record = entry if isinstance(entry, dict) else {}
        name, cpu = _machine_name(record.get("nodeName")), record.get("cpu")
        amounts = draft.needs_in(cpu, _CPU_FIELDS) if isinstance(cpu, dict) else None
        amounts = draft.needs_in(record, WFFORMAT_FIELDS, amounts) or {}
        slots = max(1, int(amounts.get(SLOTS, 1)))
        if name and slots <= MAX_SLOTS:
            memory = resources_from({MEMORY: amounts.get(MEMORY, 0)})
            machines.setdefault(name, MachineSpec(name, slots=slots, resources=memory))
        else:
            faulty += 1
    draft.note(faulty, "machine", f"left out, having no nodeName or over {MAX_SLOTS:,} cores")
    return list(machines.values())


def _column(records: list[Record], key: str) -> list[str | None]:
    return [values.optional_name(record.get(key), f"{place}.{key}") for place, record in records]


def _ids(records: list[Record], preferred: str, fallback: str) -> list[str]:
    """Return the tasks' ids from the first field that is unique. Nextflow's names repeat."""
    for key in (preferred, fallback):
        ids = [task_id for task_id in _column(records, key) if task_id]
        # Ids that repeat are an error in themselves, which the draft reports.
        if len(ids) == len(records) and (key == "id" or len(set(ids)) == len(ids)):
            return ids
    return [values.name(record.get(preferred), f"{place}.{preferred}") for place, record in records]


def _runs(execution: dict[str, Any], ids: set[str]) -> dict[str, Record]:
    runs: dict[str, Record] = {}
    for place, run in values.records(execution.get("tasks"), "workflow.execution.tasks"):
        task_id = values.name(run.get("id"), f"{place}.id")
        if task_id not in ids:
            raise broken(f"{place} is a run of {task_id!r}, which the specification does not list")
        if runs.setdefault(task_id, (place, run))[1] != run:
            raise broken(f"{place} is a second run of {task_id!r}; keep one")
    return runs


def _type(record: dict[str, Any], place: str) -> str | None:
    # The field `type` only tells `compute` from `transfer`.
    category = values.optional_name(record.get("category"), f"{place}.category")
    name = values.optional_name(record.get("name"), f"{place}.name")
    return category or (name and _TASK_NUMBER.sub("", name))


def _size(file: dict[str, Any], place: str) -> float | None:
    key = "sizeInBytes" if "sizeInBytes" in file else "size"
    return values.number(file.get(key), f"{place}.{key}")


def _add_files(
    task: DraftTask, record: dict[str, Any], place: str, sizes: dict[str, float | None]
) -> None:
    for file_place, file in values.records(record.get("files"), f"{place}.files"):
        # In Nextflow traces, only the path tells files of one name apart.
        folder = values.optional_name(file.get("path"), f"{file_place}.path") or ""
        name = values.optional_name(file.get("name", file.get("id")), f"{file_place}.name") or ""
        link = values.optional_name(file.get("link"), f"{file_place}.link")
        if folder or name:
            task.use(posixpath.join(folder, name), link, _size(file, file_place))
    for link in ("input", "output"):
        list_place = f"{place}.{link}Files"
        for entry in values.items(record.get(f"{link}Files"), list_place):
            name = values.name(entry, f"a file in {list_place}")
            task.use(name, link, sizes.get(name))


def _add_edges(draft: Draft, records: list[Record], ids: list[str]) -> None:
    """Add the declared edges, which refer to a task by its id or by an unambiguous name."""
    id_of: dict[str, str | None] = {}
    for key in ("name", "id"):
        labels = _column(records, key)
        uses = Counter(labels)
        for label, task_id in zip(labels, ids, strict=True):
            if label:
                id_of[label] = task_id if uses[label] == 1 else None
    id_of.update(zip(ids, ids, strict=True))

    def referred(record: dict[str, Any], key: str, place: str) -> list[tuple[str, str | None]]:
        entries = values.items(record.get(key), f"{place}.{key}")
        labels = [values.name(entry, f"an entry in {place}.{key}") for entry in entries]
        return [(label, id_of.get(label, label)) for label in labels]

    def certain(label: str, task_id: str | None, place: str) -> str:
        if task_id is None:
            raise broken(f"{place}: several tasks are called {label!r}; refer to one by its id")
        return task_id

    has_parents = any(record.get("parents") for _, record in records)
    passed_over = 0
    for task_id, (place, record) in zip(ids, records, strict=True):
        for label, parent in referred(record, "parents", place):
            draft.add_edge(certain(label, parent, f"{place}.parents"), task_id, place)
        for label, child in referred(record, "children", place):
            # WfFormat's own migration renames tasks and `parents`, and leaves `children` stale.
            if has_parents and child not in draft.tasks:
                passed_over += 1
            else:
                draft.add_edge(task_id, certain(label, child, f"{place}.children"), place)
    draft.note(passed_over, "unknown or ambiguous name", "in children ignored; parents were used")
