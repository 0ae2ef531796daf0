"""Moving a run from format version 1 to version 2. Its files stay as they are, since version 2 reads them all."""

from dataclasses import replace

from routelake.lake.catalog.manifests import current_manifest
from routelake.lake.format import commit
from routelake.lake.format.manifest import Manifest
from routelake.lake.format.versions import VERSION_2
from routelake.lake.store import Store


def upgrade(store: Store, opened: Manifest, share_prefixes: bool) -> bool:
    """False if there was nothing to do.

    A process that has the run open does not read its manifest again. So the notice comes first: it makes those of this
    release read it, and stops those of a release that knows only version 1, which would overlook a rewind.
    """
    if current_manifest(store, opened).format_version > 1:
        return False
    store.put_if_absent(opened.keys.upgrade_notice, commit.upgrade_notice(opened.keys.upgrader))
    manifest = current_manifest(store, opened)  # again, since the put below would bring back a deleted run
    if manifest.format_version == 1:
        upgraded = replace(manifest, format_version=VERSION_2.number, share_prefixes=share_prefixes)
        store.put(manifest.keys.manifest, upgraded.encode())
    return True
