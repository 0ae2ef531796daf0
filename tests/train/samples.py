"""Requests whose contents are known, and runs that hold them."""

import uuid
import zlib

import numpy as np

import routelake

SHAPE = routelake.ModelShape(num_layers=4, num_experts=16, top_k=2, moe_layers=[1, 2, 3])


def content(request_id, length, shape=SHAPE):
    """Token ids [N], experts [N - 1, L, K] and logprobs [N], the same for the same id."""
    random = np.random.default_rng(zlib.crc32(request_id.encode()))
    first = random.integers(shape.num_experts, size=(length - 1, shape.num_moe_layers, 1))
    steps = random.integers(1, max(shape.num_experts // shape.top_k, 2), size=(*first.shape[:2], shape.top_k))
    experts = (first + steps.cumsum(2)) % shape.num_experts
    return random.integers(3, 64, length), experts, -random.random(length).astype(np.float32)


def append(writer, request_id, length=6, gap=None, **options):
    token_ids, experts, logprobs = content(request_id, length, writer.run.shape)
    if gap is not None:
        experts[gap] = -1
    writer.append(request_id, token_ids, experts, logprobs=logprobs, **{"prompt_tokens": min(2, length), **options})


def new_run(url=None, shape=SHAPE):
    return routelake.Lake(url or f"memory://{uuid.uuid4().hex}").create_run("run", shape)


def routings(lengths, shape=SHAPE, gaps=None, **read):
    """Requests r0, r1, ... of these lengths, as read back from a lake."""
    run = new_run(shape=shape)
    with run.writer() as writer:
        for number, length in enumerate(lengths):
            append(writer, f"r{number}", length, (gaps or {}).get(number))
    return run.get_many([f"r{number}" for number in range(len(lengths))], **read)


def ids_of(batches):
    return [request_id for batch in batches for request_id in batch.request_ids]
