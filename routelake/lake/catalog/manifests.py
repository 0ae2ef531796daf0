"""Which runs a lake has: finding and reading their manifests."""

from routelake.errors import FormatError
from routelake.lake.format import keys
from routelake.lake.format.manifest import Manifest
from routelake.lake.store import MissingObjectError, Store


def run_folders(store: Store) -> list[str]:
    """Those of deleted runs too."""
    return store.list_names(keys.RUNS, "run=")


def read_manifest(store: Store, folder: str) -> Manifest | None:
    """The manifest in a run's folder, if there is one."""
    key = keys.manifest(folder)
    try:
        data = store.get(key)
    except MissingObjectError:
        return None
    found = Manifest.decode(data, store.locate(key))
    if found.keys.folder.lower() != folder.lower():  # some file systems ignore the case
        raise FormatError(
            f"{store.locate(key)} names another run, {found.name!r}: it is damaged, or its folder was renamed"
        )
    return found
