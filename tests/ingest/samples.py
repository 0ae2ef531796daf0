"""Real vLLM replies, and replies of all three engines built from known routing."""

import base64
import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from routelake import InputError, ModelShape
from routelake.ingest import store_reply

DATA = Path(__file__).parent / "data"
GRANITE = ModelShape(24, 32, 8)
SMALL = ModelShape(4, 8, 2, moe_layers=[1, 2, 3])
TINY = ModelShape(4, 16, 4)  # of the real SGLang replies
SMALL_OPTIONS = ["--layers", "4", "--experts", "8", "--top-k", "2", "--dense-layers", "0"]
UUID = "d0f1a2b3-0000-4abc-8def-0123456789ab"


def real_bytes(name):
    return (DATA / "vllm" / f"{name}.json").read_bytes()


def real(name):
    return json.loads(real_bytes(name))


def real_sglang(name):
    return json.loads((DATA / "sglang" / f"{name}.json").read_bytes())


def sglang_reads(owner):
    """The recipe in SGLang's own source."""
    return np.frombuffer(base64.b64decode(owner["routed_experts"]), np.int32).reshape(-1, 4, 4)


def missing(routing):
    """The positions without routing, less the last, which never has any."""
    return np.flatnonzero(~routing.valid[:-1]).tolist()


def numpy_reads(choice):
    """The recipe in vLLM's own documentation."""
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))


def stored(run, reply, **options):
    with run.writer() as writer:
        request_ids = store_reply(writer, reply, **options)
    return run.get_many(request_ids)


def refusal(run, reply, **options):
    with run.writer() as writer, pytest.raises(InputError) as refused:
        store_reply(writer, reply, **options)
    assert run.request_ids() == []
    return str(refused.value)


def b64(data):
    return base64.b64encode(data).decode()


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@dataclass
class Sample:
    """A sequence with known routing [N - 1, MoE layers, K]."""

    prompt: list
    output: list
    logprobs: list
    experts: np.ndarray
    shape: ModelShape

    @classmethod
    def make(cls, seed=0, prompt=5, output=4, shape=SMALL):
        random = np.random.default_rng(seed)
        scores = random.random((prompt + output - 1, shape.num_moe_layers, shape.num_experts))
        tokens = random.integers(0, 50_000, prompt + output).tolist()
        logprobs = (-random.integers(1, 99, output) / 16).tolist()
        return cls(tokens[:prompt], tokens[prompt:], logprobs, scores.argsort()[:, :, : shape.top_k], shape)

    def all_layers(self, dtype, start=0):
        table = np.zeros((len(self.experts), self.shape.num_layers, self.shape.top_k), dtype)
        table[:, list(self.shape.moe_layers)] = self.experts
        return table[start:]

    def check_all_but(self, routing, positions):
        assert missing(routing) == list(positions)
        np.testing.assert_array_equal(routing.experts[routing.valid], self.experts[routing.valid[:-1]])

    def check(self, routing, start=0, tokens=True):
        assert routing.valid.tolist() == [False] * start + [True] * (len(self.experts) - start) + [False]
        np.testing.assert_array_equal(routing.experts[start:-1], self.experts[start:])
        if tokens:
            assert routing.token_ids[start:].tolist() == (self.prompt + self.output)[start:]

    def _openai(self, reply_id, **choice):
        logprobs = {"content": [{"token": "t", "logprob": value} for value in self.logprobs]}
        usage = {"prompt_tokens": len(self.prompt), "completion_tokens": len(self.output)}
        return {
            "id": reply_id,
            "object": "chat.completion",
            "choices": [{"index": 0, "finish_reason": "stop", "logprobs": logprobs, **choice}],
            "usage": usage | {"prompt_tokens_details": {"cached_tokens": 1}},
        }

    def vllm(self, reply_id="r", start=0):
        payload = b64(npy(self.all_layers(self.shape.dtype, start)))
        reply = self._openai(reply_id, token_ids=self.output, routed_experts=payload)
        return reply | {"prompt_token_ids": self.prompt}

    def sglang(self, reply_id="r", start=0):
        """As /generate answers."""
        meta = {
            "id": reply_id,
            "finish_reason": {"type": "stop", "matched": 2},
            "prompt_tokens": len(self.prompt),
            "completion_tokens": len(self.output),
            "cached_tokens": 1,
            "weight_version": "7",
            "output_token_logprobs": [[*pair, None] for pair in zip(self.logprobs, self.output, strict=True)],
            "routed_experts": b64(self.all_layers("<i4", start).tobytes()),
        }
        return {"text": "t", "output_ids": self.output, "prompt_token_ids": self.prompt, "meta_info": meta}

    def sglang_chat(self, reply_id="r", start=0):
        payload = self.sglang(start=start)["meta_info"]["routed_experts"]
        extension = {"routed_experts": payload, "input_ids": self.prompt, "output_ids": [self.output]}
        return self._openai(reply_id) | {"sglext": extension, "metadata": {"weight_version": "7"}}

    def fastdeploy(self, reply_id="r", dtype="u2", stale=False):
        rows = np.concatenate([self.experts, np.zeros_like(self.experts, shape=(int(stale), *self.experts.shape[1:]))])
        message = {"role": "assistant", "prompt_token_ids": self.prompt, "completion_token_ids": self.output}
        return self._openai(reply_id, message=message) | {"routed_experts": b64(rows.astype(dtype).tobytes())}

    def table(self, dtype="u1", length=16):
        """As FastDeploy's store pads it: [MoE layers, length, K]."""
        table = np.full((self.shape.num_moe_layers, length, self.shape.top_k), -1)
        table[:, : len(self.experts)] = self.experts.transpose(1, 0, 2)
        return table.astype(dtype)
