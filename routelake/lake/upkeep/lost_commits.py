"""Commits that are gone with nothing after them to show it, as when a partial copy lacks a writer's folder.

Three things give them away. A writer stores the files for a commit only once the one before has landed. It leaves a
receipt when it closes. And its generation is one more than that of a writer which was there.
"""

from collections.abc import Callable, Iterable, Mapping

from routelake.lake.format import keys
from routelake.lake.format.checkpoint import Cursor
from routelake.lake.format.keys import RunKeys
from routelake.lake.store import Store


def lost_commits(
    store: Store, run_keys: RunKeys, files: Iterable[str], cursors_now: Callable[[], Mapping[str, Cursor]]
) -> dict[str, str]:
    """A message for each writer that has lost some. `files` is a listing of the run's data and bookkeeping."""
    proofs: dict[str, tuple[int, str]] = {}  # by writer: how many commits it made at least, and the file that says so
    for key in filter(run_keys.owns, files):
        receipt = keys.parse_seal(key)
        if place := receipt or keys.parse_writers_file(key):
            writer, sequence = place
            proofs[writer] = max((sequence + bool(receipt), key), proofs.get(writer, (0, "")))
    folders = filter(keys.is_writer, store.list_names(run_keys.area("commits"), run_keys.uid))
    cursors = cursors_now()  # after the listings, so that it has all commits that they prove

    lost = {}
    for generation in keys.missing_generations([*folders, *cursors]):
        known = [writer for writer in proofs if keys.generation(writer) == generation]
        for writer in known or [run_keys.unknown_writer(generation)]:
            lost[writer] = f"{store.locate(run_keys.commit(writer, 0))} is missing, with all of that writer's commits"
    for writer, (count, proof) in proofs.items():
        if (found := cursors.get(writer, Cursor()).next_sequence) < count:
            commit = store.locate(run_keys.commit(writer, found))
            lost[writer] = f"{commit} is missing or cut short, though {proof} shows that it was written"
    return lost
