"""What import-linter cannot see of the package's layout."""

import re
from pathlib import Path

import routelake

PACKAGE = Path(routelake.__file__).parent


def test_other_packages_reach_a_run_only_through_the_internal_interface():
    private = re.compile(r"(?<!self)\._(snapshot|manifest|store|catalog|fetcher|compact|verify)\b")
    outside = [path for path in PACKAGE.rglob("*.py") if not path.is_relative_to(PACKAGE / "lake")]
    assert [str(path) for path in outside if private.search(path.read_text())] == []
