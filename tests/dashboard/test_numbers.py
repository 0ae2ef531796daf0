"""Numbers are shown for what they are, and lead to what they count, in headless Chromium."""

import math
import shutil
from pathlib import Path

from playwright.sync_api import expect

import routelake
from tests.dashboard import troubled
from tests.dashboard.serving import serve


def shapes(tab, chart):
    return tab.card(chart).locator(".js-plotly-plot").evaluate("node => node.layout.shapes.map(s => [s.name, s.x0])")


def test_the_overviews_tiles_lead_to_what_they_count(tab, troubled_url):
    for title, chart in {"Runs": "runs", "Ingest rate": "ingest", "Tokens": "runs", "Alerts": "alerts"}.items():
        tab.open(troubled_url)
        tab.tile(title).get_by_role("link").click()
        expect(tab.page.locator(f".pointed[data-chart={chart}]")).to_be_in_viewport()
    tab.tile("Coverage").get_by_role("link").click()  # only one run has gaps
    expect(tab.column("requests").first).to_have_text("long")
    assert tab.state()["run"] == "agent"


def test_a_reward_leads_to_its_peers_and_a_count_of_segments_to_them(tab, troubled_url):
    tab.open(troubled_url, page="requests", run="job", search="7/2")
    tab.card("requests").get_by_role("link", name="-0.93").click()
    expect(tab.column("requests")).to_have_text(["7/0", "7/1", "7/2", "7/3"])
    tab.open(troubled_url, page="requests", run="agent", search="long")
    tab.card("requests").get_by_role("link", name="3", exact=True).click()
    expect(tab.page.locator(".pointed[data-chart=request_segments] tbody tr").nth(2)).to_be_in_viewport()


def test_a_tiny_number_is_not_zero_and_nan_is_not_nothing(tab, tmp_path):
    with routelake.Lake(tmp_path).create_run("r", troubled.SHAPE).writer() as writer:
        for step, value in enumerate([1.0, 0.0003, math.nan, math.inf]):
            writer.append(f"q{step}", range(9), troubled.even(8), step=step)
            writer.annotate(f"q{step}", reward=value)
            writer.log(step, loss=value)
    with serve(tmp_path) as url:
        tab.open(url, page="health", run="r")
        expect(tab.card("metric")).to_contain_text("nan in step 2, and not finite in 1 later step")
        assert shapes(tab, "metric") == [["not finite", 2], ["not finite", 3]]
        expect(tab.card("coverage_history").locator(".ytick")).to_contain_text(["99%", "100%"])
        tab.open(url, page="requests", run="r", sort="-reward")
        expect(tab.card("requests").locator("td:last-child")).to_have_text(["1.00", "0.0003", "nan", "inf"])
        tab.page.goto("about:blank")


def test_the_lines_of_one_step_show_its_neighbours_and_lead_to_them(tab, troubled_url):
    tab.open(troubled_url, page="run", run="job", first_step=8, last_step=8, layer=2, expert=0)
    assert tab.plotted("expert_history", "y") == [1] * 8 + [8] * 2
    assert ["mark", 8] in shapes(tab, "expert_history")
    expect(tab.card("expert_tokens")).to_contain_text("in step 8")
    tab.click_at("expert_history", 3)
    expect(tab.column("requests")).to_have_text(["3/0", "3/1", "3/2", "3/3"])
    tab.page.get_by_role("link", name="3/1").click()
    expect(tab.page.get_by_label("Colour by").locator("option:checked")).to_have_text("Expert 0")
    tab.page.get_by_label("Colour by").select_option("Experts kept")
    expect(tab.page.get_by_label("Find expert")).to_have_value("")


def test_a_drag_over_time_ends_on_whole_minutes(tab, troubled_url):
    tab.open(troubled_url, page="health", run="serving")
    tab.card("coverage_history")
    area, mouse = tab.card("balance").locator(".nsewdrag").bounding_box(), tab.page.mouse
    mouse.move(area["x"] + 301, area["y"] + 20)
    mouse.down()
    mouse.move(area["x"] + 703, area["y"] + 20, steps=3)
    mouse.up()
    expect(tab.page.get_by_role("link", name="Whole run")).to_be_visible()
    assert tab.state()["since"].endswith(":00.000Z") and tab.state()["until"].endswith(":00.000Z")


def test_a_scan_of_the_whole_run_offers_the_newest_step(tab, troubled_url):
    tab.open(troubled_url, page="requests", run="job", layer=2, expert=0)
    tab.page.get_by_role("link", name="Only the newest step").click()
    expect(tab.column("requests")).to_have_text(["9/3", "9/2", "9/1", "9/0"])
    tab.open(troubled_url, page="requests", run="agent", status="conflict")
    expect(tab.column("requests")).to_have_text(["torn"])
    tab.page.get_by_role("link", name="Scan").click()
    expect(tab.page.get_by_label("Status").locator("option:checked")).to_have_text("conflict, by a scan")
    expect(tab.column("requests")).to_have_text(["torn"])


def test_a_phone_shows_as_many_tokens_as_have_room_for_a_label(tab, troubled_url):
    tab.page.set_viewport_size({"width": 360, "height": 740})
    tab.open(troubled_url, page="request", run="agent", request="long", at=500)
    shown, area = tab.plotted("request_routing", "x"), tab.card("request_routing").locator(".nsewdrag").bounding_box()
    tab.page.set_viewport_size({"width": 1400, "height": 1000})
    assert shown[0] == 500 and area["width"] / len(shown) >= 9


def test_every_page_opens_a_lake_of_version_1(tab, tmp_path):
    lake = shutil.copytree(Path(__file__).parents[1] / "lake" / "data" / "version-1", tmp_path / "lake")
    with serve(lake) as url:
        for run in ("narrow", "wide"):
            for page, chart in {
                "health": "writers",
                "run": "ranks",
                "compare": "heatmap",
                "requests": "requests",
            }.items():
                tab.open(url, page=page, run=run)
                tab.card(chart)
                expect(tab.page.locator(".card:is([data-state=loading], [data-state=error]):visible")).to_have_count(0)
            tab.column("requests").first.get_by_role("link").click()
            tab.card("request_segments")
            expect(tab.page.locator(".card:is([data-state=loading], [data-state=error])")).to_have_count(0)
        tab.page.goto("about:blank")
