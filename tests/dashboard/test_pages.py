"""The pages, in headless Chromium."""

import csv
from pathlib import Path

import numpy as np
from playwright.sync_api import expect
from tokenizers import Tokenizer, models

import routelake
from tests.dashboard.serving import serve
from tests.query import granite

MARKUP = """<img src=x onerror="document.title='ran'"><a href="/x">'&amp;</a>"""


def assert_shows(tab, load, nth=0):
    doublings = np.log2(np.maximum(load / load.mean(axis=1, keepdims=True), 0.25))
    np.testing.assert_allclose(tab.plotted("heatmap", "z", nth=nth), doublings, atol=1e-3)


def test_the_overview_sums_up_the_lake_and_leads_to_a_run(tab, granite_url):
    tab.open(granite_url)
    expect(tab.tile("Runs")).to_have_text("2")
    expect(tab.tile("Tokens")).to_have_text("6.64K")  # 44 requests of 151
    expect(tab.tile("Coverage")).to_have_text("99.84%")  # 10 of 6,600 are missing
    expect(tab.card("alerts")).to_contain_text("5 tokens (0.42%) have no routing")
    assert sum(tab.plotted("ingest", "y", trace=1)) == 12 * 151
    tab.card("runs").get_by_role("link", name="grpo").click()
    assert_shows(tab, granite.load())


def test_filters_live_in_the_url_and_back_undoes_them(tab, granite_url):
    tab.open(granite_url, page="run", run="grpo")
    tab.page.get_by_label("Phase").select_option("Response")
    tab.page.get_by_label("Label").select_option("domain = math")
    tab.page.get_by_label("From step").fill("2")
    tab.page.keyboard.press("Enter")
    assert_shows(tab, granite.load(phase="response", labels={"domain": "math"}, first_step=2))
    tab.page.reload()
    assert_shows(tab, granite.load(phase="response", labels={"domain": "math"}, first_step=2))
    assert tab.plotted("balance", "x") == tab.plotted("reward", "x") == [2, 3]
    assert len(tab.plotted("ranks", "y")) == 8
    tab.page.go_back()
    expect(tab.page.get_by_label("From step")).to_have_value("")
    assert_shows(tab, granite.load(phase="response", labels={"domain": "math"}))


def test_clicking_a_cell_shows_that_expert(tab, granite_url):
    tab.open(granite_url, page="run", run="grpo")
    tab.click_cell(9, 20)
    expect(tab.card("expert_history")).to_contain_text("Layer 9, expert 20")
    load = granite.step_loads()[:, 9]
    np.testing.assert_allclose(tab.plotted("expert_history", "y"), load[:, 20] / load.mean(axis=1))
    domains = ("code", "math", "multilingual", "prose")
    shares = [granite.routed_to(granite.rows(labels={"domain": domain}))[:, 9, 20].mean() for domain in domains]
    np.testing.assert_allclose(tab.plotted("expert_labels", "x"), sorted(shares, reverse=True))
    assert all(" of " in text for text in tab.plotted("expert_tokens", "text"))


def test_a_chart_downloads_its_data_and_opens_its_query_in_the_sql_box(tab, granite_url):
    tab.open(granite_url, page="run", run="grpo", last_step=0)
    card, load = tab.card("heatmap"), granite.load(last_step=0)
    with tab.page.expect_download() as download:
        card.get_by_role("link", name="CSV").click()
    rows = csv.DictReader(Path(download.value.path()).read_text().splitlines())
    assert [int(row["tokens"]) for row in rows] == load.ravel().tolist()
    card.get_by_role("button", name="SQL").click()
    expect(card.locator("pre")).to_contain_text("expert_totals('grpo', last_step := 0)")
    card.get_by_role("link", name="Open in the SQL box").click()
    expect(tab.page.locator("tbody tr").first.locator("td").nth(2)).to_have_text(str(load[0, 0]))
    tab.page.get_by_label("Query").fill("DROP VIEW runs")
    tab.page.keyboard.press("Control+Enter")
    expect(tab.page.locator(".failure")).to_contain_text("read-only")


def test_a_request_shows_its_missing_rows(tab, granite_url):
    tab.open(granite_url, page="requests", run="grpo", search="request-4")
    tab.card("requests").get_by_role("link").filter(has_text="request-4").click()
    tab.page.get_by_role("button", name="Later").click()
    expect(tab.card("request_routing")).to_contain_text("no routing")
    assert tab.page.locator(".token.missing").evaluate_all("all => all.map(t => +t.dataset.position)") == [
        *range(105, 110)
    ]
    flags = granite.routed_to(granite.rollouts()[4].experts)
    kept = (flags[96:105] & flags[95:104]).sum(axis=-1).T
    assert [row[:10] for row in tab.plotted("request_routing", "z")] == [[*row, None] for row in kept.tolist()]
    tab.open(granite_url, page="request", run="grpo", request="request-0")
    expect(tab.card("request_tokens").locator(".badge")).to_have_text(["response"])


def test_two_steps_and_two_runs_stand_side_by_side(tab, granite_url):
    tab.open(granite_url, page="compare", run="grpo")
    assert_shows(tab, granite.step_loads()[0])
    assert_shows(tab, granite.step_loads()[-1], nth=1)
    assert len(tab.plotted("drift", "y")) == len(tab.plotted("difference", "z")) == 24
    tab.page.get_by_label("Run B").select_option("trainer")
    expect(tab.card("heatmap").locator("h2")).to_have_text("A: grpo, steps 0 to 3")
    assert_shows(tab, granite.load())
    assert_shows(tab, granite.load(granite.trainer_rollouts()), nth=1)
    tab.page.get_by_role("button", name="Compare token by token").click()
    assert 0.75 < np.mean(tab.plotted("agreement", "y", trace=1)) < 0.85  # a fifth of the choices were moved
    expect(tab.card("agreement")).to_contain_text("choices of routers")
    tab.page.get_by_label("Run B").select_option("grpo")
    expect(tab.card("agreement", "empty")).not_to_contain_text("choices of routers")
    expect(tab.card("agreement", "empty")).not_to_contain_text("compare_layers")


def test_the_sql_box_keeps_a_value_on_its_lines(tab, granite_url):
    tab.open(granite_url, page="sql", query="SELECT E'a  b\\nc', repeat('step-1/', 99)")
    assert tab.page.locator("tbody td").first.inner_text() == "a  b\nc"
    assert tab.page.locator("tbody tr").bounding_box()["height"] < 60


def test_the_theme_follows_the_system_until_one_is_chosen(tab, granite_url):
    tab.open(granite_url, page="run", run="grpo")
    light = tab.plotted("heatmap", "colorscale")
    tab.page.emulate_media(color_scheme="dark")
    expect(tab.page.locator("body")).to_have_css("background-color", "rgb(15, 19, 25)")
    assert tab.plotted("heatmap", "colorscale") != light
    tab.page.get_by_label("Theme").select_option("Light")
    assert tab.plotted("heatmap", "colorscale") == light


def test_loading_empty_and_error_states_say_what_they_are(tab, granite_url):
    tab.open(granite_url, page="run", run="nope")
    expect(tab.page.get_by_role("heading")).to_have_text("There is no run “nope”")
    held = []
    tab.page.route("**/api/charts/heatmap*", lambda route: held.append(route), times=1)
    tab.open(granite_url, page="run", run="grpo", first_step=99, ranks=64)
    expect(tab.page.locator("[data-chart=heatmap]")).to_contain_text("Loading…")
    while not held:
        tab.page.wait_for_timeout(20)
    held[0].abort()
    tab.card("heatmap", "error")
    expect(tab.card("heatmap", "empty")).to_contain_text("No routing matches")  # the next look asks again
    expect(tab.card("ranks", "error")).to_contain_text("ranks must be at most 32")


def test_an_open_page_follows_commits_and_shows_names_as_text(tab, tmp_path):
    Tokenizer(models.WordLevel({"a": 0, MARKUP: 1}, "a")).save(str(tmp_path / "tokenizer.json"))
    lake, page = routelake.Lake(tmp_path / "lake"), tab.page

    def assert_only_text(place):
        expect(place).to_contain_text(MARKUP[:14])
        assert not page.locator("main img, main svg a").count() and page.title() != "ran"

    with serve(lake.url) as url:
        tab.open(url)
        expect(page.get_by_role("heading")).to_have_text("This lake has no runs yet")
        run = lake.create_run(
            MARKUP, routelake.ModelShape(3, 4, 1, [0, 2]), rollup_labels=[MARKUP], model=str(tmp_path)
        )
        with run.writer() as writer:
            writer.append(MARKUP, [1, 0, 1], [[[0], [1]], [[2], [1]]], labels={MARKUP: MARKUP})
        assert_only_text(tab.card("ingest").locator(".legend"))
        tab.open(url, page="run", run=MARKUP, layer=0, expert=0)
        assert_only_text(tab.card("expert_labels").locator(".ytick"))
        expect(tab.card("expert_tokens").locator(".ytick")).to_contain_text("<img·src=x·onerror")
        assert tab.plotted("heatmap", "z") == [[1, -2, 1, -2], [], [-2, 2, -2, -2]]
        with run.writer() as writer:
            writer.append("later", [0, 0, 0], [[[1], [0]], [[3], [0]]])
        expect(tab.tile("Routed tokens")).to_have_text("4")
        assert tab.plotted("heatmap", "z") == [[0, 0, 0, 0], [], [1, 1, -2, -2]]
        tab.open(url, page="request", run=MARKUP, request=MARKUP)
        assert_only_text(tab.card("request_tokens").locator(".token").first)
        expect(tab.card("request_routing").locator(".xtick").first).to_contain_text("<img·src=x")
    expect(page.locator("#trouble")).to_contain_text("does not answer")


def test_94_layers_of_512_experts_can_be_told_apart_and_clicked(tab, tmp_path):
    experts = np.random.default_rng(0).random((60, 94, 512)).argpartition(10)[:, :, :10]
    with routelake.Lake(tmp_path).create_run("wide", routelake.ModelShape(94, 512, 10)).writer() as writer:
        writer.append("a", None, experts)
    with routelake.Lake(tmp_path).create_run("x", granite.SHAPE).writer() as writer:
        granite.append(writer, granite.rollouts()[0])
    with serve(tmp_path) as url:
        tab.open(url, page="run", order="id")
        area = tab.card("heatmap").locator(".nsewdrag").bounding_box()
        assert area["width"] / 512 >= 2 and area["height"] / 94 >= 5
        tab.click_cell(40, 300, (94, 512))
        expect(tab.card("expert_history")).to_contain_text("Layer 40, expert 300")
        expect(tab.card("balance").locator(".xtick").last).not_to_contain_text(".")  # one minute, not milliseconds
        tab.open(url, page="compare", run="x", other="wide")
        expect(tab.card("difference", "empty")).to_contain_text("A has 32 experts a layer and B has 512")
        tab.page.goto("about:blank")
