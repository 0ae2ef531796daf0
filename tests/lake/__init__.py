import pytest

pytest.register_assert_rewrite("tests.lake.oracle", "tests.lake.job_history")
