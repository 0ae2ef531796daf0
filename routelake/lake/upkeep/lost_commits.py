"""Commits that are gone with nothing after them to show it, as when a partial copy lacks a writer's folder.

Three things give them away. A writer stores the files for a commit only once the one before has landed. It leaves a
receipt when it closes. And its generation is one more than that of a writer which was there.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from routelake.lake.catalog.unfinished import is_unfinished
from routelake.lake.format import keys
from routelake.lake.format.checkpoint import Cursor
from routelake.lake.format.keys import RunKeys
from routelake.lake.store import MissingObjectError, Store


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


def cut_commits(store: Store, run_keys: RunKeys, files: Iterable[str], cursors: Mapping[str, Cursor]) -> dict[str, str]:
    """A message for each writer whose last commit readers leave out. `files` is a listing of the commits and the data.

    An empty commit with no data files behind it gets none: that is how an operator accepts a loss.
    """
    owned = list(filter(run_keys.owns, files))
    with_data, cut = set(map(keys.parse_writers_file, owned)), {}
    for place in filter(None, map(keys.parse_commit, owned)):
        cursor, key = cursors.get(place[0], Cursor()), run_keys.commit(*place)
        if place[1] == cursor.next_sequence and not cursor.sealed:
            with suppress(MissingObjectError):
                data = store.get(key)
                if is_unfinished(store, data) and (data or place in with_data):
                    cut[place[0]] = (
                        f"{store.locate(key)} is cut short, and is left out: restore it if this lake is a copy. "
                        "If its writer died while putting it, leave an empty file there for gc to clear after an hour"
                    )
    return cut
