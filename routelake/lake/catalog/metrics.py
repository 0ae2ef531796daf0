"""The numbers that a job logs for its steps."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.format.commit import ID_COLUMNS, REVISION


def newest_metrics(entries: pa.Table) -> pa.Table:
    """For each step and name, the value of the latest attempt, and within that the one that was flushed last."""
    entries = entries.sort_by([(name, "ascending") for name in ("attempt", REVISION, *ID_COLUMNS)])
    maps = entries["annotations"].combine_chunks()
    pairs = maps.cast(pa.list_(pa.struct([maps.type.key_field, maps.type.item_field])))
    names, values = pairs.flatten().flatten()
    owners = entries.select(["attempt", "step"]).take(pairs.value_parent_indices())
    table = owners.append_column("name", names).append_column("value", values)
    table = table.sort_by([("step", "ascending"), ("name", "ascending")])  # it is stable
    is_last = np.ones(len(table), bool)
    is_last[:-1] = pc.or_(*(pc.not_equal(table[key][:-1], table[key][1:]) for key in ("step", "name"))).to_numpy()
    return table.filter(is_last)
