import numpy as np
import pytest

from routelake.capture.row_checks import Piece, RowChecker
from routelake.kernels.layout import BAD_WORD, Layout

LAYOUT = Layout(num_layers=2, num_experts=4, top_k=2)
VERSIONS = [(0, -1), (10, 3), (20, 4)]
PAGE = 4


def gathered(start, stop, epoch):
    """A flawless piece of two spans, its columns and counts, and the request's tokens."""
    size, token_ids = stop - start, np.arange(100, 101 + stop)
    words = np.zeros(LAYOUT.num_columns * size + 2 * LAYOUT.count_words, np.int64)
    columns, counts = words[: 4 * size].reshape(4, size), words[4 * size :].view(np.int32).reshape(2, 2, 4)
    columns[:2], columns[3] = 0x0100, epoch
    columns[2] = [(position + 1) * 2**32 + 100 + position for position in range(start, stop)]
    counts[0, :, :2], counts[1, :, :2] = 1, size - 1
    first_epochs = [epoch] * ((stop - 1) // PAGE - start // PAGE + 1)
    return Piece([start, start + 1, stop], words, first_epochs), columns, counts, token_ids


def join(piece, token_ids):
    return RowChecker(LAYOUT, PAGE, [0, 1], VERSIONS).join([piece], token_ids, piece.cuts[0])


@pytest.mark.parametrize(("epoch", "version"), [(9, None), (10, 3), (25, 4)])
@pytest.mark.parametrize(("start", "stop"), [(0, 2), (0, 16), (3, 9), (4, 8), (1021, 1024)])
def test_flawless_rows_keep_their_counts_and_version(start, stop, epoch, version):
    piece, _, counts, token_ids = gathered(start, stop, epoch)
    rows = join(piece, token_ids)
    assert (rows.policy_version, rows.missing_reason) == (version, None)
    assert rows.packed.valid.tolist() == [True] * (stop - start)
    assert rows.packed.words.tolist() == [[0x0100] * (stop - start)] * 2
    assert {span: each.tolist() for span, each in rows.packed.counts.items()} == {
        (0, 1): counts[0].tolist(),
        (1, stop - start): counts[1].tolist(),
    }


@pytest.mark.parametrize("position", range(3, 13))
@pytest.mark.parametrize("flaw", ["token", "position", "former owner", "ids", "newer weights"])
def test_one_flaw_is_seen_wherever_it_lies(flaw, position):
    piece, columns, counts, token_ids = gathered(3, 13, epoch=15)
    row, lost = position - 3, [at // PAGE == position // PAGE for at in range(3, 13)]
    if flaw == "token":
        token_ids[position] += 1
    elif flaw == "position":
        columns[2, row] += 2**32
    elif flaw == "former owner":
        piece.first_epochs[position // PAGE] = 16
        columns[3, lost] = 16
        columns[3, row] = 15
    elif flaw == "ids":
        columns[1, row], counts[min(row, 1), 1, :2] = BAD_WORD, counts[min(row, 1), 1, :2] - 1
        lost = [at == position for at in range(3, 13)]
    else:
        columns[3, row], lost = 20, [False] * 10
    rows = join(piece, token_ids)
    assert (~rows.packed.valid).tolist() == lost
    assert (rows.missing_reason is None) == (flaw == "newer weights")
    assert rows.policy_version[row] == (4 if flaw == "newer weights" else -1)
