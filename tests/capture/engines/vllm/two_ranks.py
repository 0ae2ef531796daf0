"""One of two ranks that each run the same program, with EPLB on: two_ranks.py FOLDER"""

import os
import sys
from pathlib import Path

from tests.capture.engines.vllm.offline import Check


def placement(worker):
    [state] = worker.model_runner.eplb_state.model_states.values()
    return state.physical_to_logical_map.tolist()


def main(folder):
    check = Check("rebalanced", Path(folder))
    before = check.llm.collective_rpc(placement)
    outputs = check.llm.generate([check.prompt(100) for _ in range(8)], check.params(40), use_tqdm=False)
    assert check.llm.collective_rpc(placement) != before
    if os.environ["RANK"] == "0":
        check.compare(outputs)
        print(f"{check.differing} of {check.rows} rows differ")
        assert check.control.stats()["errors"] == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
