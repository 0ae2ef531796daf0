import numpy as np
import pytest

import routelake
from routelake.capture import Recorder, Request, WriterProcess
from routelake.errors import InputError, StorageError
from tests.capture.driver import PAGE_SIZE, SHAPE
from tests.kernels.common import DEVICE

TOKENS = list(range(100, 109))
EXPERTS = np.tile([1, 2], (8, 3, 1))


def test_a_recorder_stores_through_the_process_and_the_childs_errors_reach_the_caller(driver):
    with WriterProcess(driver.run, source="engine") as writer:
        with Recorder(writer, num_blocks=4, page_size=PAGE_SIZE, device=DEVICE) as driver.recorder:
            rows = driver.compute(TOKENS[:4], [0])
            assert driver.finish("a", TOKENS, [0, 1]) == rows + [None] * 4
            driver.recorder.abort([Request("dropped", TOKENS, [0, 1])], keep=False)
            driver.recorder.finish([Request("bad", TOKENS, [0, 1], step=-1)])
            with pytest.raises(InputError, match="request 'bad': step must be at least 0"):
                driver.recorder.flush()
        with pytest.raises(InputError, match="cannot be sent"):
            writer.append("b", TOKENS, EXPERTS, labels={"domain": lambda: 0})
        writer.annotate("a", reward=1.0)
    assert driver.run.request_ids() == ["a", "dropped"]
    assert driver.run.get("a").annotations == {"reward": 1.0}
    with pytest.raises(InputError, match="closed"):
        writer.flush()


def test_what_was_appended_is_committed_if_the_engine_goes_away(lake):
    writer = WriterProcess(lake.create_run("run", SHAPE))
    writer.append("a", TOKENS, EXPERTS)
    writer._end()  # the pipes close, as when a process dies
    assert writer.run.get("a").experts[:8].tolist() == EXPERTS.tolist()


def test_a_child_that_was_killed_is_an_error_and_not_a_success(lake):
    writer = WriterProcess(lake.create_run("run", SHAPE))
    writer._child.kill()
    with pytest.raises(StorageError, match="ended with status -9"):
        writer.flush()


def test_a_lake_in_this_processs_memory_is_refused():
    with pytest.raises(InputError, match="memory://"):
        WriterProcess(routelake.Lake("memory://writer-process").create_run("run", SHAPE))
