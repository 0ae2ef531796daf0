"""Filling pieces from a hot tier's records."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from routelake.errors import FormatError
from routelake.lake.format.hot_objects import Place, Record, decode_record
from routelake.lake.read.piece import Piece
from routelake.lake.store.hot_client import hot_client

logger = logging.getLogger("routelake")

_BLOCK_ROWS = 512  # of a transposition, to stay in the L2 cache


class NotCommittedError(FormatError):
    """Rows have left the hot tier before they reached the lake."""


def fill_from_tier(url: str | None, pieces: Iterable[Piece], word_columns: Sequence[str]) -> list[Piece]:
    """Fill those whose records the tier has, and return the others, each with its token file."""
    left: list[Piece] = []
    by_record: dict[tuple[str, int], list[tuple[Place, Piece]]] = defaultdict(list)
    for piece in pieces:
        if place := Place.parse(piece.file.file):
            by_record[place.record, place.record_size].append((place, piece))
        else:
            left.append(piece)
    keys, sizes = [key for key, _ in by_record], [size for _, size in by_record]
    found = hot_client(url).get(keys, sizes) if url else [b""] * len(keys)
    for key, data, held in zip(keys, found, by_record.values(), strict=True):
        record = decode_record(key, data)
        if data and not record:
            logger.warning("request %r fails its checksum in the hot tier, so the lake is read", held[0][1].request_id)
        for place, piece in held:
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
