"""From a symptom to the step, the layer, the requests and their tokens, in headless Chromium."""

import json
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import routelake
from tests.dashboard import troubled
from tests.dashboard.serving import serve


def layout(tab, chart, path):
    return tab.card(chart).locator(".js-plotly-plot").evaluate(f"node => node.layout.{path}")


def test_health_has_one_axis_with_its_marks_and_an_attempt_laid_over(tab, troubled_url):
    tab.open(troubled_url, page="health", run="job")
    charts = ["reward", "metric", "layer_mismatch", "balance", "layer_imbalance", "coverage_history"]
    assert len({round(tab.place(chart, 7)[0]) for chart in charts}) == 1
    marks = {shape["name"]: shape["x1"] for shape in layout(tab, "balance", "shapes")}
    assert marks == {"mark": 5.5, "retention": 1.5}
    assert tab.plotted("layer_mismatch", "z")[1] == [0.1] * 8 + [0.5] * 2
    expect(tab.page.locator("[data-chart=metric] h2")).to_have_text(
        ["routelake/k3_kl", "routelake/router_mismatch", "loss"]
    )
    tab.page.get_by_label("Lay over").select_option("Attempt 0, to step 11")
    expect(tab.card("reward").locator(".trace")).to_have_count(2)
    assert tab.plotted("reward", "x", trace=1) == [*range(5, 12)]
    np.testing.assert_allclose(tab.plotted("reward", "y", trace=1), np.arange(5, 12) / 100 - 1.5)
    tab.click_at("reward", 11)
    expect(tab.column("requests")).to_have_text(["11/3", "11/2", "11/1", "11/0"])
    assert tab.state()["run"] == "job@0"


def test_a_drag_narrows_every_chart(tab, troubled_url):
    tab.open(troubled_url, page="health", run="job")
    tab.card("coverage_history")
    start, end = tab.place("reward", 4), tab.place("reward", 7)
    tab.page.mouse.move(*start)
    tab.page.mouse.down()
    tab.page.mouse.move(*end, steps=3)
    tab.page.mouse.up()
    expect(tab.card("coverage_history").locator(".xtick")).to_have_text(["4", "5", "6", "7"])


def test_a_collapse_leads_to_its_step_its_layer_its_requests_and_their_tokens_on_s3(tab, s3_url):
    troubled.job(routelake.Lake(s3_url))
    with serve(s3_url) as url:
        tab.open(url)
        tab.card("alerts").get_by_role("link", name="layer 2 is down to 1.0 of 8 experts in effect, from 8").click()
        expect(tab.card("balance")).to_contain_text("Imbalance of layer 2")
        tab.click_at("layer_imbalance", 8, 2)
        expect(tab.tile("Requests")).to_have_text("4")
        tab.page.get_by_role("link", name="expert 0: 8.00×").click()
        tab.card("expert_history").get_by_role("link", name="The requests that use it").click()
        expect(tab.column("requests")).to_have_text(["8/0", "8/1", "8/2", "8/3"])
        tab.page.get_by_role("link", name="8/1").click()
        assert tab.plotted("request_routing", "z")[1] == [1] * 64 + [None]
        for page, chart in {"compare": "moved_experts", "placement": "placement"}.items():
            tab.open(url, page=page, run="job")
            tab.card(chart)
        tab.page.goto("about:blank")


def test_a_mismatch_leads_to_the_tokens_that_the_trainer_routes_elsewhere(tab, troubled_url):
    tab.open(troubled_url, page="health", run="job")
    tab.card("alerts").get_by_role("link", name="routelake/router_mismatch/2 has risen").click()
    expect(tab.page.locator(".pointed h2")).to_have_text("routelake/router_mismatch/2")
    tab.click_at("layer_mismatch", 9, 2)
    expect(tab.column("differing_requests")).to_have_text(["9/2", "9/1"])
    tab.card("differing_tokens").get_by_role("link", name="#40").click()
    expect(tab.card("request_tokens").locator(".differs")).to_have_text(["#30", "#40"])
    assert np.argwhere(np.array(tab.plotted("request_routing", "z")) == 1).tolist() == [[0, 16], [1, 6], [1, 16]]


@pytest.mark.parametrize(
    ("alert", "place", "evidence"),
    [
        ("disagree", ".token.conflict", "#"),
        ("was stuck", "[data-chart=requests] tbody", "stuck"),
        ("has sent nothing", ".pointed tr:has(.warn)", "engine-3"),
        ("upkeep has never", ".pointed tbody", "the store refused"),
    ],
)
def test_each_alert_opens_its_evidence(tab, troubled_url, alert, place, evidence):
    tab.open(troubled_url, page="health", run="agent")
    tab.card("alerts").get_by_role("link", name=alert).click()
    expect(tab.page.locator(place)).to_contain_text(evidence)
    expect(tab.page.locator(place)).to_be_in_viewport()


def test_a_long_request_lists_its_parts_and_each_leads_to_its_tokens(tab, troubled_url):
    tab.open(troubled_url, page="requests", run="agent", episode="task", sort="-tokens")
    tab.card("requests").get_by_role("link", name="110", exact=True).click()  # its missing tokens
    expect(tab.card("request_tokens").locator(".chosen.missing")).to_have_text("#500")
    expect(tab.column("request_turns")).to_have_text(["1", "1", "2", "2", "3", "3"])
    expect(tab.column("request_versions", 3)).to_have_text(["weights-a", "–", "–"])
    expect(tab.column("request_branches", 2)).to_have_text(["retry-1", "retry-2"])
    tab.card("request_turns").get_by_role("link", name="21000 to 32767").click()
    expect(tab.card("request_tokens").locator(".chosen")).to_have_text("#21000")
    assert tab.page.locator(".token").count() < 2500
    expect(tab.card("request_tokens").locator(".chosen")).to_be_in_viewport()
    strip = tab.page.locator(".strip")
    strip.click(position={"x": strip.bounding_box()["width"] - 5, "y": 8})
    expect(tab.card("request_tokens")).to_contain_text("to 32767")


def test_the_table_sorts_and_pages(tab, tmp_path):
    with routelake.Lake(tmp_path).create_run("r", troubled.SHAPE).writer() as writer:
        for number in range(120):
            writer.append(f"q{number}", range(number + 2), troubled.even(number + 1))
    with serve(tmp_path) as url:
        tab.open(url, page="requests", run="r")
        tab.card("requests").get_by_role("link", name="Tokens").click()
        expect(tab.column("requests").first).to_have_text("q119")
        tab.page.get_by_role("button", name="Last").click()
        expect(tab.card("requests")).to_contain_text("101 to 120 of 120")
        tab.page.get_by_label("Tokens to").fill("11")
        tab.page.keyboard.press("Enter")
        expect(tab.column("requests")).to_have_text([f"q{number}" for number in range(9, -1, -1)])
        tab.page.goto("about:blank")


def test_a_serving_run_goes_by_time_and_says_since_when(tab, troubled_url):
    def shown(hours):
        time = troubled.SERVING_BEGAN.timestamp() + 3600 * hours
        return tab.page.evaluate("async (ms) => (await import('./static/ui.js')).localTime(ms)", 1000 * time)[:16]

    tab.open(troubled_url, page="health", run="serving")
    expect(tab.column("alerts", 2)).to_have_text([shown(2).replace("T", " ")])
    expect(tab.page.get_by_label("From step")).to_be_hidden()
    tab.page.get_by_label("From time").fill(shown(1))
    expect(tab.page.get_by_role("link", name="Whole run")).to_be_visible()
    assert tab.plotted("balance", "y") == [0, 0, 7, 7, 7, 7]
    tab.click_at("layer_imbalance", shown(2.5), 1)
    expect(tab.tile("Requests")).to_have_text("1")
    tab.tile("Requests").click()
    expect(tab.column("requests")).to_have_text(["q5"])


def test_a_serving_runs_first_hour_stands_against_its_newest(tab, troubled_url):
    tab.open(troubled_url, page="compare", run="serving")
    assert tab.plotted("difference", "z") == [[7, *[-1] * 7], [0] * 8]
    one_of_eight = (np.log(16 / 9) + np.log(2 / 9) / 8 + np.log(2) * 7 / 8) / 2  # against an even load
    np.testing.assert_allclose(tab.plotted("drift", "y"), [one_of_eight, 0], atol=1e-9)
    expect(tab.page.get_by_label("Step A")).to_be_hidden()
    tab.card("moved_experts").get_by_role("link", name="8.00×").click()
    expect(tab.column("requests")).to_have_text(["q6", "q7"])


def test_the_what_if_saves_the_map_that_it_shows(tab, granite_url):
    tab.open(granite_url, page="placement", run="grpo", slots=40, layer=3)
    expect(tab.card("placement")).to_contain_text("Fitted to steps 0-2, and judged on step 3")
    assert float(tab.tile("Fitted").inner_text()) > float(tab.tile("Default").inner_text())
    with tab.page.expect_download() as download:
        tab.page.get_by_role("button", name="Download SGLang's map").click()
    saved = json.loads(Path(download.value.path()).read_text())["physical_to_logical_map"]
    assert np.shape(saved) == (24, 40)
    expect(tab.page.locator("#holdings tbody a")).to_have_text([str(expert) for expert in saved[3]])


def test_a_very_long_link_works_or_says_what_is_wrong(tab, troubled_url):
    tab.page.goto(f"{troubled_url}/?page=requests&run=job&search={'x' * 40_000}")
    tab.card("requests", "empty")
    tab.open(troubled_url, page="requests", run="job", search="x" * 100_000)
    expect(tab.card("requests", "error")).to_contain_text("too long for the server")
    tab.page.get_by_role("link", name="Clear all filters").click()
    expect(tab.card("requests")).to_contain_text("of 32 that match")


def test_a_link_without_the_token_says_so_and_one_with_it_keeps_its_page(tab, tmp_path):
    troubled.serving(routelake.Lake(tmp_path))
    with serve(tmp_path, token="right") as url:
        for token in ("", "&token=wrong"):
            tab.page.goto(f"{url}/?page=requests{token}")
            expect(tab.page.locator("body")).to_contain_text("needs its token")
        tab.page.goto(f"{url}/?page=requests&run=serving&token=right")
        expect(tab.card("requests")).to_contain_text("of 8 that match")
        assert tab.state() == {"page": "requests", "run": "serving"}
        tab.page.context.clear_cookies()
        expect(tab.page.locator("#trouble")).to_contain_text("needs its token")
        tab.page.goto("about:blank")
