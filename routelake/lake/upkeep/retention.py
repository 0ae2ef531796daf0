"""Which requests `keep_steps` drops."""

from datetime import timedelta

import numpy as np
import pyarrow.compute as pc

from routelake.lake.catalog.merge import column
from routelake.lake.read.snapshot import Snapshot

ABANDONED_AFTER = timedelta(days=1)


def expired_requests(snapshot: Snapshot, keep_steps: int) -> set[str]:
    """Those whose step is not among the run's last `keep_steps`. One without a step is never old.

    One that is not complete may still be going, and its later turns would lack their start. So it stays until the run
    is finished, or until it had been silent for ABANDONED_AFTER when the steps that are kept began.
    """
    requests = snapshot.requests
    steps = column(requests, "step")
    is_old = np.isin(steps, np.unique(steps[steps >= 0])[::-1][keep_steps:])
    old = requests.filter(is_old)
    if not snapshot.state.finished:
        is_over = old["complete"]
        if begun := pc.min(requests["captured_at"].filter((steps >= 0) & ~is_old)).as_py():
            is_over = pc.or_(is_over, pc.less(old["captured_at"], begun - ABANDONED_AFTER))
        old = old.filter(is_over)
    return set(old["request_id"].to_pylist())
