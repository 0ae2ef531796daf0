import pytest

import routelake
from tests.capture.driver import Driver


@pytest.fixture
def lake(tmp_path):
    return routelake.Lake(str(tmp_path / "lake"))


@pytest.fixture
def new_driver(lake):
    drivers = []

    def new(*args, **options):
        drivers.append(Driver(lake, *args, **options))
        return drivers[-1]

    yield new
    for driver in drivers:
        driver.recorder.close()
        driver.writer.writer.close()


@pytest.fixture
def driver(new_driver):
    return new_driver()
