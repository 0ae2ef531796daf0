"""Drives a recorder by hand."""

import numpy as np
import torch

import routelake
from routelake.capture import Recorder, Request
from tests.capture.spy import SpyWriter
from tests.kernels.common import DEVICE

SHAPE = routelake.ModelShape(3, 16, 2)
PAGE_SIZE = 4


class Driver:
    def __init__(self, lake, shape=SHAPE, **options):
        self.shape, self.rng = shape, np.random.default_rng(0)
        self.run = lake.create_run("run", shape)
        self.writer = SpyWriter(self.run.writer())
        self.recorder = Recorder(self.writer, **{"num_blocks": 16, "page_size": PAGE_SIZE, "device": DEVICE, **options})

    def draw(self, num_tokens):
        """New experts [T, L, K]."""
        scores = self.rng.random((num_tokens, self.shape.num_moe_layers, self.shape.num_experts))
        return scores.argsort(2)[:, :, : self.shape.top_k]

    def columns(self, tokens, blocks, first=0):
        slots = [blocks[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in range(first, len(tokens))]
        return torch.tensor([slots, tokens[first:], list(range(first, len(tokens)))], dtype=torch.int64, device=DEVICE)

    def layers(self, experts):
        return {
            layer: torch.tensor(experts[:, index], device=DEVICE) for index, layer in enumerate(self.shape.moe_layers)
        }

    def step(self, columns, layers):
        with self.recorder.step(*columns):
            for layer, ids in layers.items():
                self.recorder.route(layer, ids)

    def compute(self, tokens, blocks, first=0):
        """Run `tokens[first:]` through the model, and return their experts as lists."""
        experts = self.draw(len(tokens) - first)
        self.step(self.columns(tokens, blocks, first), self.layers(experts))
        return experts.tolist()

    def finish(self, request_id, tokens, blocks, **options):
        self.recorder.finish([Request(request_id, tokens, blocks, **options)])
        return self.rows(request_id)

    def rows(self, request_id):
        """The stored rows as lists, None where missing, without the last token's."""
        self.recorder.flush()
        routing = self.run.get(request_id)
        assert not routing.valid[-1]
        return [
            row.tolist() if valid else None for row, valid in zip(routing.experts[:-1], routing.valid, strict=False)
        ]

    def reason(self, request_id):
        return self.writer.reasons[request_id][-1]
