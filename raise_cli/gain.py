"""The `gain` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raise_cli import options, output, remote
from service.core.errors import InvalidInputError
from simulator_client.gain.period import DEFAULT_TASKS

if TYPE_CHECKING:
    from simulator_client.gain.summary import Summary

_TYPES_SHOWN = 5
_MOST_TASKS = 100_000


def gain(
    histories: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="HISTORY...",
            help="Nextflow traces, sacct -P output, Airflow's JSON, Snakemake's working folders, "
            "WfFormat, this API's JSON, a CSV of tasks, or folders of those.",
        ),
    ] = None,
    machines: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The machines.  [default: worked out from the record]"),
    ] = None,
    report: Annotated[
        Path, typer.Option(metavar="HTML", callback=options.in_a_folder, help="Gets the report.")
    ] = Path("raise-gain.html"),
    tasks: Annotated[
        int, typer.Option(min=1, max=_MOST_TASKS, help="Of a longer history, replay this many.")
    ] = DEFAULT_TASKS,
    model: options.ModelFolder = None,
    airflow_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Read the history from Airflow's REST API.")
    ] = None,
    airflow_token: Annotated[
        str | None, typer.Option(envvar="AIRFLOW_TOKEN", help="Its bearer token.")
    ] = None,
    airflow_user: Annotated[
        str | None, typer.Option(envvar="AIRFLOW_USER", help="Or a user to log in as.")
    ] = None,
    airflow_password: Annotated[str | None, typer.Option(envvar="AIRFLOW_PASSWORD")] = None,
    airflow_days: Annotated[
        float, typer.Option(min=0.001, max=36500, help="How far back to read from Airflow.")
    ] = 30.0,
    teach: Annotated[
        str | None,
        typer.Option(
            metavar="POOL", help="In place of predicting, teach this live pool the run times."
        ),
    ] = None,
    url: remote.Url = remote.DEFAULT_URL,
    api_key: remote.ApiKey = None,
    json: output.Json = False,
) -> None:
    """Predict what RAISE would gain, from the history that your engine already has."""
    from simulator_client.files.histories.airflow_api import fetch_airflow
    from simulator_client.files.histories.joining import joined
    from simulator_client.files.machines import load_machines
    from simulator_client.files.walking import read_histories
    from simulator_client.gain import teaching
    from simulator_client.gain.cluster import work_out_cluster
    from simulator_client.gain.report import render
    from simulator_client.gain.summary import summarise

    if not (histories or airflow_url):
        raise InvalidInputError(
            "no_workflows", "give a history, such as Nextflow's trace.txt, or --airflow-url"
        )
    if any(report.exists() and each.exists() and report.samefile(each) for each in histories or ()):
        raise InvalidInputError("conflicting_flags", f"--report would overwrite {report}")
    given = None if machines is None else load_machines(machines, output.remark, needs_speeds=False)
    found = read_histories(histories or [], output.remark)
    if airflow_url:
        login = airflow_token, airflow_user, airflow_password
        found.append(fetch_airflow(airflow_url, *login, airflow_days))
    history = joined(found)
    cluster = work_out_cluster(history, given)
    if teach is not None:
        with remote.connect(url, teach, api_key) as client:
            taught = teaching.teach(client, history, cluster)
        if json:
            output.print_json({"pool": teach, **taught._asdict()})
        else:
            print(f"Types that {teach!r} has learned: {taught.learned:,}")
            print(f"Types that it knew already: {taught.already_known:,}")
        return
    with output.progress() as show:
        summary = summarise(
            history, cluster, tasks, model, lambda done, total: show("simulating", done, total)
        )
    if json:
        output.print_json(summary.as_json())
    else:
        _print(summary)
    report.write_text(render(summary), encoding="utf-8", errors="replace")
    output.remark(f"The report is {report}")


def _print(summary: "Summary") -> None:
    print(f"{summary.conclusion}\n\n{summary.source} {summary.check}")
    output.print_table(*summary.flowtime_table())
    output.print_table(*summary.what_if_table())
    if summary.oversized_sentence:
        print(summary.oversized_sentence)
        output.print_table(*summary.oversized_table(_TYPES_SHOWN))
    print("Assumed:")
    for assumption in summary.assumptions:
        print(f"- {assumption}")
