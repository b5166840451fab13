"""Fixtures that open the page in Chromium."""

import shutil
import sys
from pathlib import Path

import pytest

from covey.monitor.web import WebServer

AXE = Path(sys.prefix) / "share" / "axe.min.js"
SCREENS = {
    "desk": {"viewport": {"width": 1280, "height": 900}},
    "phone": {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True},
}


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def server(tmp_path):
    with WebServer("127.0.0.1", 0, tmp_path / "kept") as server:
        yield server


@pytest.fixture
def screen():
    return "desk"


@pytest.fixture
def page(browser, server, screen):
    """It asks the monitor ten times as often, may load nothing from elsewhere, and may raise no error."""
    errors, requests = [], []
    with browser.new_context(**SCREENS[screen]) as context:
        context.add_init_script("{const wait = setTimeout; setTimeout = (f, ms) => wait(f, ms === 1000 ? 100 : ms)}")
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        yield page
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") for url in requests)


def violations(page):
    if not AXE.exists():
        pytest.skip("needs axe-core: make axe")
    page.evaluate(AXE.read_text(encoding="utf-8"))
    found = page.evaluate("axe.run({runOnly: ['wcag2a', 'wcag2aa', 'wcag21a', 'wcag21aa', 'wcag22aa']})")
    assert found["passes"]
    return [(rule["id"], node["html"]) for rule in found["violations"] for node in rule["nodes"]]
