"""`cancel`, `prioritize`, `cordon`, `uncordon` and `shares`."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from math import isfinite
from typing import Annotated

import typer

from raise_cli import output, remote
from raise_cli.operators import text
from raise_cli.operators.reading import print_owners
from raise_client import bodies
from service.core.errors import ConflictError, InvalidInputError

_Machines = Annotated[list[str], typer.Argument(metavar="MACHINE...", help="The machines' ids.")]


def cancel(
    workflows: Annotated[list[str], typer.Argument(metavar="WORKFLOW...", help="Their ids.")],
    stopped: Annotated[
        bool,
        typer.Option("--stopped", help="Their tasks no longer run, so free their room at once."),
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="On a terminal, do not ask.")] = False,
    url: remote.Url = remote.DEFAULT_URL,
    pool: remote.Pool = "default",
    api_key: remote.ApiKey = None,
    json: output.Json = False,
) -> None:
    """Cancel workflows for good. An engine that uses /dispatch is told to stop their tasks."""
    if sys.stdin.isatty() and not yes:
        names = ", ".join(map(text.name, workflows))
        typer.confirm(f"Cancel {names} in pool {text.name(pool)}, for good?", abort=True, err=True)
    events: list[bodies.Event] = [
        {"type": "workflow_cancelled", "workflow_id": w} for w in workflows
    ]
    for event in events if stopped else ():
        event["still_running"] = False
    with remote.connect(url, pool, api_key) as client:
        _show(client.report(events), "stopped" if stopped else "cancelled", json)


def prioritize(
    workflow: Annotated[str, typer.Argument(help="The workflow's id.")],
    priority: Annotated[
        float | None, typer.Argument(help="Higher goes first among its owner's work.")
    ] = None,
    deadline: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="A local time such as '2027-03-01 18:00', seconds on the pool's clock, or none.",
        ),
    ] = None,
    url: remote.Url = remote.DEFAULT_URL,
    pool: remote.Pool = "default",
    api_key: remote.ApiKey = None,
    json: output.Json = False,
) -> None:
    """Change a workflow's priority, its deadline, or both."""
    if priority is None and deadline is None:
        raise InvalidInputError("invalid_request", "give a PRIORITY, a --deadline or both")
    if priority is not None and not isfinite(priority):
        raise InvalidInputError("invalid_request", "the priority must be a finite number")
    event: bodies.Event = {"type": "workflow_changed", "workflow_id": workflow}
    changes = []
    if priority is not None:
        event["priority"] = priority
        changes.append(f"priority {priority:g}")
    if deadline is not None:
        event["deadline"] = time = _read_deadline(deadline)
        changes.append("no deadline" if time is None else f"the deadline {text.moment(time)}")
    with remote.connect(url, pool, api_key) as client:
        if (due := event.get("deadline")) is not None:
            submitted = client.workflow(workflow, limit=0, wait=0)["submitted_at"]
            if due < submitted:
                raise InvalidInputError(
                    "invalid_time",
                    f"the deadline {text.moment(due)} is before the workflow was submitted, at "
                    f"{text.moment(submitted)}; give a time on the pool's clock, not a duration",
                )
        _show(client.report([event]), f"given {' and '.join(changes)}", json)


def cordon(
    machines: _Machines,
    url: remote.Url = remote.DEFAULT_URL,
    pool: remote.Pool = "default",
    api_key: remote.ApiKey = None,
    json: output.Json = False,
) -> None:
    """Close machines to new work. Their running tasks go on."""
    with remote.connect(url, pool, api_key) as client:
        _show(client.report(_about("machine_cordoned", machines)), "cordoned", json)


def uncordon(
    machines: _Machines,
    url: remote.Url = remote.DEFAULT_URL,
    pool: remote.Pool = "default",
    api_key: remote.ApiKey = None,
    json: output.Json = False,
) -> None:
    """Open cordoned machines to new work again."""
    with remote.connect(url, pool, api_key) as client:
        _show(client.report(_about("machine_uncordoned", machines)), "uncordoned", json)


def shares(
    weights: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OWNER=WEIGHT]...", help="An owner without a weight has 1."),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Drop the weights of the owners that are not named.")
    ] = False,
    url: remote.Url = remote.DEFAULT_URL,
    pool: remote.Pool = "default",
    api_key: remote.ApiKey = None,
    json: output.Json = False,
) -> None:
    """Show the owners' weights and what they hold, or change some weights."""
    given = dict(map(_read_weight, weights or ()))
    with remote.connect(url, pool, api_key) as client:
        # This also refuses a misspelt pool, which a change would create.
        settings = client.pool_settings()
        if given or replace:
            settings = client.set_shares(given if replace else settings["shares"] | given)
        owners = client.status()["owners"]
    if json:
        output.print_json({**settings, "owners": owners})
    elif owners:
        print_owners(owners)
    else:
        print("No owner has a weight or a running workflow.")


def _about(kind: bodies.EventType, machines: Sequence[str]) -> list[bodies.Event]:
    return [{"type": kind, "machine_id": machine} for machine in machines]


def _show(receipt: bodies.Receipt, done: str, as_json: bool) -> None:
    """Print what each event did, and fail if one came too late to do anything."""

    def subject(event: bodies.AppliedEvent) -> str:
        kind = "workflow" if "workflow_id" in event else "machine"
        return f"{kind} {text.name(event.get('workflow_id') or event.get('machine_id'))}"

    stale = [subject(event) for event in receipt["ignored"] if event["reason"] == "stale"]
    if as_json:
        output.print_json(dict(receipt))
    else:
        for event in receipt["applied"]:
            print(f"The {subject(event)} was {done}.")
        for event in (each for each in receipt["ignored"] if each["reason"] == "repeat"):
            print(f"The {subject(event)} was already {done}.")
    if stale:
        detail = f"nothing changed for {', '.join(stale)}: it has ended, or a later change stands"
        raise ConflictError("stale", detail)


def _read_deadline(typed: str) -> float | None:
    typed = typed.strip()
    if typed.lower() == "none":
        return None
    with suppress(ValueError):
        if isfinite(seconds := float(typed)):
            return seconds
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(typed.upper()).timestamp()
    raise InvalidInputError(
        "invalid_time",
        f"cannot read the deadline {typed!r}; write '2027-03-01 18:00', Unix time or none",
    )


def _read_weight(typed: str) -> tuple[str, float]:
    owner, _, weight = typed.rpartition("=")
    with suppress(ValueError):
        if owner and 0 < float(weight) < float("inf"):
            return owner, float(weight)
    raise InvalidInputError(
        "invalid_request", f"cannot read {typed!r}; write OWNER=WEIGHT, with a number above 0"
    )
