"""The rules for segments, position by position, in plain Python."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

import routelake


@dataclass(frozen=True)
class Written:
    token_ids: tuple | None
    stop: int
    start: int
    rows: tuple  # each [L][K], or None
    prompt_tokens: int
    cached_tokens: int
    logprobs: tuple  # of the whole sequence; each a float or None
    step: int
    version: int
    final: bool
    parent: str | None = None
    inherited: tuple = ()  # the parent's tokens before `start`, as `merged` gives them

    def append_to(self, writer, request_id, shape, **keywords):
        blank = np.full((shape.num_moe_layers, shape.top_k), -1)
        writer.append(
            request_id,
            self.token_ids,
            [blank if row is None else row for row in self.rows],
            start=self.start,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            logprobs=self.logprobs,
            step=self.step,
            policy_version=self.version,
            final=self.final,
            parent=self.parent,
            **keywords,
        )

    def row(self, position):
        return self.rows[position - self.start] if self.start <= position < self.start + len(self.rows) else None


@dataclass(frozen=True)
class Token:
    token_id: int | None = None
    row: tuple | None = None
    phase: str = "prompt"
    logprob: float | None = None
    version: int | None = None
    step: int | None = None
    cached: bool = False


def merged(segments):
    segments = sorted(segments, key=lambda segment: (segment.stop, segment.version))
    result = []
    for position in range(segments[-1].stop):
        holders = [segment for segment in segments if segment.start <= position < segment.stop]
        token = Token()
        if position < len((child := segments[0]).inherited):
            token = replace(child.inherited[position], step=child.step, cached=position < child.cached_tokens)
        elif holders:
            winner = next((segment for segment in holders if segment.row(position) is not None), holders[0])
            token = Token(
                token_id=next((s.token_ids[position] for s in holders if s.token_ids), None),
                row=winner.row(position),
                phase="response" if any(position >= s.prompt_tokens for s in holders) else "prompt",
                logprob=next((s.logprobs[position] for s in holders if s.logprobs[position] is not None), None),
                version=winner.version,
                step=winner.step,
                cached=position < winner.cached_tokens,
            )
        result.append(token)
    return result


def last(segments):
    return max(segments, key=lambda segment: (segment.stop, segment.final, -segment.version))


def is_complete(segments):
    supplied = {position for s in segments for position in range(s.start, s.start + len(s.rows))}
    supplied.update(range(len(segments[0].inherited)))
    return last(segments).final and supplied >= set(range(last(segments).stop - 1))


def routing_rows(requests, shape):
    return [
        (
            request_id,
            token.step,
            position,
            token.token_id,
            token.phase,
            token.version,
            token.cached,
            layer,
            slot,
            expert,
        )
        for request_id, segments in requests.items()
        for position, token in enumerate(merged(segments))
        if token.row is not None
        for layer, experts in zip(shape.moe_layers, token.row, strict=True)
        for slot, expert in enumerate(experts)
    ]


def load(requests, shape):
    return Counter((row[1], *row[4:8], row[9]) for row in routing_rows(requests, shape))


def assert_reads_equal(run, requests, unread=()):
    """Returns what it has read."""
    assert run.request_ids() == sorted(requests)
    requests = {request_id: segments for request_id, segments in requests.items() if request_id not in unread}
    routings = run.get_many(requests)
    for segments, routing in zip(requests.values(), routings, strict=True):
        assert_equal(routing, segments)
    return routings


def assert_equal(routing, segments):
    read = [
        Token(
            token_id=None if routing.token_ids[i] == -1 else routing.token_ids[i],
            row=tuple(map(tuple, routing.experts[i].tolist())) if routing.valid[i] else None,
            phase=routing.phase[i],
            logprob=None if math.isnan(routing.logprobs[i]) else routing.logprobs[i],
            version=None if routing.policy_version[i] == -1 else routing.policy_version[i],
        )
        for i in range(len(routing.valid))
    ]
    assert read == [replace(token, step=None, cached=False) for token in merged(segments)], routing.request_id
    assert (routing.complete, routing.step) == (is_complete(segments), last(segments).step)


def assert_views_equal(url, shape, requests, expired_load=(), **options):
    with routelake.connect(url, **options) as connection:

        def select(query):
            return Counter(connection.sql(query).fetchall())

        columns = "request_id, step, position, token_id, phase, policy_version"
        assert select(f"SELECT {columns}, cached, layer, slot, expert FROM routing") == Counter(
            routing_rows(requests, shape)
        )
        assert select(f"SELECT {columns}, logprob, valid FROM tokens") == Counter(
            (request_id, t.step, position, t.token_id, t.phase, t.version, t.logprob, t.row is not None)
            for request_id, segments in requests.items()
            for position, t in enumerate(merged(segments))
        )
        assert select("SELECT request_id, step, tokens, routed_tokens, status FROM requests") == Counter(
            (
                request_id,
                last(segments).step,
                last(segments).stop,
                sum(token.row is not None for token in merged(segments)),
                "complete" if is_complete(segments) else "open",
            )
            for request_id, segments in requests.items()
        )
        cells = select(
            "SELECT step, phase, policy_version, cached, layer, expert, sum(tokens) FROM expert_load GROUP BY ALL"
        )
        assert {cell[:-1]: cell[-1] for cell in cells if cell[-1]} == load(requests, shape) + Counter(expired_load)
