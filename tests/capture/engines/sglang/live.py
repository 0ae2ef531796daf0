"""A real SGLang, tiny models for it, and transformers as the judge of their routing."""

import base64
import contextlib
import json
import os
import random
import string
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import tokenizers
import torch
import transformers

import routelake
from tests.s3_server import free_port
from tests.tiny_models import VOCAB_SIZE, tiny_model

HERE = Path(__file__).parent
PYTHON = os.environ.get("ROUTELAKE_SGLANG_PYTHON")
GPU_PYTHON = os.environ.get("ROUTELAKE_SGLANG_GPU_PYTHON")
LIVE = [pytest.mark.live, pytest.mark.skipif(not PYTHON, reason="set ROUTELAKE_SGLANG_PYTHON: see .ci/sglang-env")]
ADMIN = {"Authorization": "Bearer admin"}
# With ignore_eos SGLang would reserve KV for the whole reply, and never retract.
ENDLESS = {"temperature": 1, "logit_bias": {"0": -100, "1": -100, "2": -100}}
ON_A_CPU = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "max_total_tokens": 4096,
    "random_seed": 0,
}
ON_A_GPU = {
    "dtype": "bfloat16",
    "attention_backend": "triton",
    "moe_runner_backend": "triton",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "mem_fraction_static": 0.9,
    "max_total_tokens": 4096,
    "random_seed": 0,
}


def save_model(folder, family="qwen3_moe", seed=0, **overrides):
    """With a tokenizer that has one letter for each token."""
    model = tiny_model(family, seed, **{"max_position_embeddings": 2048} | overrides)
    for name, weight in model.named_parameters():
        if "linear_attn.out_proj" in name:  # both as in the stand-ins
            torch.nn.init.zeros_(weight)
        elif "sinks" in name:
            torch.nn.init.constant_(weight, -1e4)
    model.save_pretrained(folder)
    letters = ["<pad>", "<eos>", "<bos>", *string.ascii_letters, *string.digits][:VOCAB_SIZE]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<eos>",
        pad_token="<pad>",
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    ).save_pretrained(folder)
    return model


def environment(folder, gpu=False, **more):
    ours = {
        name: value for name, value in os.environ.items() if not name.startswith(("ROUTELAKE_", "TRITON_", "PYTHON"))
    }
    for_a_cpu = {
        "PYTHONPATH": f"{HERE / 'stand_ins'}{os.pathsep}{HERE.parents[3]}",
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|0",  # or it wants a NUMA node for each rank
        "TORCHDYNAMO_DISABLE": "1",
    }
    return ours | {
        **({"PYTHONPATH": str(HERE.parents[3])} if gpu else for_a_cpu),
        "SGLANG_HOST_IP": "127.0.0.1",  # or it learns its address from a socket towards a public one
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "ROUTELAKE_LAKE": str(folder / "lake"),
        "ROUTELAKE_RUN": "r",
        "ROUTELAKE_SPOOL": str(folder / "spool"),
        **more,
    }


def command(model_folder, port, flags="", gpu=False):
    settings = ON_A_GPU if gpu else ON_A_CPU
    defaults = [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    where = ["--model-path", str(model_folder), "--host", "127.0.0.1", "--port", str(port)]
    return [
        *([GPU_PYTHON, "-m", f"{__package__}.lagging_gpu"] if gpu else [PYTHON, "-m", "sglang.launch_server"]),
        *where,
        *defaults,
        *f"--served-model-name m --admin-api-key admin {flags}".split(),
    ]


class Server:
    def __init__(self, folder, process, port):
        self.folder, self.process = folder, process
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=180, trust_env=False)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def run(self):
        return routelake.Lake(self.folder / "lake").run("r")

    def admin(self, path, **body):
        reply = self.http.post(path, json=body, headers=ADMIN)
        assert reply.is_success, reply.text
        return reply

    def flush(self):
        stats = self.admin("/routelake/flush").json()
        assert stats["errors"] == stats["lost_requests"] == 0, self.log[-5000:]
        return stats

    def generate(self, prompt, new=6, sampling=(), **body):
        params = {"max_new_tokens": new, **ENDLESS, **dict(sampling)}
        reply = self.http.post("/generate", json={"input_ids": prompt, "sampling_params": params, **body})
        assert reply.is_success, reply.text
        return reply.json()

    def generate_all(self, prompts, new=6, **body):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.generate(prompt, new, **body), prompts))

    def check(self, model, prompts, replies):
        """The lake has these replies' tokens, and for each the routing of transformers and of the reply."""
        self.flush()
        stored = self.run.get_many([reply["meta_info"]["id"] for reply in replies])
        for prompt, reply, routing in zip(prompts, replies, stored, strict=True):
            assert routing.token_ids.tolist() == prompt + reply["output_ids"]
            assert_exact(model, routing)
            if reply["meta_info"].get("routed_experts"):
                assert np.array_equal(own_rows(reply, routing), routing.experts[:-1])
        return stored


@contextlib.contextmanager
def serve(folder, flags="", gpu=False, **variables):
    """Serves `folder`/model, and records to `folder`/lake."""
    port = free_port()
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(
            command(folder / "model", port, f"--sleep-on-idle {flags}", gpu),
            env=environment(folder, gpu, **variables),
            stdout=log,
            stderr=log,
        )
    server = Server(folder, process, port)
    try:
        deadline = time.monotonic() + 600
        while "fired up" not in server.log:
            assert process.poll() is None and time.monotonic() < deadline, server.log[-6000:]
            time.sleep(0.3)
        yield server
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


def events(reply):
    for line in reply.iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line[6:])


def stream(server, prompt, new, **body):
    params = {"max_new_tokens": new, **ENDLESS}
    body = {"input_ids": prompt, "sampling_params": params, "stream": True, **body}
    with server.http.stream("POST", "/generate", json=body) as reply:
        yield from events(reply)


def draw_prompts(seed, count, length=20, stems=None):
    """With `stems`, that many beginnings are shared, and only the last few tokens differ."""
    draw = random.Random(seed)
    starts = [draw.choices(range(3, VOCAB_SIZE), k=length) for _ in range(stems or count)]
    return [starts[at % len(starts)] + draw.choices(range(3, VOCAB_SIZE), k=2 + at % 5) for at in range(count)]


def own_rows(reply, routing):
    """What SGLang's own capture sent, in the shape of `routing.experts[:-1]`."""
    sent = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), "<i4")
    return sent.reshape(len(routing.valid) - 1, -1, routing.shape.top_k)[:, routing.layers]


def true_rows(model, token_ids, cache=None):
    """{layer: the sorted experts [tokens, K]} in transformers."""
    seen = {}
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for number, layer in enumerate(model.model.layers):
            if hasattr(layer.mlp, "experts"):
                note = lambda _, given, number=number: seen.update({number: np.sort(given[1].numpy())})  # noqa: E731
                hooks.enter_context(layer.mlp.experts.register_forward_pre_hook(note))
        model(torch.tensor([list(token_ids)]), **({} if cache is None else {"past_key_values": cache}))
    return seen


def assert_exact(model, routing, first=0, stop=-1, missing_allowed=False):
    valid = routing.valid[:-1].copy()
    assert missing_allowed or routing.valid[first:stop].all()
    valid[:first] = valid[stop % len(routing.valid) :] = False
    for layer, rows in true_rows(model, routing.token_ids[:-1].tolist()).items():
        assert np.array_equal(np.sort(routing.experts[:-1, routing.layers.index(layer)])[valid], rows[valid])
