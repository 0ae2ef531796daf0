"""Filling pieces from a hot tier's records."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from routelake.errors import FormatError
from routelake.lake.format.hot_objects import Place, Record, decode_record
from routelake.lake.read.piece import Piece
from routelake.lake.store.hot_client import hot_client

logger = logging.getLogger("routelake")

_BLOCK_ROWS = 512  # of a transposition, to stay in the L2 cache


class NotCommittedError(FormatError):
    """Rows have left the hot tier before they reached the lake."""


def read_records(url: str | None, sizes: Mapping[str, int]) -> Iterator[tuple[str, Record | None]]:
    """For each of these keys, a few at a time. None if it is absent or damaged."""
    found = hot_client(url).get(list(sizes), list(sizes.values())) if url and sizes else [b""] * len(sizes)
    for key, data in zip(sizes, found, strict=True):
        record = decode_record(key, data)
        if data and not record:
            logger.warning("%s fails its checksum in the hot tier, so the lake is read", key)
        yield key, record


def fill_from_tier(
    url: str | None, fetched: Mapping[str, Record | None], pieces: Iterable[Piece], word_columns: Sequence[str]
) -> list[Piece]:
    """Fill those whose records are `fetched` or in the tier, and return the others, each with its token file."""
    left: list[Piece] = []
    by_record: dict[str, list[tuple[Place, Piece]]] = defaultdict(list)
    for piece in pieces:
        if place := Place.parse(piece.file.file):
            by_record[place.record].append((place, piece))
        else:
            left.append(piece)
    sizes = {key: held[0][0].record_size for key, held in by_record.items() if key not in fetched}
    for key, record in chain(((key, fetched[key]) for key in by_record if key in fetched), read_records(url, sizes)):
        for place, piece in by_record[key]:
            if record:
                _fill(piece, record, piece.row - place.segment_row + place.start - record.start, word_columns)
            elif place.file:
                left.append(replace(piece, file=replace(piece.file, file=place.file)))
            else:
                raise NotCommittedError(f"request {piece.request_id!r} has left the hot tier, and is not committed yet")
    return left


def _fill(piece: Piece, record: Record, first: int, word_columns: Sequence[str]) -> None:
    rows = slice(first, first + piece.count)
    for name, array in piece.columns.items():
        array[:] = record.columns[name][rows]
    if piece.words is not None:
        words = record.words[:, rows]  # the last token may have no row
        if list(word_columns) != record.word_columns:
            words = words[list(map(record.word_columns.index, word_columns))]
        for low in range(0, words.shape[1], _BLOCK_ROWS):
            block = words[:, low : low + _BLOCK_ROWS]
            piece.words[low : low + block.shape[1]] = block.T
