"""A small paged engine for the recorder to live in, and a dictionary oracle for what it must store.

Its KV cache is a dict of KV slot to the `Row` whose pass made that KV, so the truth moves wherever the KV moves. Every
pass draws new experts at random: a row from any other pass is wrong, even for the same token at the same position.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from routelake import ModelShape
from routelake.capture import Recorder, Request

SHAPE = ModelShape(4, 256, 3, moe_layers=[1, 2, 3])
PAGE_SIZE, NUM_BLOCKS, NUM_HOST_BLOCKS, GRAPH_SIZE = 4, 24, 12, 24
VOCABULARY = 2  # so that siblings' tokens often agree by chance


@dataclass(frozen=True)
class Row:
    experts: list
    version: int
    lost: str | None = None  # why the recorder cannot know this row
    voids_block: bool = False


@dataclass(eq=False)
class Sequence:
    name: str
    tokens: list
    prompt_tokens: int
    blocks: list = field(default_factory=list)
    host_blocks: list = field(default_factory=list)
    computed: int = 0
    cached: int = 0
    start: int = 0
    kept: dict = field(default_factory=dict)  # position to Row, from before a preemption
    stored: dict = field(default_factory=dict)  # position to Row, from earlier segments


class ToyEngine:
    def __init__(self, writer, device, per_layer, extra_columns):
        self.device, self.per_layer, self.extra_columns = device, per_layer, extra_columns
        self.recorder = Recorder(
            writer,
            num_blocks=NUM_BLOCKS,
            page_size=PAGE_SIZE,
            num_host_blocks=NUM_HOST_BLOCKS,
            device=device,
            per_layer=per_layer,
            extra_columns=extra_columns,
            staging_bytes=2**15,  # a few requests' worth, so the ring wraps
            when_full="wait",
        )
        self.rng = np.random.default_rng(0)
        self.kv, self.host_kv, self.prefixes = {}, {}, {}
        self.users = Counter()
        self.free, self.free_host = list(range(NUM_BLOCKS)), list(range(NUM_HOST_BLOCKS))
        self.sequences, self.expected = {}, {}
        self.totals, self.events = Counter(), Counter()
        self.version, self.suspended, self.num_names, self.spare_names = 0, False, 0, []
        self.recorder.set_policy_version(0)

    # Blocks

    def take(self, count):
        """The most recently freed first, so that a slot is reused on the very next step."""
        blocks = [self.free.pop() for _ in range(count)]
        self.prefixes = {prefix: block for prefix, block in self.prefixes.items() if block not in blocks}
        self.users.update(blocks)
        self.recorder.allocate(blocks)
        return blocks

    def share(self, blocks):
        self.free = [block for block in self.free if block not in blocks]
        self.users.update(blocks)
        return list(blocks)

    def release(self, sequence):
        self.users.subtract(sequence.blocks)
        self.free += [block for block in sequence.blocks if not self.users[block]]
        self.free_host += sequence.host_blocks
        sequence.blocks, sequence.host_blocks = [], []

    def move(self, source, sources, target, targets, told):
        for read, written in zip(sources, targets, strict=True):
            for offset in range(PAGE_SIZE):
                row = source.get(read * PAGE_SIZE + offset)
                target[written * PAGE_SIZE + offset] = row if told or not row else lose(row, "moved in secret")

    # Requests

    def new_name(self):
        self.num_names += 1
        return self.spare_names.pop() if self.spare_names else f"r{self.num_names}"

    def admit(self, prompt):
        sequence = Sequence(self.new_name(), list(prompt), len(prompt))
        self.sequences[sequence.name] = sequence
        self.match_prefix(sequence)
        sequence.cached = sequence.computed

    def match_prefix(self, sequence):
        for stop in range(PAGE_SIZE, len(sequence.tokens), PAGE_SIZE):
            if (block := self.prefixes.get(tuple(sequence.tokens[:stop]))) is None:
                break
            sequence.blocks += self.share([block])
            sequence.computed = stop
            self.events["prefix hit"] += 1

    def fork(self, parent, told):
        full = parent.computed // PAGE_SIZE
        if parent.blocks and len(self.free) >= len(parent.blocks) - full:
            blocks = self.share(parent.blocks[:full]) + self.take(len(parent.blocks) - full)
            child = Sequence(self.new_name(), parent.tokens[:], len(parent.tokens), blocks, computed=parent.computed)
            self.sequences[child.name] = child
            self.move(self.kv, parent.blocks[full:], self.kv, blocks[full:], told)
            if told:
                self.recorder.copy_blocks(parent.blocks[full:], blocks[full:])
            self.events["fork"] += 1

    def swap(self, sequence, told):
        if sequence.host_blocks and len(self.free) >= len(sequence.host_blocks):
            host_blocks, blocks = sequence.host_blocks, self.take(len(sequence.host_blocks))
            self.move(self.host_kv, host_blocks, self.kv, blocks, told)
            if told:
                self.recorder.swap_in(host_blocks, blocks)
            self.release(sequence)
            sequence.blocks = blocks
            self.events["swap"] += 1
        elif sequence.blocks and len(self.free_host) >= len(sequence.blocks):
            host_blocks = [self.free_host.pop() for _ in sequence.blocks]
            self.move(self.kv, sequence.blocks, self.host_kv, host_blocks, told=True)
            self.recorder.swap_out(sequence.blocks, host_blocks)
            self.release(sequence)
            sequence.host_blocks = host_blocks

    def preempt(self, sequence):
        self.recorder.preempt([self.request(sequence)])
        if sequence.blocks and sequence.computed == len(sequence.tokens) - 1 >= sequence.prompt_tokens:
            sequence.kept = self.rows(sequence)
            self.events["preemption"] += 1
        self.release(sequence)
        sequence.computed = 0
        self.match_prefix(sequence)

    def end(self, sequences, how):
        """`how` is "stop", "partial" (the rollout goes on in a later segment), "keep" or "drop" (aborts)."""
        requests = [replace(self.request(one), final=how != "partial", finish_reason=how) for one in sequences]
        if how in ("keep", "drop"):
            self.recorder.abort([replace(one, finish_reason=None) for one in requests], keep=how == "keep", reason=how)
        else:
            self.recorder.finish(requests)
        for sequence in sequences:
            rows = self.rows(sequence)
            if how == "drop" or self.suspended:
                self.totals["rows_dropped"] += len(rows)
                rows = {position: Row([], -1, "dropped") for position in rows}
            else:
                self.totals.update("rows_missing" if row.lost else "rows_captured" for row in rows.values())
            if not self.suspended:
                self.totals["requests"] += 1
                sequence.stored |= rows
                self.expected[sequence.name] = (sequence.tokens[:], dict(sequence.stored), how)
                sequence.start = len(sequence.tokens) - 1
            self.release(sequence)
            sequence.kept, sequence.computed = {}, 0
            if how != "partial":
                del self.sequences[sequence.name]

    def clear(self):
        self.recorder.clear_requests()
        for sequence in self.sequences.values():
            self.release(sequence)
        self.spare_names += [name for name in self.sequences if name not in self.expected]
        self.sequences = {}
        self.kv = {slot: row and lose(row, "cleared") for slot, row in self.kv.items()}

    def request(self, sequence):
        return Request(
            sequence.name,
            sequence.tokens,
            sequence.blocks,
            computed_tokens=sequence.computed,
            prompt_tokens=sequence.prompt_tokens,
            cached_tokens=sequence.cached,
            start=sequence.start,
        )

    def rows(self, sequence):
        """The oracle: what the recorder must say of each position from `start` on, if asked now."""
        rows, by_block = dict(sequence.kept), defaultdict(list)
        for position in range(sequence.start, len(sequence.tokens) - 1):
            if position in rows:
                continue
            if sequence.blocks and position < sequence.computed:
                rows[position] = self.kv[slot_of(sequence, position)]
                by_block[position // PAGE_SIZE].append(position)
            else:
                rows[position] = Row([], -1, "not computed")
        for positions in by_block.values():
            if any(rows[position].voids_block for position in positions):
                rows |= {
                    position: lose(rows[position], "void block")
                    for position in positions
                    if not rows[position].voids_block
                }
        return rows

    # Steps

    def step(self, chunk, num_drafts, padding, silent_layer):
        batch, plans = [], []
        for sequence in self.sequences.values():
            pending = sequence.tokens[sequence.computed :][:chunk]
            done = sequence.computed + len(pending) == len(sequence.tokens)
            drafts = self.rng.integers(0, VOCABULARY, num_drafts if done else 0).tolist()
            needed = max(-(-(sequence.computed + len(pending + drafts)) // PAGE_SIZE) - len(sequence.blocks), 0)
            if sequence.host_blocks or needed > len(self.free) or len(batch + pending + drafts) > GRAPH_SIZE:
                continue
            sequence.blocks += self.take(needed)
            for position, token in enumerate(pending + drafts, sequence.computed):
                batch.append((slot_of(sequence, position), token, position))
            plans.append((sequence, len(pending), done, drafts))

        for (slot, _, _), experts in zip(batch, self.forward(batch, padding, silent_layer), strict=False):
            row = Row(experts, self.version, "silent layer" if silent_layer else None)
            self.kv[slot] = lose(row, "suspended") if self.suspended else row
        for sequence, num_pending, done, drafts in plans:
            sequence.computed += num_pending
            if done:
                accepted = drafts[: self.rng.integers(0, len(drafts) + 1)]
                sequence.tokens += [*accepted, int(self.rng.integers(0, VOCABULARY))]
                sequence.computed += len(accepted)
                self.events["rejected draft"] += len(accepted) < len(drafts)
            for index in range(sequence.computed // PAGE_SIZE):
                self.prefixes.setdefault(tuple(sequence.tokens[: (index + 1) * PAGE_SIZE]), sequence.blocks[index])

    def dummy_run(self):
        with self.recorder.dummy_run():
            self.forward([(slot, 0, slot % PAGE_SIZE) for slot in range(NUM_BLOCKS * PAGE_SIZE)], None, None)

    def forward(self, batch, padding, silent_layer):
        """Padding is None, "slot" (-1) or "count" (real slots, beyond the count). Returns experts [T, L, K]."""
        count = torch.tensor([len(batch)], device=self.device) if padding == "count" else None
        if padding:
            batch = batch + [
                (-1 if padding == "slot" else slot, 0, slot % PAGE_SIZE) for slot in range(len(batch), GRAPH_SIZE)
            ]
        columns = torch.tensor(batch, dtype=torch.int64, device=self.device).view(-1, 3).unbind(1)
        width = SHAPE.top_k + self.extra_columns
        experts = self.rng.random((len(batch), 5, SHAPE.num_experts)).argsort(2)[:, :, :width]
        ids = torch.tensor(experts, device=self.device)
        ids[:, :, SHAPE.top_k :] = SHAPE.num_experts  # a shared expert
        self.recorder.route(1, ids[:, 0])  # a draft model, between steps
        with self.recorder.step(*columns, count):
            for layer in (1, 2, 3, 4):  # layer 4 is an MTP layer
                if layer != silent_layer:
                    self.recorder.route(layer, ids[:, layer])
                if self.per_layer:
                    ids[:, layer] = (ids[:, layer] + 1) % SHAPE.num_experts  # to physical ids
        return experts[:, 1:4, : SHAPE.top_k].tolist()


def slot_of(sequence, position):
    return sequence.blocks[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE


def lose(row, why):
    return replace(row, lost=why, voids_block=True)
