"""From an alert to its evidence in headless Chromium, while commits arrive."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import routelake
from tests.dashboard.serving import serve

SHAPE = routelake.ModelShape(2, 32, 1)
STEPS = [0, 1, 2, 8, 9, 10]


def even(num_rows):
    return (np.arange(num_rows) % 32).repeat(2).reshape(-1, 2, 1)


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Layer 1 collapses in step 8. A request has a gap in step 9, ends in step 10, and is not among the newest 200."""
    lake = routelake.Lake(tmp_path_factory.mktemp("investigation"))
    with lake.create_run("r", SHAPE, rollup_labels=["domain"], buckets=1).writer() as writer:
        gap = even(32) * [[1], [0]]
        gap[4:6] = -1
        writer.append("gap", None, gap, step=9, labels={"domain": "code"})
        writer.append("gap", None, even(2) * 0, start=32, step=10, labels={"domain": "code"})
        for step in STEPS:
            for number in range(210):
                experts = even(32) * [[1], [step < 8]]
                writer.append(f"{step}/{number}", range(33), experts, step=step, labels={"domain": "math"})
    with lake.create_run("talk", SHAPE, buckets=1).writer() as writer:
        for start, stop, prompt, version in [(0, 100, 50, 3), (99, 200, 50, 3), (300, 400, 50, 3), (399, 3000, 500, 4)]:
            options = {"start": start, "prompt_tokens": prompt, "policy_version": version, "step": 9}
            writer.append("long", range(stop), even(stop - 1 - start), **options)
    return lake


@pytest.fixture(scope="module")
def url(lake):
    with serve(lake.url) as url:
        yield url


def commit(lake, run, reward):
    with lake.run(run).writer() as writer:
        writer.annotate({"r": "gap", "talk": "long"}[run], reward=reward)


def downloaded(tab, control):
    with tab.page.expect_download() as download:
        control.click()
    return list(csv.reader(Path(download.value.path()).read_text().splitlines(keepends=True)))


def test_a_collapse_is_one_entry_and_missing_routing_leads_to_its_requests(tab, url):
    tab.open(url, page="run")
    entries = tab.card("alerts").locator("tbody tr")
    assert tab.page.url.endswith("page=run&run=r")
    expect(entries.locator(".badge")).to_have_text(["Collapsing layer", "Missing routing"])
    entries.get_by_text("and 31 dead experts").click()
    expect(entries.first.get_by_role("link")).to_have_count(32)
    entries.last.get_by_role("link").click()
    expect(tab.card("requests").locator("tbody td:first-child")).to_have_text(["gap"])


def test_the_tiles_follow_the_label_and_lines_break_where_steps_are_missing(tab, url):
    tab.open(url, page="run", run="r", label="domain", value="code")
    expect(tab.tile("Requests")).to_have_text("1")
    expect(tab.tile("Coverage")).to_have_text("94.11%")  # 32 of 34
    expect(tab.card("balance").locator(".xtick")).to_have_text(["9", "10"])
    tab.open(url, page="run", run="r")
    expect(tab.tile("Requests")).to_have_text("1,261")
    assert tab.plotted("balance", "x") == [0, 1, 2, None, 8, 9, 10]


def test_a_zoom_outlives_a_click_and_top_tokens_show_their_age(tab, url, lake):
    tab.open(url, page="run", run="r")
    plot, mouse = tab.card("heatmap").locator(".js-plotly-plot"), tab.page.mouse
    area = plot.locator(".nsewdrag").bounding_box()
    left, top = area["x"] + area["width"] * 10 / 32, area["y"] + 60
    mouse.move(left, top)
    mouse.down()
    mouse.move(left + area["width"] * 3 / 32, top, steps=3)
    mouse.up()
    expect(plot.locator(".xtick")).to_have_text(["10", "11", "12"])
    tab.page.wait_for_timeout(400)  # or plotly takes the drag and the click for a double click, which ends the zoom
    tab.click_cell(0, 1, (2, 3))
    expect(tab.card("expert_history")).to_contain_text("Layer 0, expert 11")
    expect(plot.locator(".xtick")).to_have_text(["10", "11", "12"])

    assert tab.plotted("expert_tokens", "text") == ["1,260 of 1,260"]
    with lake.run("r").writer() as writer:
        writer.append("more", range(33), even(32), step=0)
    expect(tab.card("expert_tokens")).to_contain_text("The run has changed since")
    assert downloaded(tab, tab.card("expert_tokens").get_by_role("link", name="CSV"))[1][:2] == ["11", "1260"]
    tab.card("expert_tokens").get_by_role("button", name="Refresh").click()
    expect(tab.card("expert_tokens").locator(".bartext")).to_have_text("1,261 of 1,261")
    expect(tab.card("expert_tokens").locator(".age")).to_be_hidden()


def test_a_request_has_only_real_marks_and_keeps_the_readers_place(tab, url, lake):
    tab.open(url, page="request", run="talk", request="long")
    text = tab.card("request_tokens")
    expect(text.locator(".badge")).to_have_text(["turn 1", "response", "policy 3 → 4", "turn 2", "response"])
    text.locator(".flow").evaluate("node => (node.scrollTop = 400, node.id = 'old')")
    commit(lake, "talk", 1)
    expect(text.locator("#old")).to_have_count(0)
    assert text.locator(".flow").evaluate("node => node.scrollTop") == 400
    tab.open(url, page="request", run="talk", request="long", at=2500)
    expect(tab.card("request_tokens")).to_contain_text("to 2999")
    expect(text.locator(".badge")).to_have_count(0)


def test_two_runs_meet_in_the_steps_that_both_reach(tab, url):
    tab.open(url, page="compare", run="r")
    titles = tab.page.locator("[data-chart=heatmap] h2")
    expect(titles).to_have_text(["A: r, step 0", "B: r, step 10"])
    tab.page.get_by_label("Run B").select_option("talk")
    expect(titles).to_have_text(["A: r, step 9", "B: talk, step 9"])
    assert len(tab.plotted("drift", "y")) == len(tab.plotted("difference", "z")) == 2


def test_the_sql_box_shows_every_digit_saves_what_it_shows_and_keeps_a_draft(tab, url):
    values = """20000123 / 2, -12345678901234567890.5, '=1,"2"', NULL, random()"""
    tab.open(url, page="sql", query=f"SELECT {values}")
    cells, box = tab.page.locator("tbody td"), tab.page.get_by_label("Query")
    expect(cells).to_have_text(["10000061.5", "-12345678901234567890.5", '=1,"2"', "NULL", re.compile(r"\d")])
    saved = downloaded(tab, tab.page.get_by_role("button", name="Download CSV"))
    assert saved[1] == ["10000061.5", "-12345678901234567890.5", '\'=1,"2"', "", cells.last.inner_text()]
    box.fill("FROM half_written")
    for come_back in (tab.page.go_back, tab.page.get_by_role("link", name="SQL").click):
        tab.page.get_by_role("link", name="Requests").click()
        tab.card("requests")
        come_back()
        expect(box).to_have_value("FROM half_written")
    box.fill(f"SELECT len('{'x' * 100_000}')")
    tab.page.keyboard.press("Control+Enter")
    expect(cells).to_have_text(["100000"])
    expect(tab.page.locator(".aside")).to_contain_text("too long for the link")
    assert len(tab.page.url) < 100


def test_a_run_that_is_made_again_shows_its_new_shape_and_a_bad_one_a_warning(tab, url, lake):
    lake.create_run("z", SHAPE)
    tab.open(url, page="run", run="z")
    expect(tab.page.locator(".aside")).to_contain_text("2 MoE layers, 32 experts, top-1")
    held = []
    tab.page.route("**/api/lake", lambda route: held.append(route), times=1)  # the page never sees it gone
    while not held:
        tab.page.wait_for_timeout(50)
    lake.delete_run("z")
    lake.create_run("z", routelake.ModelShape(3, 32, 2))
    held[0].continue_()
    expect(tab.page.locator(".aside")).to_contain_text("3 MoE layers, 32 experts, top-2")
    Path(lake.url, "runs/run=z/run.json").write_text("{damaged")
    expect(tab.page.locator("h1")).to_have_text("Run “z” cannot be read")
    expect(tab.page.locator("#unreadable")).to_contain_text("run.json")


def test_no_page_is_wider_than_a_phone(tab, url):
    tab.page.set_viewport_size({"width": 360, "height": 740})
    pages = {
        "overview": "alerts",
        "health": "coverage_history",
        "placement": "placement",
        "run": "ranks",
        "requests": "requests",
        "compare": "drift",
        "request": "request_routing",
    }
    for page, chart in pages.items():
        tab.open(url, page=page, run="r", request="gap")
        tab.card(chart)
        assert tab.page.evaluate("document.documentElement.scrollWidth") == 360, page
    tab.page.goto("about:blank")
