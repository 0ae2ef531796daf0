"""The client of vllm_serving.py: RL rollouts over vLLM's tokens-in, tokens-out route."""

import asyncio
import io
import re
import time
import uuid
from dataclasses import dataclass, field

import aiohttp
import msgspec
import numpy as np
import pybase64


@dataclass
class Client:
    """`routing` is what the server was started with: none, vllm, routelake or both."""

    session: aiohttp.ClientSession
    routing: str
    num_tokens: int = 0
    gaps: list = field(default_factory=list)  # seconds between a stream's tokens
    keys: list = field(default_factory=list)
    rows: dict = field(default_factory=dict)  # vLLM's own, by key

    async def post(self, path, body):
        async with self.session.post(path, data=msgspec.json.encode(body)) as reply:
            assert reply.status == 200, await reply.text()
            return msgspec.json.decode(await reply.read())

    async def num_eager_steps(self):
        """So far, of those that ended a prompt. vLLM has CUDA graphs for steps of up to 512 tokens."""
        async with self.session.get("/metrics") as reply:
            found = re.findall(r'^vllm:iteration_tokens_total_bucket.*le="(.*?)".* (.*)', await reply.text(), re.M)
        return float(dict(found)["+Inf"]) - float(dict(found)["512.0"])

    async def sample(self, key, prompt, num_tokens, *, step, stream, start=0, final=True):
        """The new tokens. Later turns ask only for the rows from `start` on, of vLLM's own capture and of ours."""
        params = {"max_tokens": num_tokens, "ignore_eos": True, "logprobs": 0, "detokenize": False}
        if self.routing in ("vllm", "both"):
            params["routed_experts_prompt_start"] = start
        if self.routing in ("routelake", "both"):
            params["extra_args"] = {"routelake": {"request_id": key, "step": step, "start": start, "final": final}}
        body, tokens = {"token_ids": prompt, "sampling_params": params, "stream": stream}, []
        async for reply in self._replies(body):
            for choice in reply["choices"]:
                tokens += choice["token_ids"]
                if encoded := choice.get("routed_experts"):
                    self.rows.setdefault(key, []).append(np.load(io.BytesIO(pybase64.b64decode(encoded))))
        self.num_tokens += len(tokens)
        self.keys += [key] * final
        return tokens

    async def _replies(self, body):
        if not body["stream"]:
            yield await self.post("/inference/v1/generate", body)
            return
        async with self.session.post("/inference/v1/generate", data=msgspec.json.encode(body)) as reply:
            last = None
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    now = time.perf_counter()
                    self.gaps += [now - last] if last else []
                    last = now
                    yield msgspec.json.decode(line[6:])


def connect(url):
    return aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Content-Type": "application/json"},
        read_bufsize=2**24,
        timeout=aiohttp.ClientTimeout(600),
    )


def _prompts(rng, *size):
    return rng.integers(4, 1000, size).tolist()


def groups(seed, num_groups=32, size=16, lengths=(32, 320)):
    """Samples of 4,096-token prompts, all at once, with replies of any length in a range. One in 16 is streamed."""
    rng = np.random.default_rng(seed)
    prompts, lengths = _prompts(rng, num_groups, 4096), rng.integers(*lengths, num_groups * size).tolist()

    async def run(client):
        await asyncio.gather(
            *(
                client.sample(uuid.uuid4().hex, prompts[number // size], length, step=seed, stream=number % 16 == 0)
                for number, length in enumerate(lengths)
            )
        )

    return run


def agents(seed, num_agents=16, num_turns=8):
    """Each turn adds 2,048 tokens to an agent's history: a tool's output, then 32 to 96 that are sampled."""
    rng = np.random.default_rng(seed)
    lengths, tools = rng.integers(32, 97, (num_agents, num_turns)).tolist(), _prompts(rng, num_agents, num_turns, 2048)

    async def agent(client, number):
        key, history = uuid.uuid4().hex, []
        for turn, length in enumerate(lengths[number]):
            options = {"start": max(len(history) - 1, 0), "final": turn == num_turns - 1, "stream": number % 4 == 0}
            history = history + tools[number][turn][length:]
            history = history + await client.sample(key, history, length, step=seed, **options)

    async def run(client):
        await asyncio.gather(*(agent(client, number) for number in range(num_agents)))

    return run
