"""`status`, `workflows` and `why`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from raise_cli import output, remote
from raise_cli.operators import text
from raise_client import bodies
from service.core.durations import duration_in_words
from service.core.errors import NotFoundError

_Wait = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS",
        min=0,
        max=60,
        help="How long to wait for a new forecast.  [default: up to 5]",
    ),
]

_PAGE, _WAITING_SHOWN, _OWNERS_SHOWN = 1000, 20, 20


def status(
    wait: _Wait = None,
    url: remote.Url = remote.DEFAULT_URL,
    pool: remote.Pool = "default",
    api_key: remote.ApiKey = None,
    json: output.Json = False,
) -> None:
    """Show what needs attention in a pool, and how it is used."""
    with remote.connect(url, pool, api_key) as client:
        attention, answer = client.attention(wait=wait), client.status()
    if json:
        output.print_json({**answer, "attention": attention})
        return
    if answer["pools"] and pool not in answer["pools"]:
        raise NotFoundError("unknown_pool", remote.no_such_pool(pool, answer["pools"]))
    counts, mean = answer["workflows"], answer["flowtime"]["mean"]
    print(
        f"Pool {text.name(pool)}: {len(answer['machines']):,} machines, policy {answer['policy']}"
    )
    if others := [text.name(each) for each in answer["pools"] if each != pool]:
        print(f"Other pools: {', '.join(others)}")
    _print_attention(attention)
    print(f"Workflows: {counts['running']:,} running, {counts['finished']:,} finished", end="")
    print("" if mean is None else f", with a mean flowtime of {duration_in_words(mean)}")
    print(f"Tasks in the line: {answer['tasks_waiting']:,}")
    output.print_table(
        ("resource", "in use", "of", "share"),
        [
            (name, _amount(name, used), _amount(name, total), f"{used / (total or 1):.0%}")
            for name, use in answer["resources"].items()
            for used, total in [(use["used"], use["capacity"])]
        ],
    )
    print_owners(answer["owners"][:_OWNERS_SHOWN])


def print_owners(owners: Sequence[Mapping[str, Any]]) -> None:
    rows = [
        (
            text.name(o["owner"]),
            f"{o['weight']:g}",
            f"{o['share']:.0%}",
            f"{o['running_workflows']:,}",
        )
        for o in owners
    ]
    if rows:
        output.print_table(("owner", "weight", "holds now", "running workflows"), rows)


def workflows(
    search: Annotated[
        str | None, typer.Argument(help="Only those with this text in the id.")
    ] = None,
    status: Annotated[bodies.WorkflowStatus | None, typer.Option(help="Only these.")] = None,
    owner: Annotated[str | None, typer.Option(help="Only this owner's.")] = None,
    deadline: Annotated[
        bodies.DeadlineStatus | None, typer.Option(help="Only those whose deadline stands so.")
    ] = None,
    sort: Annotated[bodies.WorkflowOrder, typer.Option(help="What comes first.")] = "newest",
    limit: Annotated[int, typer.Option(min=1, help="The most to list.")] = 50,
    wait: _Wait = None,
    url: remote.Url = remote.DEFAULT_URL,
    pool: remote.Pool = "default",
    api_key: remote.ApiKey = None,
    json: output.Json = False,
) -> None:
    """List a pool's workflows, with their expected finishes."""
    found: list[bodies.ListedWorkflow] = []
    with remote.connect(url, pool, api_key) as client:
        token = None
        while len(found) < limit:
            page = client.workflows(
                status=status,
                owner=owner,
                q=search,
                deadline=deadline,
                sort=sort,
                limit=min(limit - len(found), _PAGE),
                next=token,
                wait=wait,
            )
            found, token = found + page["workflows"], page["next"]
            if not token:
                break
    if json:
        output.print_json({**page, "workflows": found})
        return
    if not found:
        print(f"No workflow of pool {text.name(pool)} matches.")
        return
    output.print_table(
        (
            "workflow",
            "owner",
            "status",
            "tasks left",
            "priority",
            "submitted",
            "finish",
            "deadline",
        ),
        [
            (
                text.name(each["id"]),
                text.name(each["owner"]),
                each["status"],
                f"{each['tasks_left']:,} of {each['task_count']:,}",
                f"{each['priority']:g}",
                text.relative(each["submitted_at"], page["now"]),
                text.finish(each, page["now"]),
                text.deadline(each, page["now"]),
            )
            for each in found
        ],
        text_columns=3,
    )
    if token:
        output.remark("There are more. Raise --limit to see them.")


def why(
    workflow: Annotated[str, typer.Argument(help="The workflow's id.")],
    task: Annotated[str | None, typer.Argument(help="One of its tasks, for its history.")] = None,
    wait: _Wait = None,
    url: remote.Url = remote.DEFAULT_URL,
    pool: remote.Pool = "default",
    api_key: remote.ApiKey = None,
    json: output.Json = False,
) -> None:
    """Say why a workflow or a task waits, and when it should finish."""
    seconds: bodies.Wait = "auto" if wait is None else wait
    with remote.connect(url, pool, api_key) as client:
        if task is None:
            limit = None if json else _WAITING_SHOWN
            answer = client.workflow(workflow, status="not_started", limit=limit, wait=seconds)
        else:
            answer = client.workflow(workflow, task=task, wait=seconds)
    if json:
        output.print_json(dict(answer))
        return
    _print_summary(answer)
    if task is not None:
        _print_task(answer["tasks"][0], answer["now"])
    elif waiting := [(each, why) for each in answer["tasks"] if (why := each["waiting_for"])]:
        rows = [(text.name(each["id"]), why["reason"], why["detail"]) for each, why in waiting]
        output.print_table(("task", "waits for", "because"), rows, text_columns=3)
        if more := answer["matching_tasks"] - len(answer["tasks"]):
            print(f"{more:,} more have not started. Name one, or use --json for all.")
    elif answer["status"] == "running":
        print("No task waits." + " It is open, so its engine may add more." * answer["open"])


def _print_attention(attention: bodies.Attention) -> None:
    if not attention["problems"]:
        print("Nothing needs attention.")
        return
    rows = []
    for kind, count in attention["counts"].items():
        shown = [each for each in attention["problems"] if each["kind"] == kind]
        label = kind.replace("_", " ")
        rows += [
            (label, text.name(p["workflow_id"] or p["machine_id"]), p["detail"]) for p in shown
        ]
        if count > len(shown):
            rows.append((label, "", f"and {count - len(shown):,} more"))
    output.print_table(("needs attention", "where", "what"), rows, text_columns=3)


def _print_summary(workflow: bodies.Workflow) -> None:
    now, counts = workflow["now"], dict(workflow["progress"])
    stopping = counts.pop("stopping")
    parts = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in counts.items() if n)
    print(f"Workflow {text.name(workflow['id'])} is {workflow['status']}. Its tasks: {parts}.")
    if stopping:
        print(f"Cancelled tasks that keep their room until its engine stops them: {stopping:,}")
        if workflow["status"] != "running":
            print("If they no longer run, `cancel --stopped` frees it.")
    if workflow["status"] == "abandoned":
        print(
            "Its engine was silent for too long. The engine's next request for a task revives it."
        )
    if workflow["flowtime"] is not None:
        print(f"It {text.finish(workflow, now)}.")
    elif basis := workflow["forecast"]:
        expected = workflow["expected_finish"]
        at = "" if expected is None else f", at {text.moment(expected)}"
        print(f"Expected finish: {text.finish(workflow, now)}{at}")
        if basis["unknown_run_times"]:
            print(f"Tasks whose run time is only a guess: {basis['unknown_run_times']:,}")
    if workflow["deadline"] is not None:
        print(f"Deadline: {text.deadline(workflow, now)}")


def _print_task(task: bodies.TaskView, now: float) -> None:
    title = f"Task {text.name(task['id'])}"
    if why := task["waiting_for"]:
        print(f"{title} waits ({why['reason']}): {why['detail']}")
    elif task["status"] in ("assigned", "running"):
        print(f"{title} runs on {text.name(task['machine_id'])}.")
    else:
        print(f"{title} is {task['status']}.")
    if why and (run := task["forecast"]):
        start = text.relative(max(run["start"], now), now)
        print(f"It should start {start}, on {text.name(run['machine_id'])}.")
    elif task["expected_finish"] is not None and task["status"] != "cancelled":
        print(f"It should finish {text.relative(task['expected_finish'], now)}.")
    rows = [
        (text.moment(e["time"]), e["event"], text.name(e["machine_id"])) for e in task["history"]
    ]
    if rows:
        output.print_table(("time", "event", "machine"), rows, text_columns=3)


def _amount(name: str, amount: float) -> str:
    return f"{amount / 2**30:,.1f} GiB" if name == "memory" else f"{amount:,.10g}"
