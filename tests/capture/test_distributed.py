import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import routelake
from tests.capture.ranks import LAYOUTS, NUM_TOKENS, SHAPE, STEP_SIZES, experts_of


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run = routelake.Lake(str(folder / "lake")).create_run("run", SHAPE)
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-m", "tests.capture.ranks", folder], check=True, env=environment, cwd=root)
    return run, [json.loads((folder / f"collectives-{rank}.json").read_text()) for rank in range(4)]


@pytest.mark.parametrize("layout", LAYOUTS[:4])
def test_each_token_is_stored_once_and_exactly(served, layout):
    for replica in range(2):
        (segment,) = served[0].segments(f"{layout}-{replica}")
        assert segment.valid.tolist() == [True] * NUM_TOKENS + [False]
        assert segment.experts[:-1].tolist() == experts_of(replica).tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sliced_tokens_cost_one_collective_a_step_and_whole_ones_none(served, layout):
    expected = sum(size > 0 for size in STEP_SIZES) if "sliced" in layout else 0
    assert [collectives[layout] for collectives in served[1]] == [expected] * 4


def test_a_layer_that_is_silent_on_one_rank_costs_that_ranks_tokens_and_no_deadlock(served):
    assert served[0].get("sliced-silent-0").valid.tolist() == [True] * 3 + [False] * 2 + [True] * 5 + [False]
