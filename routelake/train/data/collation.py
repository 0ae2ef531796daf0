"""Laying requests out in a batch. One plan cuts and places every column, so tokens and routing cannot part ways."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from routelake.errors import InputError
from routelake.lake.routing import Routing, filler
from routelake.lake.shape import ModelShape
from routelake.train.data.batch import NO_TARGET, Batch
from routelake.train.data.resizing import resized
from routelake.validation import array, whole_number

Layout = Literal["right", "left", "packed"]


@dataclass(frozen=True)
class Cut:
    """Consecutive tokens of one request, and where they go."""

    request: int
    start: int
    stop: int
    offset: int  # in the flattened batch


@dataclass(frozen=True)
class Plan:
    lengths: tuple[int, ...]  # of the requests, after truncation
    widths: tuple[int, ...]  # of the sequences, with padding, over all context-parallel ranks
    cuts: tuple[Cut, ...]  # this rank's
    chunks: tuple[range, ...]  # all that this rank holds, in order, as indexes into requests; padding lies outside


@dataclass(frozen=True, kw_only=True)
class Collator:
    """The options of `collate` as a function that can be pickled, for a dataset, a follower or a DataLoader."""

    layout: Layout = "right"
    max_length: int | None = None
    pad_to_multiple_of: int = 1
    pad_token_id: int = 0
    context_parallel: tuple[int, int] = (0, 1)

    def __post_init__(self) -> None:
        if self.layout not in ("right", "left", "packed"):
            raise InputError(f"layout must be 'right', 'left' or 'packed', not {self.layout!r}")
        if self.max_length is not None:
            whole_number("max_length", self.max_length, 1)
        whole_number("pad_to_multiple_of", self.pad_to_multiple_of, 1)
        whole_number("pad_token_id", self.pad_token_id)
        check_rank("context_parallel", self.context_parallel)

    def __call__(self, routings: Iterable[Routing]) -> Batch:
        routings = check_routings(routings)
        plan = self._plan([len(routing.valid) for routing in routings])
        sources = [(routings[cut.request], cut.start) for cut in plan.cuts]
        return self._fill(plan, routings, sources, routings[0].shape, routings[0].layers)

    def _plan(self, lengths: Sequence[int]) -> Plan:
        """It needs only the lengths, so that a loader can fetch the cuts and nothing else."""
        rank, size = self.context_parallel
        lengths = [min(length, self.max_length or length) for length in lengths]
        multiple = int(np.lcm(self.pad_to_multiple_of, 2 * size if size > 1 else 1))
        # A batch of no requests is one sequence of padding, so that its rank still joins the step's collectives.
        widths = [-(-max(length, 1) // multiple) * multiple for length in lengths or [0]]
        if self.layout != "packed":
            widths = [max(widths)] * len(widths)
        cuts, chunks, offset = [], [], 0
        for request, (length, width) in enumerate(zip(lengths or [0], widths, strict=True)):
            lead = width - length if self.layout == "left" else 0
            for columns in zigzag(width, rank, size):
                chunk = range(columns.start - lead, columns.stop - lead)
                start, stop = max(chunk.start, 0), min(chunk.stop, length)
                if start < stop:
                    cuts.append(Cut(request, start, stop, offset + start - chunk.start))
                chunks.append(chunk)
                offset += len(chunk)
        return Plan(tuple(lengths), tuple(widths), tuple(cuts), tuple(chunks))

    def _fill(
        self,
        plan: Plan,
        requests: Sequence[Routing],
        sources: Sequence[tuple[Routing, int]],
        shape: ModelShape,
        layers: tuple[int, ...],
    ) -> Batch:
        """`sources` has, for each cut, a read that holds it and the token after it, and the cut's first row there."""
        size = sum(map(len, plan.chunks))
        columns: dict[str, NDArray[Any]] = {
            "input_ids": np.full(size, self.pad_token_id, np.int64),
            # Padding continues its sequence's count: a packed row starts a new sequence wherever the count restarts.
            "position_ids": np.concatenate([np.arange(c.start, c.stop) for c in plan.chunks]).clip(0),
            "padding_mask": np.ones(size, bool),
            "experts": np.empty((size, len(layers), shape.top_k), np.int8 if shape.num_experts <= 128 else np.int16),
            "valid": np.zeros(size, bool),
            "sampled": np.zeros(size, bool),
            "logprobs": np.full(size, np.nan, np.float32),
            "policy_version": np.full(size, -1, np.int64),
            "targets": np.full(size, NO_TARGET, np.int64),
            "target_logprobs": np.zeros(size, np.float32),
        }
        gaps: dict[str, int] = {}
        for cut, (source, first) in zip(plan.cuts, sources, strict=True):
            _copy(cut, source, first, plan.lengths[cut.request], columns)
            last = source.num_tokens - 1 - source.start
            missing = np.flatnonzero(~source.valid[first : max(min(first + cut.stop - cut.start, last), 0)])
            if len(missing):
                gaps.setdefault(source.request_id, source.start + first + int(missing[0]))
        _pad_experts(columns["experts"], np.flatnonzero(columns["padding_mask"]), layers, shape)

        packed = self.layout == "packed"
        num_rows = 1 if packed else len(plan.widths)
        tensors = {
            name: torch.from_numpy(values.reshape(num_rows, size // num_rows, *values.shape[1:]))
            for name, values in columns.items()
        }
        return Batch(
            **tensors,
            attention_mask=None if packed else (~tensors["padding_mask"]).long(),
            cu_seqlens=torch.from_numpy(np.cumsum([0, *plan.widths], dtype=np.int32)) if packed else None,
            max_seqlen=max(plan.widths),
            shape=shape,
            layers=layers,
            gaps=gaps,
            request_ids=tuple(request.request_id for request in requests),
            lengths=plan.lengths,
            steps=tuple(request.step for request in requests),
            groups=tuple(request.group for request in requests),
            labels=tuple(request.labels for request in requests),
            annotations=tuple(request.annotations for request in requests),
        )


def collate(
    routings: Iterable[Routing],
    *,
    layout: Layout = "right",
    max_length: int | None = None,
    pad_to_multiple_of: int = 1,
    pad_token_id: int = 0,
    context_parallel: tuple[int, int] = (0, 1),
    like: Any = None,
) -> Batch:
    """Requests as one batch: padded on the "right" or the "left", or "packed" into one row.

    `max_length` keeps each request's first tokens. `context_parallel` is (rank, size), and keeps that rank's zigzag
    slice of every sequence. In place of all those, `like` is a trainer's own attention mask [B, S]: each request's
    tokens go, in order, where its row is set, and the batch is on the mask's device.
    """
    collator = Collator(
        layout=layout,
        max_length=max_length,
        pad_to_multiple_of=pad_to_multiple_of,
        pad_token_id=pad_token_id,
        context_parallel=context_parallel,
    )
    if like is None:
        return collator(routings)
    if collator != Collator(pad_token_id=pad_token_id):
        raise InputError("like gives the whole layout, so it goes with no other option than pad_token_id")
    routings = check_routings(routings)
    plan = _plan_like(like, len(routings))
    routings = [resized(routing, length) for routing, length in zip(routings, plan.lengths, strict=True)]
    sources = [(routings[cut.request], cut.start) for cut in plan.cuts]
    batch = collator._fill(plan, routings, sources, routings[0].shape, routings[0].layers)
    return batch.to(like.device) if isinstance(like, torch.Tensor) else batch


def _plan_like(like: Any, num_requests: int) -> Plan:
    mask = array("like", like, "biuf")
    if mask.ndim != 2 or len(mask) != num_requests or not mask.size:
        raise InputError(f"like must have a row for each of {num_requests} requests, not the shape {list(mask.shape)}")
    if ((mask != 0) & (mask != 1)).any():
        raise InputError("like must be an attention mask: 1 on tokens and 0 on padding")
    width, lengths, cuts, chunks = mask.shape[1], [], [], []
    for request, row in enumerate(mask != 0):
        length = column = 0
        for start, stop in np.flatnonzero(np.diff(row, prepend=False, append=False)).reshape(-1, 2).tolist():
            cuts.append(Cut(request, length, length + stop - start, request * width + start))
            chunks.append(range(length - (start - column), length + stop - start))
            length, column = length + stop - start, stop
        chunks.append(range(length, length + width - column))
        lengths.append(length)
    return Plan(tuple(lengths), (width,) * num_requests, tuple(cuts), tuple(chunks))


def zigzag(width: int, rank: int, size: int) -> list[range]:
    """Of 2 x `size` chunks, a rank holds its own and that chunk's mirror, which evens out causal attention's work."""
    if size == 1:
        return [range(width)]
    chunk = width // (2 * size)
    return [range(number * chunk, (number + 1) * chunk) for number in (rank, 2 * size - 1 - rank)]


def check_rank(name: str, pair: Any) -> tuple[int, int]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(f"{name} must be a pair (rank, size), not {pair!r}")
    size = whole_number(f"the size of {name}", pair[1], 1)
    return whole_number(f"the rank of {name}", pair[0], 0, size - 1), size


def check_routings(routings: Any) -> list[Routing]:
    """At least one, all of one shape and the same layers."""
    checked = list(routings) if isinstance(routings, Iterable) else []
    if not checked or not all(isinstance(routing, Routing) for routing in checked):
        raise InputError(f"expected a list of one or more Routing, as run.get_many returns, not {routings!r:.80}")
    first = checked[0]
    for other in checked:
        if (other.shape, other.layers) != (first.shape, first.layers):
            raise InputError(
                f"request {other.request_id!r} has layers {list(other.layers)} of {other.shape}, "
                f"but {first.request_id!r} has layers {list(first.layers)} of {first.shape}"
            )
    return checked


def _copy(cut: Cut, source: Routing, first: int, length: int, columns: dict[str, NDArray[Any]]) -> None:
    count = cut.stop - cut.start
    rows, place = slice(first, first + count), slice(cut.offset, cut.offset + count)
    columns["input_ids"][place] = source.token_ids[rows]
    columns["position_ids"][place] += source.start + first - cut.start
    columns["padding_mask"][place] = False
    for name in ("experts", "valid", "sampled", "logprobs", "policy_version"):
        columns[name][place] = getattr(source, name)[rows]
    count -= cut.stop == length
    following, place = slice(first + 1, first + 1 + count), slice(cut.offset, cut.offset + count)
    known = source.sampled[following] & (source.token_ids[following] >= 0)
    np.copyto(columns["targets"][place], source.token_ids[following], where=known)
    np.copyto(columns["target_logprobs"][place], source.logprobs[following], where=known)


def _pad_experts(experts: NDArray[Any], rows: NDArray[np.intp], layers: tuple[int, ...], shape: ModelShape) -> None:
    """Filler repeats every E rows, so one period serves however much padding there is."""
    period = filler(np.arange(min(len(rows), shape.num_experts)), layers, shape).astype(experts.dtype)
    experts[rows] = period[np.arange(len(rows)) % shape.num_experts]
