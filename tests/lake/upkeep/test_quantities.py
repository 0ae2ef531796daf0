from datetime import timedelta

import pytest

from routelake import InputError
from routelake.lake.upkeep.retention import Retention


@pytest.mark.parametrize(
    ("given", "seconds"),
    [("48h", 172800), ("1h30m", 5400), (" 1.5 d", 129600), ("2W", 1209600), (90, 90), (timedelta(minutes=2), 120)],
)
def test_durations(given, seconds):
    assert Retention.checked(None, given, None).keep_for == seconds


@pytest.mark.parametrize(
    ("given", "nbytes"), [("2TB", 2 * 10**12), ("1.5 GiB", 3 << 29), ("10kb", 10_000), ("500", 500), (2e12, 2 * 10**12)]
)
def test_sizes(given, nbytes):
    assert Retention.checked(None, None, given).keep_bytes == nbytes


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("keep_steps", [0, -1, 1.5, "3", True]),
        ("keep_for", ["48", "", "h", "-1h", "0s", "6M", "1,5h", "٤h", "1e9h", "9999999w", float("nan"), True, [1]]),
        ("keep_bytes", ["2T", "", "TB", "-2TB", "0", "0.1B", "1,5GB", "99999999PB", 0.5, float("inf"), True]),
    ],
)
def test_a_value_that_is_wrong_or_ambiguous_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(InputError, match=name):
            Retention.checked(**dict.fromkeys(["keep_steps", "keep_for", "keep_bytes"]) | {name: value})


def test_limits_read_as_they_were_given():
    assert str(Retention.checked(50, "48h", "2TB")) == "50 steps, 48h, 2TB"
    assert [str(Retention.checked(None, text, None)) for text in ("7d", "90m", "1.5s")] == ["7d", "90m", "1.5s"]
