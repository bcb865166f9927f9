"""The console and the API's page, in a real browser against a real service."""

import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from service.models.records import Progress, Verdict
from support.operating import get, make_trouble, offer, report
from support.processes import post

HOSTILE = "<img src=x onerror=document.title='hacked'></script>"
# Without these, Chromium calls home.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
CHAIN = [{"id": "a", "workload": 10}, {"id": "b", "workload": 20, "parents": ["a"]}]


@pytest.fixture
def page(program):
    """It fails the test if a script fails, markup gets in, or anything is fetched from outside."""
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        page = browser.new_page(http_credentials={"username": "", "password": "look"})
        requested, errors = [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
    assert errors == []
    assert [url for url in requested if not url.startswith(("http://127.0.0.1:", "data:"))] == []
    assert [url for url in requested if url.endswith("/x")] == []


@pytest.fixture
def start(start_server):
    def start_with_keys(*flags):
        server = start_server("--api-key", "full", "--read-key", "look", "--learner", "off", *flags)
        server.client.headers["Authorization"] = "Bearer full"
        return server

    return start_with_keys


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, ExitStack() as stack:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        stack.callback(server.shutdown)
        yield f"http://127.0.0.1:{server.server_port}"


def proxy_with_a_prefix(target):
    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith("/tools/raise/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            url = target + self.path.removeprefix("/tools/raise")
            with httpx2.Client(trust_env=False, verify=False) as client:
                answer = client.request(
                    self.command, url, headers=self.headers.items(), content=body
                )
            self.send_response(answer.status_code)
            for name, value in answer.headers.items():
                self.send_header(name, value)
            self.end_headers()
            return self.wfile.write(answer.content)

        do_GET = do_POST = forward  # noqa: N815

    return serving(Proxy)


def assert_fits_a_narrow_window(page):
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.set_viewport_size({"width": 1280, "height": 720})


def test_an_operator_finds_a_workflow_and_acts_on_it(forecasts, page, start):
    server = start()
    client, long_id = server.client, HOSTILE + "-and-on" * 20
    server.post("/machines", machines=[{"id": HOSTILE, "speed": 1}], clock="virtual")
    offer(client, f"{long_id}-1", [{"id": "first", "workload": 100}], owner=HOSTILE)
    offer(client, f"{long_id}-2", CHAIN, owner=HOSTILE, deadline=60)
    offer(client, "..", [{"id": HOSTILE, "type": HOSTILE, "workload": 900}], owner="z", priority=-1)

    page.goto(server.url)
    expect(page.locator("section h2").first).to_have_text("Needs attention")
    expect(page.locator("#attention")).to_contain_text(f"deadline at risk{long_id}-2")
    expect(page.locator("#owners td").first).to_have_text(HOSTILE)
    assert_fits_a_narrow_window(page)

    page.get_by_role("link", name="Workflows", exact=True).press("Enter")
    page.get_by_label("Id contains").fill("AND-ON")
    page.get_by_label("Sort by").select_option("id")
    page.get_by_label("Id contains").press("Enter")
    ids = page.locator("td[data-label=workflow] .id")
    expect(ids).to_have_text([f"{long_id}-1", f"{long_id}-2"])
    assert not ids.first.evaluate(
        "id => id.closest('td').scrollWidth > id.closest('td').clientWidth"
    )
    assert_fits_a_narrow_window(page)

    # A selection, the focus and typed text outlast a refresh that moves their rows.
    page.get_by_label("Owner is").fill("half-typ")
    ids.last.evaluate("id => getSelection().selectAllChildren(id)")
    offer(client, f"{long_id}-0", [{"id": "t", "workload": 5000}], owner=HOSTILE, priority=-5)
    expect(ids).to_have_count(3)
    assert page.evaluate("getSelection().toString()") == f"{long_id}-2"
    expect(page.get_by_label("Owner is")).to_have_value("half-typ")

    report(client, "workflow_cancelled", workflow_id="..")
    ids.last.click()
    expect(page.locator("#progress dd").first).to_contain_text("in 2 min")
    expect(page.locator("#why")).to_contain_text("It needs 1 slot to come free")
    expect(page.locator("#why")).to_contain_text("Its parent 'a' has not finished")
    expect(page.locator("#timeline .track .bar.critical.expected")).to_have_count(2)
    expect(page.locator("#path td[data-label=task]")).to_have_text(["a", "b"])
    page.locator("#tasks summary").press("Enter")
    expect(page.locator("#tasks li")).to_be_visible()
    assert_fits_a_narrow_window(page)

    def workflow():
        return get(client, "/workflows", q="on-2")["workflows"][0]

    page.get_by_role("button", name="Change priority").press("Enter")
    page.get_by_label("Priority: higher").fill("7")
    for key, refusal in (("look", "may only read"), ("wrong", "does not know this key")):
        page.get_by_label("A key that may write").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text(refusal)
    page.get_by_label("A key that may write").fill("full")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("The priority is changed.")
    page.get_by_role("button", name="Change deadline").press("Enter")
    page.get_by_label("Deadline, in seconds").fill("5000")
    page.keyboard.press("Enter")
    expect(page.locator("#progress")).to_contain_text("on track")
    assert (workflow()["priority"], workflow()["deadline"]) == (7, 5000)

    # A second Enter lands on "Back".
    page.get_by_role("button", name="Cancel…").press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("cannot be undone")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert workflow()["status"] == "running"
    page.get_by_role("button", name="Cancel…").click()
    page.get_by_role("button", name="Cancel the workflow").click()
    expect(page.locator(".heading .badge")).to_have_text("cancelled")

    offer(client, "held", CHAIN[:1], engine="other")
    report(client, "task_cancelled", workflow_id="held", task_id="a", machine_id=HOSTILE)
    page.goto(f"{server.url}/?view=workflow&id=held")
    page.get_by_role("button", name="Free its room…").click()
    page.get_by_role("button", name="Free the room").click()
    expect(page.locator("#notice")).to_have_text("Its room is free.")
    assert get(client, "/workflows/held")["progress"]["stopping"] == 0

    page.goto(f"{server.url}/?view=workflow&id=..")
    expect(page.locator("#tasks td .id").first).to_have_text(HOSTILE)
    page.goto(f"{server.url}/?{urlencode({'view': 'machine', 'id': HOSTILE})}")
    expect(page.locator("#running")).to_contain_text(f"first of {long_id}-1")
    assert_fits_a_narrow_window(page)
    for verb, is_cordoned in (("Cordon", True), ("Uncordon", False)):
        page.get_by_role("button", name=f"{verb}…").click()
        page.get_by_role("button", name=verb, exact=True).click()
        expect(page.get_by_role("status")).to_contain_text(f"is {verb.lower()}ed")
        assert server.status()["machines"][0]["cordoned"] == is_cordoned
    assert "hacked" not in page.title().removeprefix(HOSTILE)


@pytest.mark.parametrize("redis_url", ["redis"], indirect=True)
def test_trouble_shows_and_no_address_is_a_dead_end(
    page, start, store_flags, pool_models, redis_server
):
    server = start(*store_flags)
    page.goto(server.url)
    expect(page.locator("#resources")).to_contain_text("No machines yet")
    make_trouble(server.client, "lab")
    kinds = ["failing", "expired", "overdue", "lost", "cordoned", "draining"]
    expect(page.locator("#attention .badge")).to_have_text(kinds)

    ratios = {"candidate_over_incumbent": 1.25, "candidate_over_eft": 1, "incumbent_over_eft": 0.8}
    counts = {"incumbent": 1, "streams": 1, "decisions": 1}
    verdict = Verdict(outcome="refused", incumbent_loses_to_eft=False, **counts, **ratios)
    pool_models.write("lab", Progress(verdicts=[verdict]))
    report(server.client, "workflow_cancelled", "lab", workflow_id="trouble")
    server.post("/assign", "lab", task_id="t", task={"workload": 6})
    report(server.client, "task_finished", "lab", workflow_id="t", task_id="t", time=1006)
    expect(page.locator("#model")).to_contain_text("1.250")
    expect(page.locator("#flowtime polyline")).to_have_count(2)

    machines = [{"id": f"node-{n}", "slots": 70} for n in range(500)]
    server.post("/machines", "big", machines=machines, clock="virtual")
    task = {"workload": 5, "candidates": ["node-499"]}
    asks = [{"workflow_id": "w", "task_id": f"t{n}", "task": task} for n in range(73)]
    server.post("/assign/batch", "big", tasks=asks)
    page.goto(f"{server.url}/?pool=big&view=machines&offset=300&utm_source=chat&sort=nonsense")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("td[data-label=queued]").last).to_have_text("3")
    assert_fits_a_narrow_window(page)
    page.get_by_role("link", name="node-499").click()
    expect(page.locator("#queue tbody tr")).to_have_count(3)
    expect(page.locator("#running tbody tr")).to_have_count(70)

    for address, way_on in (
        ("/?pool=nowhere", "big"),
        ("/?pool=lab&view=workflow&id=gone", "All workflows of this pool"),
        ("/?pool=lab&view=workflows&next=garbled", "All workflows of this pool"),
        ("/some/where?pool=lab", "Open the console"),
        ("/status?pool=lab&stray=<img src=x>", "Open the console"),
    ):
        page.goto(server.url + address)
        page.get_by_role("link", name=way_on).click()
        expect(page.locator("h1")).to_have_text("Workflows" if "All" in way_on else "Overview")

    redis_server.kill()
    expect(page.get_by_role("alert")).to_contain_text("Redis")
    redis_server.start()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_the_pages_work_with_a_key_behind_a_prefix(page, start):
    server = start("--policy", "eft")
    with proxy_with_a_prefix(server.url) as proxy:
        page.goto(f"{proxy}/tools/raise/docs")
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".auth-container input").fill("full")
        page.get_by_role("button", name="Apply credentials").click()
        page.get_by_role("button", name="Close").first.click()
        expect(page.locator(".opblock-summary-method").last).to_have_text("DELETE")
        page.locator(".opblock-summary-control").first.click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")

        page.get_by_role("link", name="Console", exact=True).click()
        expect(page.locator("#owners")).to_contain_text("vision")
        page.goto(f"{proxy}/tools/raise/?pool=example&view=workflow&id=w1")
        page.get_by_role("button", name="Change deadline").click()
        page.get_by_label("Deadline, in your local time").fill("2040-01-02T03:04:05")
        page.get_by_label("A key that may write").fill("full")
        page.keyboard.press("Enter")
        expect(page.locator("#progress")).to_contain_text("Jan 2, 2040, 3:04:05")
        page.goto(f"{proxy}/tools/raise/no/such/page")
        page.get_by_role("link", name="Open the console").click()
        expect(page.locator("h1")).to_have_text("Overview")


def test_no_other_site_can_make_a_browser_change_anything(page, start_server):
    class OtherSite(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f'<iframe src="{server.url}/"></iframe>'.encode())

    # Without keys, which is the weaker case.
    server = start_server("--learner", "off")
    server.post("/machines", machines=[{"id": "m"}])
    offer(server.client, "w", CHAIN)
    post(server.client, "/models/pin", version=1)
    with serving(OtherSite) as other:
        page.goto(other)
        page.evaluate(
            """async (url) => {
              const body = '{"events": [{"type": "workflow_cancelled", "workflow_id": "w"}]}';
              for (const path of ["/events", "/models/unpin"])
                for (const mode of ["cors", "no-cors"])
                  for (const type of ["application/json", "text/plain"]) {
                    const headers = { "Content-Type": type };
                    const request = { method: "POST", mode, headers, body };
                    await fetch(url + path, request).catch(() => {});
                  }
            }""",
            server.url,
        )
        assert page.frames[1].locator("#view").count() == 0
    assert get(server.client, "/workflows/w")["status"] == "running"
    assert get(server.client, "/models")["pinned"]
    assert 'raise_errors_total{code="forbidden"}' in server.client.get("/metrics").text
