import pytest

import routelake


@pytest.fixture
def lake(tmp_path):
    return routelake.Lake(str(tmp_path / "lake"))
