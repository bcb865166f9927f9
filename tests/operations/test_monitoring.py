"""The files in deploy/, against a real Prometheus."""

import json
import re
import socket
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import httpx2
import pytest
import yaml

from service.policies.rules import EFT
from simulator_client.pool_client import PoolClient
from simulator_client.runs import run_over_http
from support.builders import stream
from support.pools import QUICK_LEARNING
from support.processes import wait_for

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"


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
    assert {*re.findall(r"`(Raise[A-Z]\w+)`", (ROOT / "docs/operations.md").read_text())} == names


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
            for query in (target["expr"] for panel in PANELS for target in panel["targets"]):
                wait_for(lambda query=query: has_data(query), query)
            for name in {n for rule in RULES for n in re.findall(r"raise_\w+", rule["expr"])}:
                assert has_data(name), name
        finally:
            prometheus.kill()
    metrics = server.client.get("/metrics").text
    promtool("check", "metrics", input=metrics)
    documented = "".join((ROOT / "docs" / page).read_text() for page in ("api.md", "planning.md"))
    served = {*re.findall(r"# TYPE (raise_\w+)", metrics)}
    assert served == {*re.findall(r"`(raise_\w+)`", documented)} - {"raise_client"}
