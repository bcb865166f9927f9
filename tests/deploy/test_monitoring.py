"""The files in deploy/, against a real Prometheus."""

import json
import math
import re
import socket
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import httpx2
import pytest
import yaml
from fastapi.testclient import TestClient
from prometheus_client import generate_latest

from service.api.app import create_app
from service.policies.rules import EFT
from service.runtime.metrics import Metrics
from service.settings import Settings
from simulator_client.replay.pool_client import PoolClient
from simulator_client.replay.runs import run_over_http
from support.builders import stream
from support.pools import QUICK_LEARNING
from support.processes import post, wait_for

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
GUIDE = ROOT / "docs/guides/monitoring.md"


def loaded(path):
    return yaml.safe_load((DEPLOY / path).read_text())


RULES = [rule for group in loaded("alerts.yml")["groups"] for rule in group["rules"]]
PANELS = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())["panels"]


@pytest.fixture
def promtool(program):
    def run(*arguments, **options):
        command = [program("promtool"), *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stdout + result.stderr

    return run


def test_every_alert_has_a_unit_test_and_a_remedy(promtool):
    tests = Path(__file__).with_name("alerts_test.yml")
    promtool("check", "config", DEPLOY / "prometheus.yml")
    promtool("test", "rules", tests)
    cases = [
        case for t in yaml.safe_load(tests.read_text())["tests"] for case in t["alert_rule_test"]
    ]
    names = {rule["alert"] for rule in RULES}
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == names
    assert {case["alertname"] for case in cases if not case.get("exp_alerts")} == names
    assert {*re.findall(r"`(Raise[A-Z]\w+)`", GUIDE.read_text())} == names


def test_every_bucket_that_an_alert_names_is_served():
    served = generate_latest(Metrics("eft").registry).decode()
    buckets = [each for rule in RULES for each in re.findall(r"\w+{le=.*?}", rule["expr"])]
    assert len(buckets) == 3
    assert [bucket for bucket in buckets if bucket not in served] == []


@pytest.mark.parametrize("route", ["assign", "assign_batch", "dispatch"])
def test_an_answer_that_takes_minutes_has_a_finite_bucket(route):
    metrics = Metrics("eft")
    metrics.assign_duration.observe(200)
    metrics.batch_duration.observe(200)
    metrics.dispatch_duration.observe(200)
    [family] = [
        f for f in metrics.registry.collect() if f.name == f"raise_{route}_duration_seconds"
    ]
    counts = {float(s.labels["le"]): s.value for s in family.samples if "le" in s.labels}
    assert {0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1} <= counts.keys()
    assert any(count for bound, count in counts.items() if bound < math.inf)


@pytest.fixture
def expect_on_dashboard(promtool, tmp_path):
    """Checks what a panel's line shows at given times, from series scraped every 5 s."""

    def check(title, legend, series, values_at):
        [panel] = [panel for panel in PANELS if panel["title"] == title]
        [query] = [
            target["expr"] for target in panel["targets"] if target["legendFormat"] == legend
        ]
        # The shortest interval that Grafana gives for this scrape interval.
        query = query.replace("$__rate_interval", "20s").replace("$pool", ".*")
        cases = [
            {
                "expr": f"round(sum({query}), 0.5)",
                "eval_time": time,
                "exp_samples": [] if value is None else [{"labels": "{}", "value": value}],
            }
            for time, value in values_at.items()
        ]
        inputs = [{"series": name, "values": values} for name, values in series.items()]
        test = {"interval": "5s", "input_series": inputs, "promql_expr_test": cases}
        (tmp_path / "test.yml").write_text(yaml.safe_dump({"tests": [test]}))
        promtool("test", "rules", tmp_path / "test.yml")

    return check


@pytest.mark.parametrize(("legend", "share"), [("{{pool}}", 1), ("{{pool}}, lower bound", 0.5)])
def test_the_flowtime_panel_shows_workflows_that_finish_hours_apart(
    expect_on_dashboard, legend, share
):
    # One of 100 s finishes at 1 h, and one of 300 s at 4 h.
    series = {
        'raise_workflow_flowtime_seconds_count{pool="p"}': "0x719 1x2159 2x5760",
        'raise_workflow_flowtime_seconds_sum{pool="p"}': "0x719 100x2159 400x5760",
        'raise_workflow_lower_bound_seconds_total{pool="p"}': "0x719 50x2159 200x5760",
    }
    means = {"30m": None, "2h": 100, "239m": 100, "4h5s": 300, "5h": 200, "9h": 300, "11h": None}
    expected = {time: mean and mean * share for time, mean in means.items()}
    expect_on_dashboard("Flowtime and its lower bound", legend, series, expected)


def test_the_dashboard_shows_the_first_refusal_of_a_kind(expect_on_dashboard):
    # The series starts at 1, so rate() sees no increase.
    series = {'raise_errors_total{code="cycle"}': "_x12 1x720"}
    expect_on_dashboard("Refusals and failures so far", "{{code}}", series, {"30s": None, "1h": 1})


@pytest.mark.parametrize("route", ["assign_batch", "dispatch"])
def test_the_dashboard_shows_of_other_routes_all_that_it_shows_of_single_calls(route):
    queries = {target["expr"] for panel in PANELS for target in panel["targets"]}
    single = {query for query in queries if "raise_assign_duration" in query}
    assert single
    assert {query.replace("assign_duration", f"{route}_duration") for query in single} <= queries


def test_compose_provisions_what_is_here():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    mounts = dict(v.split(":")[:2] for s in services.values() for v in s.get("volumes", ()))
    files = {f"./{path.relative_to(ROOT)}" for path in DEPLOY.rglob("*.*")}
    assert {source for source in mounts if source.startswith("./")} == files
    [provider] = loaded("grafana/dashboards.yml")["providers"]
    assert Path(mounts["./deploy/grafana/dashboard.json"]).parent == Path(
        provider["options"]["path"]
    )
    [source] = loaded("grafana/datasources.yml")["datasources"]
    assert {panel["datasource"]["uid"] for panel in PANELS} == {source["uid"]}


def test_a_replay_gives_data_for_every_dashboard_query(start_server, program, promtool, tmp_path):
    changes = [f"--set={change}" for change in QUICK_LEARNING]
    server = start_server(*changes, "--learner", "thread", "--learner-cpu", 1)
    settings = loaded("prometheus.yml")
    settings["global"]["scrape_interval"] = "500ms"
    settings["rule_files"] = [str(DEPLOY / name) for name in settings["rule_files"]]
    settings["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{server.port}"]}]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(settings))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [f"--web.listen-address={address}", "--config.file=prometheus.yml"]
    command = [program("prometheus"), *flags, "--storage.tsdb.path=series"]

    def has_data(query):
        query = query.replace("$__rate_interval", "5m").replace("$pool", ".*")
        with suppress(httpx2.TransportError, json.JSONDecodeError):
            series = api.get("query", params={"query": query}).json()["data"]["result"]
            return any(each["value"][1] != "NaN" for each in series)

    with (
        subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus,
        httpx2.Client(base_url=f"http://{address}/api/v1/", trust_env=False) as api,
        closing(PoolClient(server.url, "replay")) as client,
    ):
        try:
            wait_for(lambda: has_data("up == 1"), "the first scrape")
            run_over_http(stream(10, rate=9), client, [EFT], lambda *_: None)
            client.call("/assign/batch", {"tasks": []})
            client.call("/dispatch", {"ready": [{"task_id": "t", "task": {}}]})
            for query in (target["expr"] for panel in PANELS for target in panel["targets"]):
                wait_for(lambda query=query: has_data(query), query)
            for name in {n for rule in RULES for n in re.findall(r"raise_\w+", rule["expr"])}:
                assert has_data(name), name
        finally:
            prometheus.kill()
    metrics = server.client.get("/metrics").text
    promtool("check", "metrics", input=metrics)
    served = {*re.findall(r"# TYPE (raise_\w+)", metrics)}
    assert served == {*re.findall(r"`(raise_\w+)`", GUIDE.read_text())}


def test_a_pools_flowtime_starts_at_zero_so_that_its_first_workflow_shows(tmp_path):
    series = 'raise_workflow_flowtime_seconds_count{pool="new"} 0.0'
    settings = Settings(data_dir=tmp_path, policy="eft")
    with TestClient(create_app(settings)) as client:
        post(client, "/machines?pool=new", machines=[{"id": "m"}])
        assert series in client.get("/metrics").text
    with TestClient(create_app(settings)) as restarted:
        assert series in restarted.get("/metrics").text
