import pytest

from service.core import archive
from support.processes import post

ODD_IDS = ["a/b", "é?x=1&y", "two\nlines", "\U0001f600" * 4096]


@pytest.fixture
def client(open_client, monkeypatch):
    """Nine workflows, of which pairs arrive together. The even ones finish, and are packed."""
    monkeypatch.setattr(archive, "_UNPACKED_TASKS", 1)
    client = open_client(policy="eft")
    workflows = [
        {"id": f"Run-{n}", "tasks": [{"id": "t"}], "time": n // 2, "owner": "abc"[n % 3]}
        for n in range(9)
    ]
    ends = [
        {"type": "task_finished", "workflow_id": each["id"], "task_id": "t", "time": 10}
        for each in workflows[::2]
    ]
    post(client, "/dispatch", clock="virtual", workflows=workflows, events=ends)
    return client


def listed(client, **query):
    page = client.get("/workflows", params=query).json()
    return [each["id"].removeprefix("Run-") for each in page["workflows"]], page["next"]


def test_filters_combine_and_unpack_nothing(client):
    entries = client.app.state.scheduler.pool("default").finished.entries
    before = dict(entries)
    assert sum(isinstance(each, archive.Packed) for each in before.values()) == 4
    assert listed(client, status="", owner="", q="") == ([*"876543210"], None)
    assert listed(client, status="running")[0] == [*"7531"]
    assert listed(client, status="finished", owner="a")[0] == [*"60"]
    assert listed(client, q="rUN-4")[0] == ["4"]
    assert listed(client, owner="nobody") == ([], None)
    [oldest] = client.get("/workflows?q=0").json()["workflows"]
    assert all(entries[name] is entry for name, entry in before.items())
    assert oldest.items() <= client.get("/workflows/Run-0").json().items()
    assert (oldest["owner"], oldest["flowtime"]) == ("a", 10)


def test_pages_miss_and_repeat_nothing_while_workflows_come_and_end(client):
    first, token = listed(client, limit=4)
    post(client, "/workflows", id="new", tasks=[{"id": "t"}])
    ends = [{"type": "workflow_cancelled", "workflow_id": f"Run-{n}"} for n in (1, 7)]
    post(client, "/events", events=ends)
    assert (first, listed(client, limit=5, next=token)) == ([*"8765"], ([*"43210"], None))


def test_any_id_can_end_a_page(client):
    post(client, "/dispatch", workflows=[{"id": id, "tasks": [{"id": "t"}]} for id in ODD_IDS])
    seen, token = [], ""
    for _ in ODD_IDS:
        page, token = listed(client, limit=1, next=token)
        seen += page
    assert seen == sorted(ODD_IDS, reverse=True)


def test_a_wrong_query_is_refused(client):
    for query in ("status=done", "limit=0", "limit=1001", "next=x", "next=é", "next=AAAA", "own=a"):
        response = client.get(f"/workflows?{query}")
        assert response.status_code == 422
        assert query.partition("=")[0] in response.json()["detail"]
    assert client.get("/workflows?pool=typo").json()["code"] == "unknown_pool"
    assert client.get("/workflows/Run-0?owner=a").status_code == 422
    assert client.post("/workflows?owner=a", json={"id": "w", "tasks": []}).status_code == 422
