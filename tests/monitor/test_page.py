"""The page, in Chromium."""

import http.client
import shutil

import pytest

from covey.monitor.web import WebServer
from tests.monitor.support import ScriptedHistory, report

MARKUP = "<img src=x onerror=document.title=1>"


@pytest.fixture
def server():
    with WebServer("127.0.0.1", 0) as server:
        yield server


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser.new_page()


def test_it_follows_a_run_of_a_hundred_peers_and_shows_their_text_as_text(server, page):
    from playwright.sync_api import expect

    def advance(epoch):
        history.seconds += 2
        for number, name in enumerate([MARKUP, *(f"peer {number}" for number in range(1, 100))]):
            history.hear(str(number), report(name, epoch, {"loss": 1 / epoch, MARKUP: epoch}, late=["57"]))
        server.show(history.view())

    history, errors, requests = ScriptedHistory(), [], []
    expect.set_options(timeout=60_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    server.show(history.view())
    page.goto(server.url)
    expect(page.get_by_role("status")).to_contain_text("No peer is in a run named 'run'")

    for epoch in range(1, 5):
        advance(epoch)
    rows = page.locator("#peers tr")
    expect(page.locator("#epoch")).to_have_text("4")
    expect(rows).to_have_count(100)
    expect(page.locator("#metric")).to_have_text("0.25")
    expect(page.locator("#straggler")).to_have_text("peer 57")
    assert page.locator("#progress").evaluate("bar => bar.value") == 0.5
    assert "Held up by peer 57" in page.locator("#round-chart title").last.text_content()
    heights = page.locator("#metric-chart polyline").evaluate("line => [...line.points].map(point => point.y)")
    assert heights == sorted(heights) != [heights[0]] * len(heights)

    page.get_by_role("button", name="Held up").click()
    page.get_by_label("Metric", exact=True).select_option(MARKUP)
    advance(5)
    expect(page.locator("#metric")).to_have_text("5")
    expect(rows.first).to_contain_text("peer 57")
    page.get_by_label("Filter the peers").fill("IMG")
    expect(rows.locator("td:first-child")).to_have_text([MARKUP])
    assert page.locator("img").count() == 0

    page.route("**/run.json", lambda route: route.abort())
    expect(page.locator("#state")).to_have_text("offline")
    assert not errors
    assert all(url.startswith(server.url) for url in requests)


@pytest.mark.parametrize(
    ("path", "host", "status"),
    [
        ("/", "localhost:8642", 200),
        ("/", "[::1]", 200),
        ("/run.json", "127.0.0.1", 503),
        ("/", "rebound.example", 403),
        ("/../web.py", "localhost", 404),
    ],
)
def test_it_serves_only_its_own_files_under_a_local_name(server, path, host, status):
    connection = http.client.HTTPConnection(*server.server_address)
    connection.request("GET", path, headers={"Host": host})
    assert connection.getresponse().status == status
    connection.close()
