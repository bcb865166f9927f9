"""In a real browser."""

import pytest
from playwright.sync_api import expect, sync_playwright

from service.models.records import Progress, Verdict

HOSTILE = "<img src=x onerror=document.title='hacked'></script>"
# Without these, Chromium calls home.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def page(program):
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        yield browser.new_page(http_credentials={"username": "", "password": "look"})
        browser.close()


@pytest.mark.parametrize("redis_url", ["redis"], indirect=True)
def test_the_page_follows_a_pool(page, start_server, store_flags, pool_models, redis_server):
    server = start_server("--api-key", "full", "--read-key", "look", *store_flags)
    server.client.headers["Authorization"] = "Bearer full"
    requested, errors = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    expect(page.locator("#machines")).to_contain_text("None yet")

    def send(path, **body):
        server.client.post(path, params={"pool": HOSTILE}, json=body).raise_for_status()

    send("/machines", machines=[{"id": HOSTILE, "speed": 2}], clock="virtual")
    for name in (HOSTILE, "second", "third"):
        send("/assign", task_id=name, task={"workload": 8, "type": HOSTILE}, time=0)
    expect(page.locator("#gantt rect")).to_have_count(3)
    expect(page.locator("#pools")).to_have_value(HOSTILE)
    expect(page.locator("#machines td").first).to_have_text(HOSTILE)

    finished = {"type": "task_finished", "workflow_id": HOSTILE, "task_id": HOSTILE, "time": 6}
    send("/events", events=[finished])
    expect(page.locator("#figures dd").first).to_have_text("6 s")
    expect(page.locator("#flowtimes polyline")).to_have_count(2)
    expect(page.locator("#latency polyline")).to_have_count(1)
    expect(page.locator("#gantt rect title").first).to_have_text(f"{HOSTILE} of {HOSTILE}: 6 s")
    expect(page.locator("#machines td").nth(3)).to_have_text("2")

    ratios = {"candidate_over_incumbent": 1.25, "candidate_over_eft": 1, "incumbent_over_eft": 0.8}
    verdict = Verdict(
        outcome="refused",
        incumbent=1,
        incumbent_loses_to_eft=False,
        streams=1,
        decisions=1,
        part="dispatch",
        candidate_over_rule=1.125,
        **ratios,
    )
    pool_models.write(HOSTILE, Progress(verdicts=[verdict]))
    for text in ("1.250", "dispatch", "1.125"):
        expect(page.locator("#verdicts")).to_contain_text(text)
    expect(page.locator("#model")).to_contain_text("Version 1")

    redis_server.kill()
    expect(page.get_by_role("alert")).to_contain_text("Redis")
    redis_server.start()
    expect(page.get_by_role("alert")).to_be_hidden()
    assert (page.title(), page.locator("img").count(), errors) == ("raise-scheduler", 0, [])
    assert all(url.startswith(server.url) for url in requested)
