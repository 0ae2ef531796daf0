"""Which requests a follower has to look at again."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from routelake.lake.internal import Snapshot


class Changes(NamedTuple):
    named: set[str] | None  # the requests that commits have named since; None if any may have changed
    present: pa.Array | None  # the ids of all requests, where some may have gone without a commit that names them


def changes_since(earlier: Snapshot | None, snapshot: Snapshot) -> Changes:
    goes_on = earlier is not None and earlier.state.attempt == snapshot.state.attempt
    if earlier and goes_on and (named := snapshot.changed_since(earlier)) is not None:
        return Changes(named, None)
    entries = snapshot.state.everything.live
    present = entries["request_id"].drop_null().unique()
    if not (earlier and goes_on):
        return Changes(None, present)
    # A checkpoint has taken the commits' place, but its entries still say which commit each came from.
    writers = entries["writer"].combine_chunks().dictionary_encode()
    known = np.array([earlier.state.cursor(writer).next_sequence for writer in writers.dictionary.to_pylist()], int)
    is_new = entries["sequence"].to_numpy() >= known[np.asarray(writers.indices, int)]
    return Changes(set(entries["request_id"].filter(is_new).drop_null().to_pylist()), present)
