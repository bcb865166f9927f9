"""Reads Snakemake's jobs in the service's terms. A group of jobs counts as one job.

`gpu`, `gpus`, `nvidia_gpu` and `gres` all count as `gpu`. A resource that no node declares is left
out, and a job needs at most a whole node. If a job's resources change once its inputs exist, or
with `attempt`, its task is replaced by one whose id ends in `#2`.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

Job: TypeAlias = Any
# A rule and its wildcards' values. A checkpoint replaces jobs, and their keys stay.
JobKey: TypeAlias = tuple[str, tuple[tuple[str, str], ...]]

_GPU_NAMES = ("gpu", "gpus", "nvidia_gpu")
_ALIASES = {*_GPU_NAMES, "mem_mb", "mem_mib"}
_GRES = re.compile(r"(?P<name>\w+)(:(?P<model>[\w.]+?))??(:(?P<count>\d+))?")


def members(job: Job) -> Collection[Job]:
    return [*job.jobs] if job.is_group() else [job]


def type_of(job: Job) -> str:
    """Return the job's rule, or a group's rules. A pipe's group has a random name of its own."""
    return "+".join(sorted(job.rules))


def key_of(job: Job) -> JobKey:
    if job.is_group():
        rule, wildcards = min(map(key_of, job.jobs))
        return f"group:{rule}", wildcards
    return job.rule.name, tuple(sorted((k, str(v)) for k, v in job.wildcards_dict.items()))


def name_of(key: JobKey) -> str:
    rule, wildcards = key
    return f"{rule}[{','.join(map('='.join, wildcards))}]" if wildcards else rule


def does_nothing(job: Job) -> bool:
    """Say whether the job only names targets, as `rule all` does."""
    return not job.is_group() and job.is_norun and not job.output


def priority_of(job: Job) -> float:
    return float(job.priority) if isinstance(job.priority, int | float) else 0.0


def resources_now(job: Job) -> dict[str, Any]:
    """Return the resources of a job whose inputs exist, for its present attempt."""
    job.reset_params_and_resources()
    return dict(job.resources.items())


def resources_ahead(job: Job) -> dict[str, Any]:
    """Return what can be known of a job's resources before its inputs exist."""
    cached = job._resources
    try:
        return dict(job.resources.items())
    except Exception:  # The user's function may fail in any way without its files.
        return {}
    finally:
        job._resources = cached  # A group would otherwise keep these early values.


def set_resource(job: Job, name: str, value: str) -> None:
    """Set a resource for this attempt. `add_aux_resource` fails on retries and lacks groups."""
    resources = job.resources
    changed = {**dict(resources.items()), name: value}
    job._resources = changed if job.is_group() else type(resources)(fromdict=changed)


def numbers_in(resources: Mapping[str, Any]) -> dict[str, float]:
    """Return the resources that are amounts. The others are text, or are not known yet."""
    return {k: v for k, v in resources.items() if isinstance(v, int | float) and v > 0}


def amounts_in(resources: Mapping[str, Any], megabyte: float = 1e6) -> dict[str, float]:
    """Return what a job holds beside its threads, under the names that machines use."""
    numbers = numbers_in(resources)
    amounts = {name: n for name, n in numbers.items() if name[0] != "_" and name not in _ALIASES}
    # Snakemake gives `mem` and `mem_mib` as `mem_mb` too.
    if memory := numbers.get("mem_mb"):
        amounts["memory"] = memory * megabyte
    if gres := _GRES.fullmatch(str(resources.get("gres", ""))):
        amounts[gres["name"]] = int(gres["count"] or 1)
    counts = [str(resources.get(name, "")) for name in _GPU_NAMES]
    if gpus := max((int(each) for each in counts if each.isdecimal()), default=0):
        amounts["gpu"] = gpus
    return amounts


def gpu_model_in(resources: Mapping[str, Any]) -> str | None:
    gres = _GRES.fullmatch(str(resources.get("gres", "")))
    return resources.get("gpu_model") or (gres["model"] if gres else None)


def workload_in(resources: Mapping[str, Any]) -> float | None:
    """Return `runtime`, which is in minutes, as seconds."""
    minutes = numbers_in(resources).get("runtime")
    return minutes and 60.0 * minutes
