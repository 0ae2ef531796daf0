"""What capture adds to a decode step, end to end: python -m benchmarks.capture_decode [batch1|batch64|cut]

The model's step is one CUDA graph. Around it runs a synchronous paged scheduler, so no host time hides behind the GPU.
Each request hits a cached prefix of 512 tokens, and requests finish throughout. The methods take turns in rounds over
the same tokens. Capture is off twice, in two graphs: the difference between those is the noise.
Most of that noise belongs to the graph, so `ours_idle` replays our very graph with recording switched off and no host
calls: against it, `ours` shows all of its cost but the step kernel's launch.
"""

import sys
import time
from contextlib import ExitStack, closing, nullcontext

import numpy as np
import torch
from transformers import StaticCache

from benchmarks.capture_common import (
    DEVICE,
    ON_GPU,
    PAGE_SIZE,
    QWEN3,
    NoCapture,
    OurCapture,
    PeerCapture,
    Sequence,
    graphed,
    local_run,
    percentiles,
    qwen3,
    random_ids,
    save,
    synchronize,
)
from routelake.capture import WriterProcess, model_shape

PREFIX = list(range(512))
PREFIX_BLOCKS = list(range(len(PREFIX) // PAGE_SIZE))
NUM_BLOCKS = 8192
CONTEXT = 256  # of the model's own static KV cache, which is emptied before each round


class Qwen3:
    def __init__(self, **overrides):
        self.model = qwen3(**overrides)
        self.shape, self.route = model_shape(self.model), None
        for number, layer in enumerate(self.model.model.layers):
            layer.mlp.experts.register_forward_pre_hook(lambda _, args, number=number: self.route(number, args[1]))

    def start(self, batch):
        self.cache = StaticCache(config=self.model.config, max_cache_len=CONTEXT)
        self.mask = torch.ones((batch, 1, 1, CONTEXT), dtype=torch.bool, device=DEVICE)

    def reset(self):
        self.cache.reset()

    def __call__(self, token_ids, positions):
        inputs = {"input_ids": token_ids[:, None], "position_ids": positions[:, None], "attention_mask": self.mask}
        return self.model(**inputs, past_key_values=self.cache).logits[:, 0].argmax(1)


class Thin:
    """Qwen3-30B-A3B's 48 routers at a width of 128, with a vector for each expert and no attention."""

    shape = QWEN3

    def __init__(self):
        self.embedding = torch.randn(2000, 128, device=DEVICE)
        self.routers, self.experts = torch.randn(2, 48, 128, 128, device=DEVICE)

    def start(self, batch):
        pass

    def reset(self):
        pass

    def __call__(self, token_ids, positions):
        hidden = self.embedding[token_ids]
        for layer in range(48):
            ids = (hidden @ self.routers[layer]).topk(8).indices
            self.route(layer, ids)
            hidden = torch.sin(hidden + self.experts[layer][ids].sum(1))
        return hidden.argmax(1)


class Engine:
    def __init__(self, model, capture, batch, replies, graph_of=None):
        self.capture, self.replies, self.rng = capture, replies, np.random.default_rng(0)
        self.free = list(range(len(PREFIX_BLOCKS), NUM_BLOCKS))
        self.num_requests = self.num_finished = 0
        # Staggered, so that requests finish at their steady rate from the first step.
        self.sequences = [self.admit((1, sum(replies) // 2)) for _ in range(batch)]
        self.host = torch.zeros((3, batch), dtype=torch.int64, pin_memory=ON_GPU)
        self.columns = self.host.numpy()
        self.inputs = torch.zeros_like(self.host, device=DEVICE)
        self.sampled = torch.zeros(batch, dtype=torch.int64, device=DEVICE)
        self.sampled_on_host = torch.zeros(batch, dtype=torch.int64, pin_memory=ON_GPU)
        self.seconds = []
        if graph_of is not None:
            self.inputs, self.sampled, self.replay = graph_of.inputs, graph_of.sampled, graph_of.replay
            return

        def forward():
            model.route = capture.route
            with capture.step(*self.inputs):
                self.sampled.copy_(model(self.inputs[1], self.inputs[2]))

        self.replay = graphed(forward)
        torch.manual_seed(0)
        prefix = torch.tensor(PREFIX, device=DEVICE)
        with capture.step(prefix, prefix, prefix):
            for layer, ids in enumerate(random_ids(len(PREFIX), model.shape)):
                capture.route(layer, ids)
        capture.launched(len(PREFIX))
        synchronize()
        capture.completed(np.array(PREFIX))

    def admit(self, replies):
        self.num_requests += 1
        tokens = [*PREFIX, int(self.rng.integers(2000))]
        return Sequence(
            f"r{self.num_requests}", tokens, PREFIX_BLOCKS[:], len(PREFIX), int(self.rng.integers(*replies))
        )

    def step(self):
        # Random weights would sample one token for ever, and so keep to a few experts.
        drawn = self.rng.integers(2000, size=len(self.sequences)).tolist()
        began = time.perf_counter()
        new_blocks, columns = [], []
        for one in self.sequences:
            position = len(one.tokens) - 1
            if position % PAGE_SIZE == 0:
                one.blocks.append(self.free.pop())
                new_blocks.append(one.blocks[-1])
            columns.append((one.blocks[-1] * PAGE_SIZE + position % PAGE_SIZE, one.tokens[-1], position))
        self.columns.T[:] = columns
        if new_blocks:
            self.capture.allocate(new_blocks)
        self.inputs.copy_(self.host, non_blocking=True)
        self.replay()
        self.sampled_on_host.copy_(self.sampled, non_blocking=True)
        self.capture.launched(len(columns))
        synchronize()
        self.capture.completed(self.columns[0])
        for one, token in zip(self.sequences, drawn, strict=True):
            one.tokens.append(token)
        if finished := [one for one in self.sequences if len(one.tokens) == one.length]:
            self.capture.finish(finished)
            self.num_finished += len(finished)
            for one in finished:
                self.free += one.blocks[len(PREFIX_BLOCKS) :]
                self.sequences[self.sequences.index(one)] = self.admit(self.replies)
        self.seconds.append(time.perf_counter() - began)


def verify(model, batch):
    """Both methods in one graph must agree. Two graphs would not: the model's own sums are not reproducible."""
    with local_run(model.shape) as run, run.writer() as writer:
        both, ours = PeerCapture(model.shape, NUM_BLOCKS, len(PREFIX)), OurCapture(writer, NUM_BLOCKS)
        peer_route, peer_finish = both.route, both.finish
        both.step, both.allocate = ours.step, ours.allocate
        both.route = lambda layer, ids: peer_route(layer, ids) or ours.route(layer, ids)
        both.finish = lambda sequences: peer_finish(sequences) or ours.finish(sequences)
        model.reset()
        engine = Engine(model, both, batch, (3, 6))
        for _ in range(8):
            engine.step()
        ours.settle()
        ours.close()
        np.testing.assert_array_equal(run.get(both.last[0]).experts[:-1], both.last[1])


@torch.no_grad()
def compare(name, model, batch, replies, num_rounds, round_steps, also_idle=True, also_in_thread=False):
    if not ON_GPU:
        num_rounds, round_steps, replies, batch = 1, 4, (2, 4), min(batch, 2)
    model.start(batch)
    # A commit every 0.1 s, where the default is 5 s, so that encoding and writing happen during each of our rounds.
    with local_run(model.shape) as run, WriterProcess(run, batch_age=0.1) as writer, ExitStack() as stack:
        ours, peer = OurCapture(writer, NUM_BLOCKS), PeerCapture(model.shape, NUM_BLOCKS, len(PREFIX))
        captures = {"off": NoCapture(), "ours": ours, "peer_method": peer, "off_again": NoCapture()}
        if also_in_thread:
            other_run = stack.enter_context(local_run(model.shape))
            in_thread = OurCapture(stack.enter_context(other_run.writer(batch_age=0.1)), NUM_BLOCKS)
            captures["ours_without_writer_process"] = stack.enter_context(closing(in_thread))
        engines = {method: Engine(model, capture, batch, replies) for method, capture in captures.items()}
        if also_idle:
            engines["ours_idle"] = Engine(model, NoCapture(), batch, replies, graph_of=engines["ours"])
        for number in range(num_rounds + 1):
            for engine in np.roll(list(engines.values()), number):
                model.reset()
                with ours.recorder.dummy_run() if engine is engines.get("ours_idle") else nullcontext():
                    synchronize()
                    for _ in range(round_steps if number else min(round_steps, 8)):
                        engine.step()
                engine.capture.settle()  # so that our background work does not slow another method's round
                if not number:
                    engine.seconds.clear()
        ours.close()
    verify(model, batch)

    times = {method: 1e6 * np.array(engine.seconds) for method, engine in engines.items()}
    off = np.concatenate([times["off"], times["off_again"]])
    rows = []
    for method, samples in times.items():
        base = {"off": times["off_again"], "off_again": times["off"]}.get(method, off)
        by_round = samples.reshape(num_rounds, -1).mean(1) - base.reshape(-1, num_rounds, round_steps).mean((0, 2))
        rows.append(
            {
                "model": name,
                "batch": batch,
                "method": method,
                "steps": len(samples),
                "finished": engines[method].num_finished,
                "step_us_mean": float(samples.mean()),
                **percentiles("step_us", samples, (50, 99)),
                "added_us": float(by_round.mean()),
                "added_us_standard_error": float(by_round.std() / np.sqrt(max(num_rounds - 1, 1))),
                "tokens_per_second_vs_off": float(base.mean() / samples.mean()),
                "p99_vs_off": float(np.percentile(samples, 99) / np.percentile(base, 99)),
            }
        )
    return rows


def main(size):
    """At batch 64 a reply has 1,024 tokens on average. At batch 1 it is short, or too few requests would finish."""
    if size == "batch1":
        rows = compare("qwen3-30b-a3b", Qwen3(), 1, (48, 80), 10, 64)
    elif size == "batch64":
        rows = compare("qwen3-30b-a3b", Qwen3(), 64, (512, 1536), 8, 32, also_idle=False)
    else:
        thin, rows = Thin(), []
        narrow = Qwen3(num_hidden_layers=4, hidden_size=256, moe_intermediate_size=128, vocab_size=2048)
        for batch, replies in ((1, (128, 256)), (64, (512, 1536))):
            rows += compare("48 thin layers", thin, batch, replies, 12, 150, also_in_thread=True)
            rows += compare("4 narrow layers", narrow, batch, replies, 5, 160)
    save(f"capture_decode_{size}", rows)


if __name__ == "__main__":
    for size in sys.argv[1:] or ("batch1", "batch64", "cut"):
        main(size)
