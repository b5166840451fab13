"""The page, in Chromium, of made-up runs."""

import csv
import http.client
import math
import re

import pytest
from playwright.sync_api import expect

from covey.run.audience import QueueStatus
from covey.run.progress import Fault, Progress
from covey.run.saves import Save
from covey.run.vitals import Weights
from tests.monitor.browser import SCREENS, violations
from tests.monitor.support import ScriptedWatch, recent, report, version

MARKUP = "<img src=x onerror=document.title=1>"
on_both_screens = pytest.mark.parametrize("screen", SCREENS)


@pytest.fixture
def watch(server):
    with ScriptedWatch() as watch:
        server.monitor.runs, server.monitor.is_ready = {"run": watch}, True
        watch.read()
        yield watch


def train(watch, epochs, metrics=lambda epoch: {"loss": 1 / epoch, "tokens": 1_234_567 * epoch}):
    for epoch in epochs:
        watch.read(*(report(name, epoch, metrics(epoch), max_epochs=100) for name in "abc"))


def in_trouble(watch, epoch):
    """Everything that the page can show, at once."""
    queue, saves = QueueStatus(workers=2, taken=7), [Save(0, 8, f"box:/{'long/' * 30}epoch-8.safetensors")]
    watch.read(
        report("a", epoch, saves=saves, queue=queue, recent=recent(non_finite=["loss"])),
        report("b", epoch, recent=recent(weights=Weights.DAMAGED)),
        report("c", epoch, progress=Progress(version(epoch), fault=Fault.UPDATE)),
        report(MARKUP + 20 * "x", epoch, {MARKUP: 1}),
    )


def readout(page, chart="metric"):
    return page.locator(f"#{chart}-chart + .readout")


def heights(page):
    lines = "lines => lines.map(line => [...line.points].map(point => point.y))"
    return page.locator("#metric-chart polyline.curve").evaluate_all(lines)


def test_it_follows_a_run_of_a_hundred_peers_and_shows_their_text_as_text(server, watch, page):
    def advance(epoch):
        metrics = {"loss": 1 / epoch, MARKUP: epoch}
        watch.read(
            *(report(name, epoch, metrics, 100, waited=float(name != "peer 57"), max_epochs=50) for name in names)
        )

    names, rows = [MARKUP, *(f"peer {number}" for number in range(1, 100))], page.locator("#peers tr")
    page.goto(server.url)
    for epoch in range(1, 5):
        advance(epoch)
    expect(page.locator("#epoch")).to_have_text("4")
    expect(page.get_by_role("status")).to_have_text("OK The run is healthy, with 100 peers.")
    expect(rows).to_have_count(100)
    shown = {"metric": "0.25", "straggler": "peer 57", "weights": "all identical", "time-left": "about 91 s left"}
    for id_, text in shown.items():
        expect(page.locator(f"#{id_}")).to_have_text(text)
    assert page.get_by_label("50% of the next epoch").evaluate("bar => bar.value") == 0.5
    expect(readout(page, "round")).to_contain_text("last was peer 57")
    expect(rows.first).to_contain_text("83% computing, 8% waiting, 8% sending")

    page.get_by_label("Sort by").select_option(label="Held up lately")
    expect(rows.first).to_contain_text("peer 57")
    page.locator("#chosen-metric").select_option(MARKUP)
    expect(readout(page)).to_contain_text(f"{MARKUP} 4")
    page.get_by_label("Filter").fill("IMG")
    expect(rows.locator("td:first-child bdi")).to_have_text([MARKUP])
    assert page.locator("img").count() == 0

    page.route("**/runs.json*", lambda route: route.abort())
    expect(page.get_by_role("status")).to_contain_text("Alarm The monitor does not answer")


@on_both_screens
def test_a_chart_that_is_pointed_at_follows_the_run_and_the_chosen_metric(server, watch, page, screen):
    train(watch, range(1, 12))
    page.goto(server.url)
    expect(readout(page)).to_contain_text("Epoch 11: loss 0.0909091")
    chart = page.get_by_role("slider", name="by epoch").first
    (chart.tap if screen == "phone" else chart.hover)(position={"x": 1, "y": 50})
    expect(readout(page)).to_contain_text("Epoch 1: loss 1,")
    train(watch, [12])
    expect(chart).to_have_attribute("aria-valuemax", "11")
    page.locator("#chosen-metric").select_option("tokens")
    expect(readout(page)).to_contain_text("Epoch 1: tokens 1,234,567,")
    [line] = heights(page)
    assert line[0] > line[-1]


def test_the_keyboard_reaches_every_control_and_reads_values(server, watch, page):
    train(watch, range(1, 12))
    page.goto(server.url)
    expect(readout(page)).to_contain_text("Epoch 11")
    reached = []
    while "order" not in reached:
        page.keyboard.press("Tab")
        reached.append(page.evaluate("document.activeElement.id"))
        assert len(reached) < 20
    controls = "chosen-metric log first last whole csv metric-chart speed-chart round-chart events filter order"
    assert reached == controls.split()
    page.locator("#metric-chart").focus()
    for key, words in [("ArrowLeft", "Epoch 10: loss 0.1,"), ("Home", "Epoch 1:"), ("ArrowRight", "loss 0.5,")]:
        page.keyboard.press(key)
        assert words in readout(page).text_content() == page.locator("#metric-chart").get_attribute("aria-valuetext")


@on_both_screens
def test_values_of_any_size_are_readable(server, watch, page):
    cases = {
        "small": (3.1e-5, 1e-10, "0.0000310005"),
        "count": (123_456_780, 1, "123,456,785"),
        "tiny": (-2e-20, -1e-22, "-2.05e-20"),
        "huge": (-1e300, 4e299, "1e+300"),
        "flat": (0, 0, "0"),
    }
    train(watch, range(1, 6), lambda epoch: {name: base + step * epoch for name, (base, step, _) in cases.items()})
    page.goto(server.url)
    for name, (*_, text) in cases.items():
        page.locator("#chosen-metric").select_option(name)
        expect(readout(page)).to_contain_text(f"{name} {text},")
        expect(page.locator("#metric")).to_have_text(text)
        labels = page.locator("#metric-chart svg").evaluate(
            """svg => [...svg.querySelectorAll('text')].map(text => [
                text.textContent, text.getAttribute('text-anchor'), text.getBBox().x,
                svg.clientWidth - text.getBBox().x - text.getBBox().width])"""
        )
        assert all(min(margins) >= 0 for _, _, *margins in labels)
        ticks = [text for text, anchor, *_ in labels if anchor == "end"]
        assert len(set(ticks)) == len(ticks) > 1


def test_it_zooms_takes_a_log_scale_and_downloads_what_it_shows(server, watch, page):
    train(watch, range(1, 21), lambda epoch: {"loss": 10.0**-epoch})
    page.goto(server.url)
    expect(readout(page)).to_contain_text("Epoch 20")
    page.get_by_label("Log scale").check()
    [line] = heights(page)
    assert line[:20] == pytest.approx([line[0] + step * (line[1] - line[0]) for step in range(20)], 1e-3)

    page.get_by_label("From epoch").fill("5")
    page.get_by_label("to epoch").fill("9")
    expect(page.locator("#metric-chart")).to_have_attribute("aria-valuemax", "4")
    with page.expect_download() as download:
        page.get_by_text("Download CSV").click()
    rows = csv.DictReader(download.value.path().read_text(encoding="utf-8-sig").splitlines())
    losses = {int(row["epoch"]): float(row["value"]) for row in rows if row["metric"] == "loss"}
    assert losses == pytest.approx({epoch: 10.0**-epoch for epoch in range(5, 10)}, rel=1e-12, abs=0)

    page.get_by_text("Show all epochs").click()
    expect(readout(page)).to_contain_text("Epoch 20")
    box = page.locator("#metric-chart").bounding_box()
    page.mouse.move(box["x"] + 1, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50)
    page.mouse.up()
    expect(page.get_by_label("From epoch")).to_have_value("1")
    expect(readout(page, "speed")).to_contain_text(re.compile("Epoch (9|10|11):"))


@on_both_screens
def test_trouble_is_shown_and_nothing_is_cut_off(server, watch, page):
    train(watch, range(1, 10))
    in_trouble(watch, 10)
    train(watch, [11])
    in_trouble(watch, 12)
    page.goto(server.url)
    expect(page.get_by_role("status")).to_contain_text("Alarm NaN or infinity in loss, on a.")
    expect(page.locator("#metric")).to_have_text("not finite")
    expect(page.locator("#weights")).to_have_text("b differs")
    expect(readout(page)).to_contain_text("Epoch 12: NaN or infinity")
    assert page.locator("#metric-chart .broken").count() == len(heights(page)) == 2
    assert page.title().startswith("Alarm")
    edges = """nodes => nodes.map(node => [node.getBoundingClientRect(), node.scrollWidth - node.clientWidth])
        .map(([box, hidden]) => [box.width, box.right, hidden])"""
    for width, right, hidden in page.locator("td, dd:not(:empty)").evaluate_all(edges):
        assert 0 < width < right <= page.viewport_size["width"]
        assert not hidden


def test_training_that_was_rolled_back_is_faint(server, watch, page):
    train(watch, range(1, 10))
    for epoch in (4, 5, 6):
        watch.read(*(report(n, epoch, {"loss": 2}, progress=Progress(version(epoch, generation=1))) for n in "abc"))
    page.goto(server.url)
    expect(readout(page)).to_contain_text("Epoch 6: loss 2, generation 1")
    kinds = page.locator("#metric-chart polyline").evaluate_all("lines => lines.map(line => line.classList[0])")
    assert sorted(kinds) == ["curve", "curve", "undone"]


@on_both_screens
def test_before_any_peer_has_joined_it_says_how_and_keeps_the_secret(server, page):
    server.monitor.is_ready, server.owner.invitation = True, "covey://secret"
    page.goto(server.url)
    expect(page.get_by_role("status")).to_contain_text("No run has begun")
    expect(page.locator("#join-code")).to_contain_text('covey.DHT("INVITATION", start=True)')
    assert "covey://secret" not in page.content()
    page.goto(server.owners_url)
    expect(page.locator("#join-code")).to_contain_text('covey.DHT("covey://secret", start=True)')
    assert page.url == server.url


def test_it_lists_the_runs(server, watch, page):
    with ScriptedWatch(run_id=MARKUP) as other:
        train(other, [7])
        server.monitor.runs[MARKUP] = other
        page.goto(server.url)
        expect(page.locator("#run")).to_have_text(MARKUP)  # The one that trains.
        expect(readout(page)).to_contain_text("Epoch 7")
        page.get_by_role("link", name="run (warning)").click()
        expect(page.get_by_role("status")).to_contain_text("No peer is in a run named 'run'")
        expect(page.locator("#join-code")).to_contain_text('run_id="run"')


@on_both_screens
def test_axe_finds_no_violation_in_light_or_dark(server, watch, page):
    def check():
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            assert not violations(page)

    server.owner.answer = lambda *_: {"folder": "kept", "restorable": [(0, 8, "kept")]}
    page.goto(server.owners_url)
    expect(page.get_by_text("How to join")).to_be_visible()
    check()
    train(watch, range(1, 5))
    watch.history.lose("c", "it does not answer")
    in_trouble(watch, 5)
    expect(readout(page)).to_contain_text("Epoch 5")
    check()
    page.get_by_role("button", name="Roll back…").press("Enter")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    check()


@pytest.mark.parametrize(
    ("path", "host", "status"),
    [
        ("/", "localhost:8642", 200),
        ("/", "[::1]", 200),
        ("/run.json", "127.0.0.1", 200),
        ("/run.json?run=other", "127.0.0.1", 404),
        (f"/curve.json?first=-1&last={10**30}", "127.0.0.1", 200),
        (f"/history.csv?first={math.nan}", "127.0.0.1", 400),
        ("/download/guess", "localhost", 404),
        ("/", "rebound.example", 403),
        ("/../web.py", "localhost", 404),
    ],
)
def test_it_serves_only_its_own_files_under_a_local_name(server, watch, path, host, status):
    connection = http.client.HTTPConnection(*server.server_address)
    connection.request("GET", path, headers={"Host": host})
    assert connection.getresponse().status == status
    connection.close()
