import os

import pytest

from tests.dashboard import troubled
from tests.query import granite

serving = pytest.importorskip("tests.dashboard.serving", reason="needs the dashboard extra")


@pytest.fixture(scope="session")
def granite_url(tmp_path_factory):
    """A dashboard of the lake of tests/query/granite.py."""
    with serving.serve(granite.write(str(tmp_path_factory.mktemp("dashboard")))) as url:
        yield url


@pytest.fixture(scope="session")
def troubled_url(tmp_path_factory):
    """A dashboard of the lake of troubled.py."""
    with serving.serve(troubled.write(str(tmp_path_factory.mktemp("troubled")))) as url:
        yield url


@pytest.fixture(scope="module")
def browser():
    if not serving.CHROMIUM:
        missing = pytest.fail if os.environ.get("ROUTELAKE_REQUIRE_BROWSER") else pytest.skip
        missing("the dashboard's pages are not tested: there is no chromium on PATH or in ROUTELAKE_CHROMIUM")
    with serving.chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def shared_tab(browser):
    from tests.dashboard.tab import Tab

    return Tab(browser.new_page(viewport={"width": 1400, "height": 1000}))


@pytest.fixture
def tab(shared_tab):
    yield shared_tab
    errors, shared_tab.errors = shared_tab.errors, []
    assert not errors and not shared_tab.strangers
