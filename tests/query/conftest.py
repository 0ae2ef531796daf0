import numpy as np
import pytest

import routelake
from tests.query import granite


@pytest.fixture(scope="session")
def granite_lake(tmp_path_factory):
    return granite.write(str(tmp_path_factory.mktemp("granite")))


@pytest.fixture(scope="session")
def granite_sql(granite_lake):
    with routelake.connect(granite_lake) as connection:
        yield connection


@pytest.fixture
def numbers(granite_sql):
    """A query's result as an array of floats, with NaN for NULL."""
    return lambda query, **params: np.array(granite_sql.execute(query, params or None).fetchall(), float)
