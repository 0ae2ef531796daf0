import numpy as np
import psutil
import pytest
import torch

from routelake.capture import Recorder, Request, WriterProcess
from routelake.errors import InputError
from tests.capture.driver import PAGE_SIZE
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
        writer.append("c", TOKENS, EXPERTS)


def test_tensors_are_sent_as_arrays_so_the_process_never_loads_torch(driver):
    with WriterProcess(driver.run) as writer:
        logprobs = torch.full((9,), -0.5, dtype=torch.bfloat16, requires_grad=True)
        writer.append("a", torch.tensor(TOKENS), torch.tensor(EXPERTS), logprobs=logprobs, step=torch.tensor(3))
        writer.annotate("a", reward=torch.tensor(0.1, dtype=torch.float64))
        assert not [part.path for part in psutil.Process(writer.pid).memory_maps() if "libtorch" in part.path]
    routing = driver.run.get("a")
    assert (routing.step, routing.logprobs.tolist(), routing.annotations) == (3, [-0.5] * 9, {"reward": 0.1})
