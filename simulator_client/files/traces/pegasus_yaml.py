"""Reads Pegasus 5 workflows, which are YAML or the same structure as JSON."""

from typing import Any

from raise_client._files import values
from simulator_client.files.errors import broken
from simulator_client.files.traces.draft import Draft, DraftTask
from simulator_client.files.traces.needs import PROFILE_FIELDS
from simulator_client.files.traces.trace import Needs, Trace
from simulator_client.files.traces.transformations import (
    RUNTIME_KEYS,
    SITE_KEYS,
    Catalog,
    Profile,
    Reference,
)


def read_pegasus(document: dict[str, Any], ending: str) -> Trace:
    """Build the trace. `ending`, the last of the file's text, shows whether it was cut short."""
    draft = Draft()
    references: dict[str, Reference] = {}
    for place, job in values.records(document.get("jobs"), "jobs"):
        task = _task(draft, job, place)
        draft.add_task(task, place)
        references[task.id] = _reference(job)
    _catalog(draft, document).fill_in(draft, references)
    dependencies = values.records(document.get("jobDependencies"), "jobDependencies")
    for place, dependency in dependencies:
        parent = values.name(dependency.get("id"), f"{place}.id")
        for child in values.items(dependency.get("children"), f"{place}.children"):
            draft.add_edge(parent, values.name(child, f"an id in {place}.children"), place)
    # YAML has no end mark, so these are the only signs of a file that was cut.
    if ending.rstrip().endswith(":"):
        raise broken("the last field has no value; the file may be cut short")
    ends_mid_line = not ending.rstrip(" \t").endswith(("\n", "]", "}"))
    draft.note(ends_mid_line, "line", "at the end is unfinished, so the file may be cut short")
    version = values.optional_name(document.get("pegasus"), "pegasus")
    return draft.finish(f"Pegasus {version or 5}", files_imply_edges=True)


def _runtime(entry: dict[str, Any], place: str) -> float | None:
    profiles = values.fields(entry.get("profiles"), f"{place}.profiles")
    place = f"{place}.profiles.pegasus"
    profile = values.fields(profiles.get("pegasus"), place)
    values.refuse_split_numbers(profile, place)
    key = next((key for key in RUNTIME_KEYS if key in profile), "")
    return values.number(profile.get(key), f"{place}.{key}")


def _needs(draft: Draft, entry: dict[str, Any]) -> Needs | None:
    needs = None
    for namespace, fields in PROFILE_FIELDS.items():
        if isinstance(profile := (entry.get("profiles") or {}).get(namespace), dict):
            needs = draft.needs_in(profile, fields, needs)
    return needs


def _reference(entry: dict[str, Any]) -> Reference:
    """Return the transformation that a job or a catalog's entry names, and a job's site."""
    profiles = (entry.get("profiles") or {}).values()
    sites = (each.get(key) for each in profiles if isinstance(each, dict) for key in SITE_KEYS)
    parts = [*map(entry.get, ("name", "namespace", "version")), next(filter(None, sites), None)]
    return Reference(*(None if part is None else values.clean(str(part)) for part in parts))


def _catalog(draft: Draft, document: dict[str, Any]) -> Catalog:
    def profile(entry: dict[str, Any], place: str) -> Profile:
        return Profile(_runtime(entry, place), _needs(draft, entry))

    catalog = Catalog()
    listed = values.fields(document.get("transformationCatalog"), "transformationCatalog")
    for place, entry in values.records(listed.get("transformations"), "transformations"):
        general = profile(entry, place)
        sites = [
            (values.optional_name(site.get("name"), f"{at}.name"), profile(site, at))
            for at, site in values.records(entry.get("sites"), f"{place}.sites")
        ]
        catalog.add(_reference(entry), general, sites)
    return catalog


def _task(draft: Draft, job: dict[str, Any], place: str) -> DraftTask:
    task = DraftTask(
        values.name(job.get("id"), f"{place}.id"),
        # A sub-workflow has a file where a job has a name.
        values.optional_name(job.get("name") or job.get("file"), f"{place}.name"),
        _runtime(job, place),
        needs=_needs(draft, job),
    )
    for use_place, use in values.records(job.get("uses"), f"{place}.uses"):
        facts = use | values.fields(use.get("metadata"), f"{use_place}.metadata")
        values.refuse_split_numbers(facts, use_place)
        task.use(
            values.name(use.get("lfn"), f"{use_place}.lfn"),
            values.optional_name(use.get("type"), f"{use_place}.type"),
            draft.size(facts.get("size"), f"the size in {use_place}"),
        )
    return task
