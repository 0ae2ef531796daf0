"""Choosing requests from the catalog alone, by steps, episodes, labels and SQL."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake import validation
from routelake.errors import InputError
from routelake.lake.format.commit import among
from routelake.lake.internal import Merged, Plan, Snapshot, plans_of
from routelake.validation import whole_number

ORDER = ("step", "commit_time", "writer", "sequence", "group_id", "request_id")
_COMPARED_AT_ONCE = 1024  # requests whose turns' token ids are in memory together
_LOCATED_AT_ONCE = 16_384


@dataclass(frozen=True)
class Selection:
    steps: range | tuple[int, ...] | None
    labels: Mapping[str, tuple[str, ...]]
    where: str | None
    episodes: tuple[str, ...] | None

    @classmethod
    def of(cls, steps: Any, labels: Any, where: Any, episodes: Any) -> "Selection":
        if steps is not None and not (isinstance(steps, range) and steps.step == 1):
            steps = tuple(whole_number("a step", step) for step in _each(steps))
        if not isinstance(labels, Mapping | None):
            raise InputError(f"labels must map a name to a value or to a list of values, not {labels!r}")
        wanted = {
            validation.text("a label's name", name): tuple(
                validation.label(f"label {name!r}", one) for one in _each(values)
            )
            for name, values in (labels or {}).items()
        }
        if episodes is not None:
            episodes = tuple(validation.label("an episode", episode) for episode in _each(episodes))
        return cls(steps, wanted, None if where is None else validation.text("where", where), episodes)

    @property
    def takes_all(self) -> bool:
        return self == Selection(None, {}, None, None)

    def apply(self, snapshot: Snapshot, merged: Merged, requests: pa.Table, open_too: bool = False) -> pa.Table:
        """The complete ones among `requests` that match: by step, then by commit, group and id.

        That is nearly how they lie in the files, and compaction does not change it, because segment ids are permanent.
        """
        keep = np.asarray(requests["complete"].combine_chunks(), bool) | open_too
        if isinstance(self.steps, range):
            steps = requests["step"].fill_null(-1).to_numpy()
            keep &= (steps >= max(self.steps.start, 0)) & (steps < self.steps.stop)
        elif self.steps is not None:
            keep &= np.isin(requests["step"].fill_null(-1).to_numpy(), self.steps)
        if self.episodes is not None:
            keep &= among(requests, "episode", self.episodes)
        for name, values in self.labels.items():
            found = pc.map_lookup(requests["labels"], name, "last")
            keep &= np.asarray(pc.is_in(found, pa.array(values, found.type)).combine_chunks(), bool)
        if self.where is not None:
            keep &= _matches(self.where, snapshot, requests, keep)
        table = _with_origins(merged, requests).filter(keep)
        return table.sort_by([(name, "ascending") for name in ORDER])


def conflicts_among(snapshot: Snapshot, requests: pa.Table) -> set[str]:
    """It reads the token ids of the requests that have several segments."""
    ids = requests["request_id"].filter(requests["joined"]).to_pylist()
    parts = (ids[first : first + _COMPARED_AT_ONCE] for first in range(0, len(ids), _COMPARED_AT_ONCE))
    return {request_id for part in parts for request_id in snapshot.conflicts(part)}


def each_plan(snapshot: Snapshot, request_ids: Sequence[str]) -> Iterator[Plan]:
    """Of those that are there, in this order, with only a bounded number in memory."""
    for first in range(0, len(request_ids), _LOCATED_AT_ONCE):
        part = request_ids[first : first + _LOCATED_AT_ONCE]
        yield from filter(None, map(plans_of(snapshot, part).get, part))


def _each(value: Any) -> Iterable[Any]:
    return value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]


def _with_origins(merged: Merged, requests: pa.Table) -> pa.Table:
    """Add the commit of each request's first segment, and the oldest policy version among its segments (-1: none)."""
    firsts = merged.first_segment[:-1]
    origins = merged.segments.select(["writer", "sequence", "captured_at"]).take(firsts)
    writers = np.asarray(origins["writer"].combine_chunks().dictionary_encode().indices, np.int64)
    commits = np.unique(writers << 32 | origins["sequence"].to_numpy(), return_inverse=True)[1]
    never = np.iinfo(np.int64).max
    began = np.full(len(firsts), never)
    np.minimum.at(began, commits, origins["captured_at"].cast(pa.int64()).to_numpy())
    oldest = np.full(len(firsts), never)
    np.minimum.at(oldest, merged.request, merged.segments["policy_version"].fill_null(never).to_numpy())
    added = {
        "writer": origins["writer"],
        "sequence": origins["sequence"],
        "commit_time": pa.array(began[commits]),
        "oldest_version": pa.array(np.where(oldest == never, -1, oldest)),
    }
    for name, values in added.items():
        requests = requests.append_column(name, values)
    return requests


def _matches(where: str, snapshot: Snapshot, requests: pa.Table, candidates: Any) -> Any:
    """A mask over `requests`. The predicate sees the columns of the `requests` view."""
    import duckdb

    table = requests.append_column("run", pa.repeat(snapshot.manifest.name, len(requests)))
    if re.search(r"\bstatus\b", where, re.IGNORECASE):  # the one column that costs reads
        conflicts = pa.array(conflicts_among(snapshot, requests.filter(candidates)), table["request_id"].type)
        status = pc.if_else(table["complete"], "complete", "open")
        table = table.append_column("status", pc.if_else(pc.is_in(table["request_id"], conflicts), "conflict", status))
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "enable_external_access": False,
        "python_enable_replacements": False,
        "threads": 1,
    }
    try:
        with duckdb.connect(config=settings) as connection:
            connection.register("requests", table.drop_columns(["complete", "joined"]))
            chosen = connection.table("requests").filter(where).select("request_id").to_arrow_table()["request_id"]
    except duckdb.Error as error:
        raise InputError(f"where={where!r}: " + " ".join(str(error).split("\n\n")[0].split())) from error
    chosen = chosen.combine_chunks().cast(table["request_id"].type)
    return np.asarray(pc.is_in(table["request_id"], chosen).combine_chunks(), bool)
