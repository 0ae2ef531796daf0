"""The engine in docs/capture.md, run as it is printed there."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import torch

from routelake import ModelShape
from tests.kernels.common import DEVICE

MANUAL = Path(__file__).parents[2] / "docs" / "capture.md"


def experts(token, position, layer):
    return [(token + layer) % 8, 8 + (position + layer) % 8]


class Model:
    def __call__(self, token_ids, positions):
        for layer in (1, 2):
            self.on_route(layer, torch.stack(experts(token_ids, positions, layer), 1))
        return (token_ids * 5 + positions) % 101


@dataclass(eq=False)
class Sequence:
    id: str
    tokens: list
    max_tokens: int
    computed: int = 0
    blocks: list = field(default_factory=list)


def test_the_manuals_engine_records_requests_that_come_go_and_reuse_blocks(lake):
    namespace = {}
    exec(re.search(r"<!-- tested: wiring -->\n```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1], namespace)
    run = lake.create_run("run", ModelShape(3, 16, 2, moe_layers=[1, 2]))
    sequences = [Sequence(f"r{n}", list(range(n, 20 + 3 * n)), 36 + n) for n in range(6)]
    with run.writer() as writer:
        engine, waiting, running = namespace["Engine"](Model(), writer, DEVICE, num_blocks=6), sequences[:], []
        while waiting or running:
            if waiting and len(running) < 2:
                running.append(waiting.pop())
            running = engine.step(running)
        engine.recorder.close()
    for sequence in sequences:
        routing = run.get(sequence.id)
        expected = [[experts(token, at, layer) for layer in (1, 2)] for at, token in enumerate(sequence.tokens[:-1])]
        assert routing.token_ids.tolist() == sequence.tokens
        assert routing.experts[routing.valid].tolist() == expected
