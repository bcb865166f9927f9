"""`models`: list, pin and roll back the models of a running service."""

from contextlib import closing
from typing import Annotated, Any, Literal

import typer

from raise_cli import output, remote
from service.core.errors import InvalidInputError

_VERDICTS_SHOWN = 10


def models(
    action: Annotated[
        Literal["list", "pin", "unpin", "rollback"],
        typer.Argument(
            help="pin serves a version until unpin, and pauses learning. rollback withdraws a "
            "version and all later ones, and learning goes on from the one before."
        ),
    ] = "list",
    version: Annotated[
        int | None, typer.Argument(help="For pin and rollback.  [default: the one in use]")
    ] = None,
    url: remote.Url = remote.DEFAULT_URL,
    pool: Annotated[str, typer.Option(help="Each pool has its own models.")] = "default",
    api_key: remote.ApiKey = None,
    json: output.Json = False,
) -> None:
    """List, pin or roll back the models of a running service."""
    from simulator_client.replay.pool_client import PoolClient

    takes_version = action in ("pin", "rollback")
    if version is not None and not takes_version:
        raise InvalidInputError("invalid_request", f"models {action} takes no version")
    with closing(PoolClient(url, pool, api_key)) as client:
        listing = client.call("/models")
        if action != "list":
            body = {"version": listing["version"] if version is None else version}
            listing = client.call(f"/models/{action}", body if takes_version else {})
    if json:
        output.print_json(listing)
    else:
        _print(listing)


def _print(listing: dict[str, Any]) -> None:
    notes = [", pinned"] * listing["pinned"]
    notes += [", but it loses to a rule, which answers"] * listing["falling_back"]
    notes += [f" for {' and '.join(parts)}"] if (parts := listing.get("parts_falling_back")) else []
    print("Pool {pool} uses version {version}".format(**listing) + "".join(notes))
    output.print_table(
        (
            "version",
            "state",
            "created",
            "learned from",
            "part",
            "over eft when promoted",
            "over the rule",
        ),
        [
            (
                str(each["version"]),
                each["state"].replace("_", " "),
                _minute(each["created"]),
                str(each["learned_from"] or "-"),
                each.get("learned_part") or "-",
                _ratio(each["scores"].get("candidate_over_eft")),
                _ratio(each["scores"].get("candidate_over_rule")),
            )
            for each in listing["versions"]
        ],
    )
    names = ("candidate_over_incumbent", "candidate_over_eft", "incumbent_over_eft")
    more = ("candidate_over_rule", "incumbent_over_rule", "candidate_tail")
    ratios = [*names, *(r for r in more if any(v.get(r) for v in listing["verdicts"]))]
    if listing["verdicts"]:
        output.print_table(
            ("verdict", "part", "time", "incumbent", *(name.replace("_", " ") for name in ratios)),
            [
                (
                    v["outcome"],
                    v.get("part", "assign"),
                    _minute(v["time"]),
                    str(v["incumbent"]),
                    *(_ratio(v.get(r)) for r in ratios),
                )
                for v in listing["verdicts"][-_VERDICTS_SHOWN:]
            ],
        )


def _minute(time: str | None) -> str:
    return f"{time[:16].replace('T', ' ')} UTC" if time else "-"


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.4f}"
