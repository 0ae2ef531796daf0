"""The server and an open page as time passes and commits arrive."""

import gc
import threading
import weakref

import pytest
from playwright.sync_api import expect

import routelake
from routelake.dashboard import queries
from routelake.dashboard.charts import Charts
from routelake.dashboard.live import LiveLake
from routelake.query import request_rows
from tests.dashboard import troubled
from tests.dashboard.serving import serve


@pytest.fixture
def lake(tmp_path):
    troubled.job(lake := routelake.Lake(tmp_path))
    return lake


def commit(lake):
    with lake.run("job").writer() as writer:
        writer.annotate("2/0", seen=1)


def wait_for_a_refresh(tab):
    for _ in range(2):  # the page looks again only when it has drawn the last look
        with tab.page.expect_response("**/api/lake"):
            pass


@pytest.mark.parametrize(
    ("state", "last_chart"),
    [
        ({"page": "request", "request": "9/1", "layer": 2}, "request_branches"),
        ({"page": "requests", "first_step": 9}, "requests"),
        ({"page": "run", "layer": 2}, "alerts"),
    ],
)
def test_a_refresh_leaves_in_place_the_links_that_it_does_not_change(tab, lake, state, last_chart):
    with serve(lake.url) as url:
        tab.open(url, run="job", **state)
        expect(tab.page.locator(f"[data-chart={last_chart}]")).not_to_have_attribute("data-state", "loading")
        wait_for_a_refresh(tab)
        tab.page.evaluate("window.before = [...document.querySelectorAll('main :is(a, button, summary, .strip)')]")
        with tab.page.expect_request(f"**/api/charts/{last_chart}?*"):
            commit(lake)
        wait_for_a_refresh(tab)
        assert tab.page.evaluate("before.filter((node) => !node.isConnected).map((node) => node.outerHTML)") == []
        tab.page.goto("about:blank")


def test_time_alone_renews_the_alerts_and_does_not_age_a_scan(tab, lake, monkeypatch):
    monkeypatch.setattr("routelake.dashboard.live._RENEW_SECONDS", 0)
    with serve(lake.url) as url:
        tab.open(url, page="run", run="job", layer=2, expert=0)
        tab.card("expert_tokens")
        with tab.page.expect_request("**/api/charts/alerts?*"):
            pass
        wait_for_a_refresh(tab)
        expect(tab.card("expert_tokens").locator(".age")).to_be_hidden()
        tab.page.goto("about:blank")


def test_the_server_opens_its_runs_unasked_and_a_page_says_that_it_waits(tab, lake, monkeypatch):
    begun, released, requests = threading.Event(), threading.Event(), request_rows.requests

    def held(*arguments):
        begun.set()
        released.wait(120)
        return requests(*arguments)

    monkeypatch.setattr(request_rows, "requests", held)
    with serve(lake.url) as url:
        try:
            assert begun.wait(60)
            tab.open(url, page="requests", run="job")
            expect(tab.page.get_by_text("Still loading")).to_be_visible()
        finally:
            released.set()
        tab.card("requests")
        expect(tab.page.get_by_text("Still loading")).to_be_hidden()
        tab.page.goto("about:blank")


def test_the_server_keeps_no_tables_of_a_run_that_has_moved_on(lake):
    live = LiveLake(lake)
    Charts(live).answer(queries.build("requests", {"run": "job"}))
    tables = weakref.ref(live.find("job", 0).tables)
    commit(lake)
    live.look(0)
    gc.collect()
    assert tables() is None
