import pytest

import routelake
from tests.lake.common import SHAPE, put


@pytest.mark.parametrize(("compacted", "keep_steps"), [(False, None), (True, None), (True, 3)])
def test_deleted_steps_go_and_those_that_retention_emptied_stay(tmp_path, compacted, keep_steps):
    run = routelake.Lake(tmp_path).create_run("r", SHAPE)
    for step in range(5):
        put(run, f"r{step}", step=step)
    if compacted:
        run.compact(keep_steps=keep_steps)
    run.delete(steps=range(3, 5))
    for _ in range(2):
        assert routelake.connect(tmp_path).sql("SELECT list(step ORDER BY step) FROM steps").fetchall() == [
            ([0, 1, 2],)
        ]
        run.compact()
