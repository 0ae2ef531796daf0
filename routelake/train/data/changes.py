"""Which requests a follower has to look at again."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from routelake.lake.internal import Snapshot, named_requests


class Changes(NamedTuple):
    named: set[str] | None  # the requests that may have changed; None if any may
    present: pa.Array | None = None  # the ids of all requests, where some may have gone without being named
    checkpointed: bool = True  # then `named` may lack the branches of the requests in it


def changes_since(earlier: Snapshot | None, snapshot: Snapshot) -> Changes:
    goes_on = earlier is not None and earlier.state.attempt == snapshot.state.attempt
    if earlier and goes_on:
        if (named := snapshot.changed_since(earlier)) is not None:
            return Changes(named, checkpointed=False)
        checkpoint = snapshot.state.checkpoint
        if checkpoint and (named := checkpoint.changed_since(earlier.state.checkpoint)) is not None:
            return Changes(named | named_requests([*earlier.state.commits, *snapshot.state.commits]))
    entries = snapshot.state.everything.live
    present = entries["request_id"].drop_null().unique()
    if not (earlier and goes_on):
        return Changes(None, present)
    # A checkpoint has taken the commits' place, but its entries still say which commit each came from.
    writers = entries["writer"].combine_chunks().dictionary_encode()
    known = np.array([earlier.state.cursor(writer).next_sequence for writer in writers.dictionary.to_pylist()], int)
    is_new = entries["sequence"].to_numpy() >= known[np.asarray(writers.indices, int)]
    return Changes(set(entries["request_id"].filter(is_new).drop_null().to_pylist()), present)
