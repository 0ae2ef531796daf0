"""The quick part of gc, which lists no data: each head names the files that it has put out of use."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from routelake.lake.catalog.checkpoint_reader import read_checkpoint
from routelake.lake.catalog.unfinished import exists
from routelake.lake.format import keys
from routelake.lake.format.checkpoint import Cursor, Head
from routelake.lake.format.keys import RunKeys
from routelake.lake.store import MissingObjectError, Store


def last_commit_stays(writer: str, cursor: Cursor, newest_writer: str) -> bool:
    """A fence must stop its writer for ever, and new writers number themselves after the newest."""
    return cursor.fenced or writer == newest_writer


def covered_commits(run_keys: RunKeys, before: Mapping[str, Cursor], now: Mapping[str, Cursor]) -> Iterator[str]:
    """The commits, and the files beside them, that are of no more use once the cursors have moved on."""
    newest_before, newest = max(before, default=""), max(now, default="")
    for writer, cursor in now.items():
        earlier = before.get(writer, Cursor())
        if cursor != earlier or writer == newest_before != newest:
            first = max(earlier.next_sequence - (writer == newest_before), 0)
            stop = cursor.next_sequence - last_commit_stays(writer, cursor, newest)
            yield from (run_keys.commit(writer, sequence) for sequence in range(first, stop))
            if cursor.sealed and stop == cursor.next_sequence:
                yield run_keys.marker(writer, stop - 1)
        if cursor.sealed and not earlier.sealed:
            yield run_keys.seal(writer, cursor.next_sequence - 1)


def collect_replaced(store: Store, run_keys: RunKeys, collected: int, newest: int, cutoff: float) -> tuple[int, int]:
    """Remove what the heads after number `collected` replaced before `cutoff`.

    Return the number of the last such head, and how many files went. What this misses, the full gc finds.
    """

    def read(number: int) -> Head | None:
        with suppress(MissingObjectError):
            checkpoint = read_checkpoint(store, run_keys, number)
            return checkpoint.head if checkpoint else None
        return None

    def is_young(head: Head) -> bool:
        return head.written_at is not None and head.written_at.timestamp() > cutoff

    if collected >= newest:
        return collected, 0
    known = {collected + 1: (following := read(collected + 1))}
    if following and is_young(following):
        return collected, 0
    names = store.list_names(run_keys.area("commits"), f"{run_keys.uid}-checkpoint-")
    numbers = sorted(filter(None, map(keys.parse_checkpoint, names)))
    removed, last, outdated = 0, None, [number for number in numbers if number <= collected]

    def collect(number: int, head: Head) -> None:
        nonlocal collected, removed, outdated
        if head.written_at and not exists(store, run_keys.skipped(number)):
            # Old heads go first: readers fall back on one only while all that it needs is there.
            heads, outdated = [run_keys.checkpoint(each) for each in outdated if each < number], [number]
            for batch in filter(None, (heads, head.replaced)):
                store.delete(batch)
            collected, removed = number, removed + len(heads) + len(head.replaced)

    # A slow compaction may put its head at a number that gc has freed. Such a head never counted, and what it would
    # have replaced is still in use. It is known by having no successor, though it is not the newest.
    for number in numbers[len(outdated) :]:
        head = known.get(number) or read(number)
        if head and last and head.previous == last[1].identity:
            collect(*last)
        if head and is_young(head):
            return collected, removed
        outdated.append(number)
        last = (number, head) if head else last
    if last and last[0] == numbers[-1]:
        collect(*last)
    return collected, removed
