"""A program written against a release keeps working. Each JSON file is one release's interface, for good."""

import json
from pathlib import Path

import pytest

from tests.released.interface import describe

RELEASES = sorted(Path(__file__).parent.glob("*.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def today():
    return describe()


def lost_members(old, new):
    return [member for member in old if member not in new]


def moved_members(old, new):
    return [member for index, member in enumerate(old) if new[index : index + 1] != [member]]


def broken_parameters(old, new):
    """Those that went, moved or changed their default, and new ones that a caller would have to give."""
    by_position = [each for each in old if each.startswith("positional")]
    as_given = [each if each in old else each.partition("=")[0] for each in new]  # a required one may gain a default
    required = [each for each in new if each not in old and "=" not in each and not each.startswith("var_")]
    return moved_members(by_position, as_given) + lost_members(old, as_given) + required


@each_release
@pytest.mark.parametrize(
    ("part", "breaks"),
    [
        ("calls", broken_parameters),
        ("classes", lost_members),
        ("arguments", broken_parameters),
        ("flags", lost_members),
        ("views", moved_members),
        ("macros", moved_members),
        ("routes", lost_members),
    ],
)
def test_what_was_released_still_works(release, today, part, breaks):
    released = json.loads(release.read_text())[part]
    assert released
    assert released.keys() - today[part].keys() == set()
    assert {name: found for name, old in released.items() if (found := breaks(old, today[part][name]))} == {}


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (["positional_or_keyword a", "keyword_only b=1", "keyword_only c=2"], False),
        (["positional_or_keyword a=0", "keyword_only b=1"], False),
        (["positional_or_keyword a", "keyword_only b=2"], True),
        (["positional_or_keyword a", "keyword_only b=1", "keyword_only c"], True),
        (["positional_or_keyword c=0", "positional_or_keyword a=0", "keyword_only b=1"], True),
        (["keyword_only a", "keyword_only b=1"], True),
    ],
)
def test_only_additions_that_old_callers_can_ignore_pass(new, broken):
    assert bool(broken_parameters(["positional_or_keyword a", "keyword_only b=1"], new)) == broken
