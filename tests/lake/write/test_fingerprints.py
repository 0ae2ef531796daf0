from dataclasses import replace
from itertools import combinations

import numpy as np

from routelake import ModelShape
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.segment import build_segment
from routelake.lake.write import fingerprints
from tests.lake.common import rows, tokens

SHAPE = ModelShape(num_layers=3, num_experts=256, top_k=8)
SEGMENT = build_segment(Manifest("run", SHAPE), "a", tokens(17), rows(16, SHAPE))


def test_any_one_or_two_flips_of_high_bits_change_a_block_and_no_other():
    """Such flips cancel in a plain sum of products."""
    places = [(column, row, bit) for column in range(3) for row in (0, 7) for bit in (0, 31, 56, 62, 63)]
    found = [fingerprints.of_rows(SEGMENT)]
    for flips in [*combinations(places, 1), *combinations(places, 2)]:
        words = SEGMENT.rows.words.copy()
        for column, row, bit in flips:
            words.view(np.uint64)[column, row] ^= np.uint64(1 << bit)
        found.append(fingerprints.of_rows(replace(SEGMENT, rows=replace(SEGMENT.rows, words=words))))
    firsts, seconds = np.array(found).T
    assert len(set(firsts)) == len(found) and len(set(seconds)) == 1


def test_rows_that_change_places_are_another_block():
    order = [1, 0, *range(2, 16)]
    swapped = replace(SEGMENT, rows=replace(SEGMENT.rows, words=SEGMENT.rows.words[:, order]))
    assert (fingerprints.of_rows(swapped) == fingerprints.of_rows(SEGMENT)).tolist() == [False, True]
