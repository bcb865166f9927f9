"""Pegasus 5 workflows, which are YAML or the same structure as JSON."""

from typing import Any

from simulator_client.reading import values
from simulator_client.traces.dax import RUNTIME_KEYS
from simulator_client.traces.draft import Draft, DraftTask
from simulator_client.traces.trace import Trace


def read_pegasus(document: dict[str, Any]) -> Trace:
    draft = Draft()
    for place, job in values.records(document.get("jobs"), "jobs"):
        draft.add_task(_task(job, place), place)
    for place, dependency in values.records(document.get("jobDependencies"), "jobDependencies"):
        parent = values.name(dependency.get("id"), f"{place}.id")
        # A file that was cut short can end just here.
        children = values.required_items(dependency.get("children"), f"{place}.children")
        for child in children:
            draft.add_edge(parent, values.name(child, f"an id in {place}.children"), place)
    version = values.optional_name(document.get("pegasus"), "pegasus")
    return draft.finish(f"Pegasus {version or 5}")


def _task(job: dict[str, Any], place: str) -> DraftTask:
    profiles = values.fields(job.get("profiles"), f"{place}.profiles")
    profile = values.fields(profiles.get("pegasus"), f"{place}.profiles.pegasus")
    key = next((key for key in RUNTIME_KEYS if key in profile), "")
    task = DraftTask(
        values.name(job.get("id"), f"{place}.id"),
        # A sub-workflow has a file where a job has a name.
        values.optional_name(job.get("name") or job.get("file"), f"{place}.name"),
        values.number(profile.get(key), f"{place}.profiles.pegasus.{key}"),
    )
    for use_place, use in values.records(job.get("uses"), f"{place}.uses"):
        metadata = values.fields(use.get("metadata"), f"{use_place}.metadata")
        values.refuse_split_numbers(metadata, f"{use_place}.metadata")
        task.use(
            values.name(use.get("lfn"), f"{use_place}.lfn"),
            values.optional_name(use.get("type"), f"{use_place}.type"),
            values.number(metadata.get("size", use.get("size")), f"the size in {use_place}"),
        )
    values.refuse_split_numbers(profile, f"{place}.profiles.pegasus")
    return task
