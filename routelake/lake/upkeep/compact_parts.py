"""Writing a checkpoint's new part, merged in one stream with the newest of the old ones."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from routelake.lake.catalog.checkpoint_reader import Checkpoint
from routelake.lake.catalog.liveness import sort_out
from routelake.lake.catalog.sorted_parts import NO_ROWS, rows_up_to
from routelake.lake.format import checkpoint, commit, id_index
from routelake.lake.format.checkpoint import GONE, PART_SCHEMA, EntriesFile, Part, RollupFile
from routelake.lake.format.commit import Kind, among
from routelake.lake.format.ledger import Ledger
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.timeline import Timeline
from routelake.lake.store import Store
from routelake.lake.threads import parallel_map
from routelake.lake.upkeep.join_plan import like_sized

# Each part is this many times as large as all newer ones together. A lookup reads a file of each, so they are few, and
# entries are so small beside their tokens that moving them often costs little.
_RATIO = 8
_SMALLEST = 128  # entries that a part counts for at least: a few more to rewrite cost less than one more part
_CATCH_UP_GROWTH = 12
_LEAST_INDEXED = 512  # entries
_FILES_AT_ONCE = 4


def parts_to_keep(parts: Sequence[Part], new_entries: int, catching_up: bool) -> int:
    """How many of the oldest stay as they are. While more is about to come, merging them all each time is a waste."""
    sizes = [*(part.entries for part in parts), new_entries]
    if catching_up:
        return len(parts) - max(like_sized(sizes[::-1], _CATCH_UP_GROWTH, np.inf) - 1, 0)
    too_small = (at for at, size in enumerate(sizes[:-1]) if size <= _RATIO * max(sum(sizes[at + 1 :]), _SMALLEST))
    return next(too_small, len(parts))


def stored_rows(entries: pa.Table, rollups: Mapping[str, RollupFile]) -> pa.Table:
    """Entries as a part has them. `rollups` says where each rollup's counts are now."""
    keys = entries["rollup_file"].combine_chunks().dictionary_encode()
    found = (rollups.get(key) for key in keys.dictionary.to_pylist())
    numbers = pa.array([file and file.number for file in found], pa.int64()).take(keys.indices)
    entries = commit.with_column(entries, "rollup_file", pa.nulls(len(entries), pa.string()))
    return entries.append_column(PART_SCHEMA.field("rollup"), numbers)


def gone_rows(request_ids: Collection[str]) -> pa.Table:
    given = {"request_id": pa.array(list(request_ids), pa.string()), "kind": pa.repeat(GONE, len(request_ids))}
    columns = [given.get(field.name, pa.nulls(len(request_ids), field.type)) for field in PART_SCHEMA]
    return pa.table(columns, schema=PART_SCHEMA)


def write_part(
    store: Store,
    manifest: Manifest,
    number: int,
    base: Checkpoint | None,
    kept: int,
    rows: pa.Table,
    metrics: pa.Table,
    ledger: Ledger,
) -> Part:
    """The part that takes the place of the base's parts from `kept` on. `ledger` is that of them all, and of `rows`."""
    run_keys, version = manifest.keys, manifest.version
    absorbed = base.head.parts[kept:] if base else []
    rows = rows.sort_by("request_id")
    stream: Iterable[pa.Table] = base.scan(absorbed, newer=rows) if base and absorbed else [rows]
    if not kept:  # nothing older is left to hide
        stream = (table.filter(~among(table, "kind", [GONE])) for table in stream)

    def put(key: str, data: bytes) -> int:
        store.put(key, data)
        return len(data)

    def put_entries(table: pa.Table) -> EntriesFile:
        key, ids = run_keys.entries_file(run_keys.new_checkpoints_stem(number)), table["request_id"]
        return EntriesFile(key, ids[0].as_py(), ids[-1].as_py(), put(key, checkpoint.encode_part_file(table, version)))

    files, hashes, count = [], [], 0
    for tables in _cut_into_files(stream):
        files += parallel_map(put_entries, tables)
        hashes += [id_index.hashes_of(table["request_id"].unique().to_pylist()) for table in tables]
        count += sum(map(len, tables))

    metrics = _without_deleted(pa.concat_tables([*(base.read_metrics(absorbed) if base else ()), metrics]))
    stems = [run_keys.new_checkpoints_stem(number) for _ in range(3)]
    metrics_key = run_keys.entries_file(stems[0]) if len(metrics) else None
    ledger_key, index_key = (
        run_keys.part_aid(stems[1]),
        run_keys.part_aid(stems[2]) if count >= _LEAST_INDEXED else None,
    )
    others = {ledger_key: (ledger if kept else ledger.remaining()).encode()}
    if metrics_key:
        others[metrics_key] = checkpoint.encode_part_file(metrics, version)
    if index_key:
        others[index_key] = id_index.encode(hashes)
    size = sum(file.size for file in files) + sum(parallel_map(lambda item: put(*item), others.items()))
    return Part(files, metrics_key, ledger_key, index_key, count + len(metrics), size)


def _cut_into_files(stream: Iterable[pa.Table]) -> Iterator[list[pa.Table]]:
    """A few files' rows at a time, sorted, and never cut within a request."""
    size, held = checkpoint.ENTRIES_AT_ONCE, [NO_ROWS]
    for table in chain(stream, [None]):
        if table is not None:
            held.append(table)
            if sum(map(len, held)) < _FILES_AT_ONCE * size:
                continue
        rows, files = pa.concat_tables(held).sort_by("request_id"), []
        while len(rows) >= (1 if table is None else size):
            cut = rows_up_to(rows, rows["request_id"][min(size, len(rows)) - 1].as_py())
            files.append(rows.slice(0, cut))
            rows = rows.slice(cut)
        held = [rows]
        yield from (files[first : first + _FILES_AT_ONCE] for first in range(0, len(files), _FILES_AT_ONCE))


def _without_deleted(metrics: pa.Table) -> pa.Table:
    """A delete stays until it has met its target, which may lie in an older part."""
    if not among(metrics, "kind", [Kind.DELETE.value]).any():
        return metrics
    live, deleted, _ = sort_out([metrics], Timeline())
    met = set(zip(*deleted.select(commit.ID_COLUMNS).to_pydict().values(), strict=True))
    targets = zip(*live.select(commit.TARGET_COLUMNS).to_pydict().values(), strict=True)
    return live.filter(np.array([target not in met for target in targets], bool))
