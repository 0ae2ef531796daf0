"""Real TRL with real vLLM, colocated and as a server, held to the routing that vLLM's own capture returns."""

import json
import pickle
from contextlib import ExitStack

import pytest

from tests.capture.engines.vllm.launch import ON_GPU, PYTHON, serve, started
from tests.capture.engines.vllm.models import save_model
from tests.train.integrations.trl.jobs import assert_replayed, of_kind, rank_settings, routed_natively, run_of

pytestmark = [pytest.mark.live, pytest.mark.skipif(not PYTHON, reason="set ROUTELAKE_VLLM_PYTHON to start a vLLM")]
UNPACKED = f"{__package__}.unpacked_weights.Extension"
SLOW = pytest.mark.live_full


def train(setup, num_ranks, model, folder, *url):
    if ON_GPU and num_ranks > 1:
        pytest.skip("one GPU cannot hold two ranks")
    with ExitStack() as stack:
        arguments = ["-m", "tests.train.integrations.trl.in_vllm", setup, model, folder, *url]
        ranks = [
            stack.enter_context(started(arguments, folder / f"log-{rank}", **settings))
            for rank, settings in enumerate(rank_settings(num_ranks))
        ]
        for rank, process in enumerate(ranks):
            assert process.wait(900) == 0, (folder / f"log-{rank}").read_text().split("nanobind")[0][-6000:]
    return check(setup, num_ranks, folder)


def check(setup, num_ranks, folder):
    """What every set-up must show. Returns the refusal that the first rank met."""
    seen = [pickle.loads((folder / f"rank-{rank}.pickle").read_bytes()) for rank in range(num_ranks)]
    sequences, (_, log, refused) = [each for rank in seen for each in rank[0]], seen[0]
    assert len(of_kind(sequences, "update")) == 32 * num_ranks
    assert_replayed(of_kind(sequences, "update", "no gradients"), of_kind(sequences, "generation"))
    assert not routed_natively(of_kind(sequences, "update")) and routed_natively(of_kind(sequences, "evaluation"))
    steps = [entry for entry in log if "routelake/k3_kl" in entry]
    assert [(entry["routelake/replayed_share"], entry["routelake/missing_tokens"]) for entry in steps] == [(1, 0)] * 4
    # The second and the fourth step train on rollouts from older weights.
    assert [entry["routelake/k3_kl"] < (1e-2 if ON_GPU else 1e-6) for entry in steps] == [True, False, True, False]

    run = run_of(folder)
    probes = [key for key in run.request_ids() if key.startswith("probe-")]
    assert len(probes) == bool(refused)  # a trainer can delete its probe only from its own run
    routings = run.get_many(sorted({*run.request_ids()} - {*probes}))
    rewarded = [routing for routing in routings if "reward" in routing.annotations]
    assert sorted(routing.step for routing in rewarded) == [1] * 8 * num_ranks + [3] * 8 * num_ranks
    assert (len(routings) > len(rewarded)) == ("tools" in setup)  # and none is evaluation's
    assert len({(each.group, tuple(each.token_ids[: each.sampled.argmax()])) for each in routings}) == 4 * num_ranks
    assert all(set(routing.policy_version[routing.valid]) == {routing.step - 1} for routing in routings)
    return refused


@pytest.mark.parametrize(
    ("setup", "num_ranks"),
    [("tools", 1), pytest.param("lora", 2, marks=SLOW), pytest.param("tensor_parallel_tools", 2, marks=SLOW)],
)
def test_a_colocated_vllm_is_replayed(setup, num_ranks, tmp_path):
    train(setup, num_ranks, save_model(tmp_path / "model"), tmp_path)


@pytest.mark.parametrize(
    ("setup", "num_ranks"), [("server_tools", 2), pytest.param("server_other_route", 1, marks=SLOW)]
)
def test_a_vllm_server_is_replayed(setup, num_ranks, tmp_path):
    model = save_model(tmp_path / "model")
    option = {"lake": str(tmp_path / "_routelake"), "run": tmp_path.name, "only_tagged": True, "batch_age": 600}
    flags = [
        *["--max-model-len", 256, "--gpu-memory-utilization", 0.05, "--kv-cache-memory-bytes", 2**27],
        *["--logprobs-mode", "processed_logprobs", "--enable-return-routed-experts", "--enable-scale-out"],
        *["--additional-config", json.dumps({"routelake": option})],
        *([] if ON_GPU else ["--dtype", "float32", "--enforce-eager", "--worker-extension-cls", UNPACKED]),
    ]
    with serve(model, flags, tmp_path / "log", VLLM_SERVER_DEV_MODE="1") as (_, url):
        refused = train(setup, num_ranks, model, tmp_path, url)
    assert setup != "server_other_route" or "records into another run" in refused
