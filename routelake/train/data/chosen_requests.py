"""The requests that a dataset goes over: all that a rank or a worker needs of the catalog."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake.errors import IncompleteError, InputError, NotFoundError
from routelake.lake.format import keys
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.token_file import ROW_GROUP_TOKENS
from routelake.lake.internal import PackedPlans, Plan, Snapshot, beginning_of, uid_of
from routelake.train.data.schedule import Neighbours, Units
from routelake.train.data.selection import Selection, each_plan

_BLOCK_TOKENS = 4 * ROW_GROUP_TOKENS  # the row groups at its two ends add a quarter to what is fetched


@dataclass(frozen=True)
class ChosenRequests:
    plans: PackedPlans
    table: pa.Table  # request_id, tokens, group, episode; and file, a number for the one that its writer put it in
    contents: str  # a digest, which tells these requests from others of the same ids
    rewound: bool  # some are of an attempt after the first

    @classmethod
    def selected(cls, snapshot: Snapshot, selection: Selection, request_ids: list[str] | None) -> "ChosenRequests":
        """Requests that are asked for by id come in that order, once each, and must be complete."""
        if request_ids is None:
            ids = selection.apply(snapshot, snapshot.merged, snapshot.requests)["request_id"].to_pylist()
        else:
            merged, requests = snapshot.lookup(request_ids)
            snapshot.require(request_ids, requests["request_id"].to_pylist())
            if unfinished := requests["request_id"].filter(pc.invert(requests["complete"])).to_pylist():
                raise _incomplete(unfinished[0], snapshot.manifest)
            matching = set(selection.apply(snapshot, merged, requests)["request_id"].to_pylist())
            ids = [request_id for request_id in dict.fromkeys(request_ids) if request_id in matching]
        return cls.of(each_plan(snapshot, ids), snapshot.manifest)

    @classmethod
    def of(cls, plans: Iterable[Plan], manifest: Manifest) -> "ChosenRequests":
        rows, contents, attempts = [], hashlib.sha256(), set()
        files: dict[tuple[str, int, str], int] = {}
        buckets = manifest.buckets if manifest.partitioning == "bucket" else 1

        def noted() -> Iterator[Plan]:
            for plan in plans:
                if uid_of(plan) != manifest.uid:
                    raise InputError(f"{plan!r} was not made from this run, {manifest.name!r}")
                if not plan.complete:
                    raise _incomplete(plan.request_id, manifest)
                writer, sequence, _, attempt = beginning = beginning_of(plan)
                file = files.setdefault((writer, sequence, keys.bucket_partition(plan.request_id, buckets)), len(files))
                rows.append((plan.request_id, plan.num_tokens, plan.group, plan.episode, file))
                contents.update(repr(beginning).encode())
                attempts.add(attempt)
                yield plan

        packed = PackedPlans(noted())
        if not rows:
            raise NotFoundError(f"run {manifest.name!r} has no complete request that matches")
        text, number = pa.string(), pa.int64()
        schema = pa.schema({"request_id": text, "tokens": number, "group": text, "episode": text, "file": number})
        table = pa.table(list(zip(*rows, strict=True)), schema=schema)
        return cls(packed, table, contents.hexdigest(), max(attempts) > 0)

    def units(self, together: list[str]) -> tuple[Units, Units]:
        """The rows in order of their units, and where each unit starts.

        Requests that agree in any of the columns `together` are one unit, which stands where its first request did.
        """
        rows = np.arange(len(self.table))
        links = []
        for name in together:
            values = self.table[name].combine_chunks()
            firsts = pc.index_in(values, values, skip_nulls=True).fill_null(-1).to_numpy()
            links.append(np.where(firsts < 0, rows, firsts))
        units, before = rows, rows[:0]
        while not np.array_equal(units, before):
            before = units
            for firsts in links:
                lowest = units.copy()
                np.minimum.at(lowest, firsts, units)
                units = lowest[firsts]
            units = units[units]
        members = np.argsort(units, kind="stable")
        return members, np.flatnonzero(np.diff(units[members], prepend=-1, append=-1))

    def neighbours(self, members: Units, unit_starts: Units) -> Neighbours:
        """A unit that lies in several files has its neighbours in the order as it is."""
        files, num_units = self.table["file"].to_numpy()[members], len(unit_starts) - 1
        in_files = len(np.unique(np.repeat(np.arange(num_units), np.diff(unit_starts)) << 32 | files)) / num_units
        order = np.argsort(files[unit_starts[:-1]], kind="stable") if in_files < 1.5 else np.arange(num_units)
        unit_tokens = self.table["tokens"].to_numpy().sum() / num_units
        return Neighbours(np.argsort(order), round(_BLOCK_TOKENS * in_files / unit_tokens))


def _incomplete(request_id: str, manifest: Manifest) -> IncompleteError:
    return IncompleteError(
        f"request {request_id!r} of run {manifest.name!r} is not complete: "
        "its final segment or an earlier one has not arrived"
    )
