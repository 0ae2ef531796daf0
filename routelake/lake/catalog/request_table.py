"""What the catalog alone says of each request."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from routelake.lake.catalog.merge import Ints, Merged, are_joined, column
from routelake.lake.format import keys
from routelake.lake.format.commit import ID_COLUMNS, REVISION, Kind, of_kind, with_column

_FROM_LAST = ["request_id", "step", "policy_version", "stop", "finish_reason", "captured_at", "attempt"]
_OF_ANNOTATION = ["kind", *ID_COLUMNS, REVISION, "request_id", "annotations"]


def summarize(merged: Merged, entries: pa.Table) -> pa.Table:
    """A row for each request, in the order of their numbers. Of `entries`, only the annotations count."""
    segments, spans = merged.segments, merged.spans
    num_requests = len(merged.contiguous)
    final = np.asarray(segments["final"].combine_chunks(), bool)
    # From a request's first segment to its last. Of two that end together, the final one is the later, and then the
    # one that takes precedence, so that a retry changes nothing.
    history = np.lexsort((-np.arange(len(segments)), final, column(segments, "stop"), merged.request))
    ends = merged.first_segment[1:] - 1
    last = segments.select(_FROM_LAST).take(history[ends])

    def latest(name: str) -> pa.ChunkedArray:
        """Each request's value from the latest segment that has one."""
        if segments[name].null_count == len(segments):
            return segments[name].slice(0, num_requests)
        is_given = np.asarray(segments[name].combine_chunks().is_valid(), bool)[history]
        newest = np.maximum.accumulate(np.where(is_given, np.arange(len(segments)), -1))[ends]
        return segments[name].take(pa.array(history[newest], mask=newest < merged.first_segment[:-1]))

    annotations = _in_order(of_kind(entries.select(_OF_ANNOTATION), Kind.ANNOTATION))
    annotated = pc.index_in(annotations["request_id"], last["request_id"].combine_chunks())
    known = annotated.is_valid()

    counted = spans.wins & spans.routed
    routed = np.bincount(merged.request[spans.segment[counted]], (spans.stop - spans.start)[counted], num_requests)
    appends = np.bincount(merged.request[column(segments, "whole_stop") < 0], minlength=num_requests)
    return pa.table(
        {
            "request_id": last["request_id"],
            "step": last["step"],
            "policy_version": last["policy_version"],
            "group_id": latest("group_id"),
            "labels": _merge_maps(segments["labels"].take(history), merged.request, num_requests),
            "annotations": _merge_maps(
                annotations["annotations"].filter(known),
                np.asarray(annotated.drop_null().to_numpy(), np.int64),
                num_requests,
            ),
            "tokens": last["stop"],
            "routed_tokens": routed.astype(np.int32),
            "segments": appends.astype(np.int32),
            "joined": are_joined(merged),
            "finish_reason": last["finish_reason"],
            "complete": final[history[ends]] & merged.contiguous,
            "captured_at": last["captured_at"],
            "attempt": last["attempt"],
            "parent": latest("parent"),
            "episode": latest("episode"),
        }
    )


def _in_order(annotations: pa.Table) -> pa.Table:
    """By revision, and then by id."""
    if annotations[REVISION].null_count:
        writers = annotations["writer"].combine_chunks().dictionary_encode()
        bases = pa.array(map(keys.base_revision, writers.dictionary.to_pylist()), pa.int64()).take(writers.indices)
        annotations = with_column(annotations, REVISION, pc.coalesce(annotations[REVISION], bases))
    return annotations.take(pc.sort_indices(annotations, [(name, "ascending") for name in (REVISION, *ID_COLUMNS)]))


def _merge_maps(maps: pa.ChunkedArray, owner: Ints, num_owners: int) -> pa.MapArray:
    """One map for each owner, in which a later map's value replaces an earlier one's."""
    if num_owners and not len(maps):
        return pa.repeat(pa.scalar([], maps.type), num_owners)
    lists = maps.combine_chunks().cast(pa.list_(pa.struct([maps.type.key_field, maps.type.item_field])))
    names, values = lists.flatten().flatten()
    owners = owner[np.asarray(lists.value_parent_indices(), np.int64)]
    encoded = names.dictionary_encode()
    pairs = owners * len(names) + np.asarray(pc.rank(encoded.dictionary).take(encoded.indices), np.int64) - 1
    kept = len(pairs) - 1 - np.unique(pairs[::-1], return_index=True)[1]
    offsets = np.searchsorted(owners[kept], np.arange(num_owners + 1)).astype(np.int32)
    return pa.MapArray.from_arrays(offsets, names.take(kept), values.take(kept))
