"""One call of `append`, checked and packed: a stretch of one request's tokens with their routing.

Letters: N tokens in the whole sequence so far, R rows of routing.
"""

import zlib
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routelake import validation
from routelake.errors import InputError
from routelake.lake.format import packing
from routelake.lake.format.expert_ids import checked_experts
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.metadata import SegmentMetadata
from routelake.lake.format.packing import PackedRows
from routelake.validation import whole_number

UNKNOWN = -1  # a token id or a policy version in memory; NULL on disk
MAX_TOKENS = 2**31 - 1


@dataclass(frozen=True)
class SegmentInfo:
    """What a commit says of a segment, less where it lies. The names are the commit file's columns."""

    request_id: str
    start: int
    stop: int  # N
    num_rows: int  # R
    missing: tuple[tuple[int, int], ...]  # ranges of positions, among the R, that came without routing
    missing_reason: str | None
    prefix_crc: int | None
    prompt_tokens: int | None
    cached_tokens: int
    step: int | None
    policy_version: int | None
    policy_text: str | None
    group_id: str | None
    labels: tuple[tuple[str, str], ...]
    final: bool
    finish_reason: str | None
    source: str | None
    captured_at: datetime
    attempt: int | None = 0  # None only in a writer that could not reach the store when it was opened
    parent: str | None = None
    episode: str | None = None


@dataclass(frozen=True, eq=False)
class Segment:
    info: SegmentInfo
    token_ids: NDArray[np.int32]  # [N - start]
    logprobs: NDArray[np.float32]  # [N - start]
    versions: NDArray[np.int64]  # [N - start]
    rows: PackedRows

    @property
    def nbytes(self) -> int:
        words = self.rows.words.nbytes if self.rows.words.strides[1] else 0  # blank rows are one number, repeated
        return words + 17 * len(self.token_ids) + sum(counts.nbytes for counts in self.rows.counts.values())

    def split_at(self, position: int) -> tuple["Segment", "Segment"]:
        """Views of the positions before this one, which must all have a row, and of the rest."""
        info, rows, size = self.info, self.rows, position - self.info.start
        before = tuple((start, min(stop, position)) for start, stop in info.missing if start < position)
        after = tuple((max(start, position), stop) for start, stop in info.missing if stop > position)
        crc = None if info.prefix_crc is None else token_crc(self.token_ids[:size], info.prefix_crc)
        counts = {(first - size, stop - size): each for (first, stop), each in rows.counts.items() if first >= size}

        def view(info: SegmentInfo, part: slice, counts: Any) -> Segment:
            packed = PackedRows(rows.words[:, part], rows.valid[part], counts)
            return Segment(info, self.token_ids[part], self.logprobs[part], self.versions[part], packed)

        head = replace(info, stop=position, num_rows=size, missing=before, final=False, finish_reason=None)
        tail = replace(info, start=position, num_rows=info.num_rows - size, missing=after, prefix_crc=crc)
        return view(head, slice(size), {}), view(tail, slice(size, None), counts)

    def without_routing(self, reason: str) -> "Segment":
        valid = np.zeros_like(self.rows.valid)
        info = replace(self.info, missing=runs_of(~valid, self.info.start), missing_reason=reason)
        return replace(self, info=info, rows=PackedRows(np.broadcast_to(np.int64(0), self.rows.words.shape), valid))


def token_crc(token_ids: NDArray[Any], so_far: int = 0) -> int:
    """Continue the CRC-32 of a sequence over more of its tokens."""
    return zlib.crc32(np.ascontiguousarray(token_ids, "<i4").data, so_far)


def runs_of(mask: NDArray[np.bool_], offset: int = 0) -> tuple[tuple[int, int], ...]:
    """The ranges (start, stop) in which `mask` is true."""
    if not mask.any():
        return ()
    edges = (np.flatnonzero(np.diff(mask, prepend=False, append=False)) + offset).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def build_segment(
    manifest: Manifest, request_id: str, token_ids: Any, experts: Any, /, source: str | None = None, **keywords: Any
) -> Segment:
    """The `keywords` are the fields of `SegmentMetadata`."""
    given = SegmentMetadata(**keywords)
    start = whole_number("start", given.start, 0, MAX_TOKENS)
    rows = _rows(experts, manifest, start)
    num_rows = len(rows.valid)
    ids = None if token_ids is None else validation.token_ids(token_ids)
    stop = whole_number("the sequence's length", start + num_rows + 1 if ids is None else len(ids), 1, MAX_TOKENS)
    if start > stop:
        raise InputError(f"start={start} is past the {stop} tokens; token_ids is the whole sequence so far")
    if start + num_rows not in (stop - 1, stop):
        raise InputError(
            f"{stop} tokens from start={start} need {max(stop - start - 1, 0)} rows of experts "
            f"({stop - start} after a teacher-forced pass), not {num_rows}"
        )
    start = min(start, stop - 1)  # a segment that brings no rows still holds the last token
    prompt_tokens = None if given.prompt_tokens is None else whole_number("prompt_tokens", given.prompt_tokens, 0, stop)
    versions, policy_text = _versions(given.policy_version, num_rows, stop - start)
    newest = int(versions.max())
    info = SegmentInfo(
        request_id=request_id,
        start=start,
        stop=stop,
        num_rows=num_rows,
        missing=runs_of(~rows.valid, start),
        prefix_crc=None if ids is None else token_crc(ids[:start]),
        prompt_tokens=prompt_tokens,
        cached_tokens=whole_number("cached_tokens", given.cached_tokens or 0, 0, stop),
        policy_version=None if newest == UNKNOWN else newest,
        policy_text=policy_text,
        source=source,
        captured_at=datetime.now(UTC),
        **given.columns(),
    )
    manifest.version.check(vars(info))
    if info.parent == request_id:
        raise InputError("parent is the request itself: for a later turn of it, pass start and no parent")
    own_ids = np.full(stop - start, UNKNOWN, np.int32) if ids is None else ids[start:].copy()
    return Segment(info, own_ids, _logprobs(given.logprobs, info), versions, rows)


def _rows(experts: Any, manifest: Manifest, start: int) -> PackedRows:
    shape = manifest.shape
    if isinstance(experts, PackedRows):
        expected = (shape.num_moe_layers * packing.words_per_layer(shape), len(experts.valid))
        if experts.words.shape != expected or experts.words.dtype != np.int64 or experts.valid.dtype != bool:
            raise InputError(f"packed rows for {shape} are int64 {list(expected)}, not {list(experts.words.shape)}")
        if manifest.keep_order:
            return experts
        ids, valid, counts = packing.unpack(experts.words, shape), experts.valid, experts.counts
    else:
        (ids, valid), counts = checked_experts(experts, shape, start), {}
    return PackedRows(packing.pack(ids if manifest.keep_order else np.sort(ids), shape), valid, counts)


def _versions(value: Any, num_rows: int, num_tokens: int) -> tuple[NDArray[np.int64], str | None]:
    """A version for each stored token, and the engine's text where it gave one."""
    text = validation.text("policy_version", value, allow_empty=True) if isinstance(value, str) else None
    if text is not None:
        value = validation.spelt_number(text)
    if value is None:
        return np.full(num_tokens, UNKNOWN, np.int64), text
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        return np.full(num_tokens, whole_number("policy_version", value), np.int64), text
    by_row = validation.array("policy_version", value, "iu").astype(np.int64)
    if by_row.shape != (num_rows,):
        raise InputError(f"policy_version must be one number, or one for each of {num_rows} rows, not {by_row.size}")
    if (by_row < UNKNOWN).any():
        raise InputError(f"policy_version must be 0 or more, or -1 where it is unknown, not {by_row.min()}")
    versions = np.full(num_tokens, by_row[-1] if num_rows else UNKNOWN, np.int64)
    versions[:num_rows] = by_row
    return versions, None


def _logprobs(value: Any, info: SegmentInfo) -> NDArray[np.float32]:
    stored = np.full(info.stop - info.start, np.nan, np.float32)
    if value is None:
        return stored
    if isinstance(value, list | tuple):
        value = [np.nan if item is None else item for item in value]  # engines give None for the first token
    given = validation.array("logprobs", value, "fiu")
    lengths = {info.stop: "all tokens"}
    lengths.setdefault(len(stored), "those from start on")
    if info.prompt_tokens is not None:
        lengths.setdefault(info.stop - info.prompt_tokens, "the response")
    if given.ndim != 1 or len(given) not in lengths:
        choices = " or ".join(f"{length} ({meaning})" for length, meaning in lengths.items())
        raise InputError(f"logprobs must have length {choices}, not shape {list(given.shape)}")
    if kept := min(len(given), len(stored)):
        stored[-kept:] = given[-kept:]
    return stored
