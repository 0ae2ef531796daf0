"""Real servers in other layouts and with other models. Each test starts its own."""

import json

import pytest

from tests.capture.engines.sglang.live import LIVE, assert_exact, draw_prompts, save_model, serve

pytestmark = [*LIVE, pytest.mark.live_full]

OWN = "--enable-return-routed-experts --chunked-prefill-size 64"


def check_a_mixed_load(server, model, new=12):
    prompts = draw_prompts(0, 10, length=45, stems=3)
    replies = server.generate_all(prompts[:9], new, return_routed_experts=True)
    replies.append(server.generate(prompts[9], new, return_routed_experts=True))  # while other ranks are idle
    server.check(model, prompts, replies)
    assert server.flush()["requests"] == 10
    return replies


def test_tensor_parallelism_behind_two_front_ends(tmp_path):
    model = save_model(tmp_path / "model")
    with serve(tmp_path, f"{OWN} --tp-size 2 --tokenizer-worker-num 2 --enable-mixed-chunk") as server:
        check_a_mixed_load(server, model)
        server.generate([5, 6, 7], routelake={"request_id": "tagged"})
        server.flush()
        assert_exact(model, server.run.get("tagged"))


def test_expert_parallelism_stores_logical_ids_whatever_the_placement(tmp_path):
    model = save_model(tmp_path / "model")
    flags = "--tp-size 2 --ep-size 2 --enable-eplb --ep-num-redundant-experts 2 --eplb-rebalance-num-iterations 10"
    with serve(tmp_path, f"{OWN} {flags}") as server:
        check_a_mixed_load(server, model)
        assert "rebalance end" in server.log


@pytest.mark.parametrize("flags", ["--dp-size 2", "--tp-size 2 --attn-dp-size 2"])
def test_each_data_parallel_rank_stores_its_own_requests(tmp_path, flags):
    model = save_model(tmp_path / "model")
    with serve(tmp_path, f"{OWN} {flags}", LATE_COPIES="2") as server:
        replies = check_a_mixed_load(server, model)
        assert {reply["meta_info"]["dp_rank"] for reply in replies} == {0, 1}


def test_sliding_window_layers_beside_full_ones(tmp_path):
    model = save_model(tmp_path / "model", "gpt_oss")
    with serve(tmp_path, OWN) as server:
        check_a_mixed_load(server, model, new=30)
        assert "swa" in server.log.lower()


def test_linear_attention_layers_beside_full_ones(tmp_path):
    sizes = {"num_experts": 8, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "head_dim": 16}
    sizes |= {f"linear_{name}": 16 for name in ("key_head_dim", "value_head_dim")}
    sizes |= {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads")}
    model = save_model(tmp_path / "model", "qwen3_next", num_hidden_layers=4, **sizes)
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"full_attention_interval": 4}))
    flags = "--mamba-radix-cache-strategy no_buffer --disable-overlap-schedule"
    with serve(tmp_path, f"{OWN} --max-mamba-cache-size 64 {flags}", TRITON_INTERPRET="1") as server:
        check_a_mixed_load(server, model)


def test_accepted_drafts_keep_their_rows_when_their_kv_moves(tmp_path):
    model = save_model(tmp_path / "model")
    prompts = draw_prompts(0, 4, length=300)  # in which most tokens have had several successors
    flags = "--speculative-algorithm NGRAM --speculative-num-draft-tokens 8 --speculative-ngram-max-bfs-breadth 4"
    with serve(tmp_path, flags, LATE_COPIES="2", SGLANG_NATIVE_MOVE_KV_CACHE="1") as server:
        server.check(model, prompts, server.generate_all(prompts, 40, sampling={"temperature": 0}))
        assert "accepted drafts move" in server.log


def test_kv_from_a_storage_backend_has_no_rows(tmp_path):
    """After the flush, the host's slots hold the same tokens as before, at the same positions."""
    model = save_model(tmp_path / "model")
    flags = """--page-size 16 --enable-hierarchical-cache --hicache-io-backend direct --hicache-mem-layout layer_first
        --hicache-write-policy write_through --hicache-storage-backend file
        --hicache-storage-prefetch-policy wait_complete"""
    [prompt] = draw_prompts(0, 1, length=320)
    with serve(tmp_path, flags, SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR=str(tmp_path / "kv")) as server:
        server.check(model, [prompt], [server.generate(prompt)])
        server.admin("/flush_cache?timeout=30")
        meta = server.generate(prompt)["meta_info"]
        assert meta["cached_tokens_details"]["storage"] == 320
        server.flush()
        routing = server.run.get(meta["id"])
    assert not routing.valid[:320].any()
    assert_exact(model, routing, first=320)


def test_a_decode_server_leaves_the_prompts_rows_missing(tmp_path):
    """SGLang's fake transfer leaves the KV slots as they were, so they still hold the rows of the first reply."""
    save_model(tmp_path / "model")
    flags = "--disaggregation-mode decode --disaggregation-transfer-backend fake"
    with serve(tmp_path, flags) as server:
        prompt, peer = [5, 6, 7], {"bootstrap_host": "127.0.0.1", "bootstrap_room": 1}
        for key in ("first", "second"):
            length = len(prompt)
            prompt += server.generate(prompt, routelake={"request_id": key}, **peer)["output_ids"]
            server.admin("/flush_cache?timeout=30")
            server.flush()
            routing = server.run.get(key)
            assert routing.token_ids.tolist() == prompt
            assert routing.valid[:-1].tolist() == [False] * length + [True] * 5
        assert server.run.request_ids() == ["first", "second"]
