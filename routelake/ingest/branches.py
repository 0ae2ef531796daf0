"""The `branch` option: holding a reply to what the lake has under its id, and storing it as a branch if they differ."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import LRUCache

from routelake.errors import ConflictError, InputError, NotFoundError
from routelake.ingest.prepared_append import PreparedAppend
from routelake.lake.format.branches import History, branch_key, branch_point, family_of, num_shared
from routelake.lake.internal import Snapshot, manifest_of, snapshot_of
from routelake.lake.write.writer_process import AnyWriter

_MAX_FAMILIES = 2**16
_MAX_BRANCHES = 8  # the newest of a family, which a later turn is compared with


class _Branches:
    """The branches that one writer has made. Their tokens come from the lake, so a delete or a rewind counts."""

    def __init__(self) -> None:
        self.keys: LRUCache[str, list[str]] = LRUCache(_MAX_FAMILIES)
        self.changed = threading.Condition()
        self._busy: set[str] = set()

    @contextmanager
    def alone_with(self, families: set[str]) -> Iterator[dict[str, list[str]]]:
        """Two replies to one history must not both continue it."""
        with self.changed:
            self.changed.wait_for(lambda: self._busy.isdisjoint(families))
            self._busy |= families
            keys = {family: list(self.keys.get(family, ())) for family in families}
        try:
            yield keys
        finally:
            with self.changed:
                self.keys.update({family: made[-_MAX_BRANCHES:] for family, made in keys.items() if made})
                self._busy -= families
                self.changed.notify_all()


_of_writer: WeakKeyDictionary[AnyWriter, _Branches] = WeakKeyDictionary()


def append_branching(writer: AnyWriter, appends: Sequence[PreparedAppend]) -> list[PreparedAppend]:
    """Append a reply's choices, and return them as they were stored."""
    if writer.run.format_version == 1:
        raise manifest_of(writer.run).version.refuse("branches")
    if any(each.token_ids is None for each in appends):
        raise InputError("branch compares token ids, and the reply has none: ask for them with return_token_ids")
    with _of_writer.setdefault(writer, _Branches()).alone_with(
        {family_of(each.request_id) for each in appends}
    ) as made:
        families = [family_of(each.request_id) for each in appends]
        candidates = [[each.request_id, *made[name][::-1], name] for each, name in zip(appends, families, strict=True)]
        writer._flush_if_holding({key for keys in candidates for key in keys})
        snapshot = snapshot_of(writer.run)
        placed = [_placed(snapshot, each, keys) for each, keys in zip(appends, candidates, strict=True)]
        for each, name in zip(placed, families, strict=True):
            each.append_to(writer)
            if each.request_id != name:
                made[name] = [*(key for key in made[name] if key != each.request_id), each.request_id]
        return placed


def _placed(snapshot: Snapshot, append: PreparedAppend, candidates: list[str]) -> PreparedAppend:
    info, token_ids, manifest = append.segment.info, np.asarray(append.token_ids), snapshot.manifest
    tags = {"episode": info.episode or family_of(info.request_id)}
    histories, conflicts = _histories(snapshot, candidates, info.start)
    if info.parent is not None or info.request_id not in {*histories, *conflicts}:
        return append.moved(manifest, info.request_id, info.start, **tags)
    for key, history in histories.items():
        if num_shared(history, token_ids) == min(len(history.token_ids), len(token_ids)):
            start = info.start if key == info.request_id else min(info.start, len(history.token_ids) - 1)
            return append.moved(manifest, key, start, **tags)
    parent, start = branch_point(histories, token_ids[: info.prompt_tokens]) if histories else (info.request_id, 0)
    key = branch_key(parent, token_ids.astype("<i4").tobytes())  # so the same reply, stored again, changes nothing
    return append.moved(manifest, key, start, parent=parent, **tags)


def _histories(snapshot: Snapshot, keys: list[str], own_start: int) -> tuple[dict[str, History], set[str]]:
    """A branch takes a parent's missing rows only where the reply, which has rows from `own_start` on, has none."""
    histories, conflicts = {}, set()
    for key in dict.fromkeys(keys):
        try:
            with suppress(NotFoundError):
                [routing] = snapshot.get_many([key], snapshot.manifest.shape.moe_layers[:1])
                first_missing = int(np.append(routing.valid, False).argmin())
                histories[key] = History(routing.token_ids, min(max(first_missing, own_start), routing.num_tokens - 1))
        except ConflictError:
            conflicts.add(key)
    return histories, conflicts
