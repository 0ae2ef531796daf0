"""`routelake check`."""

from routelake.cli.options.lake import LakeUrl
from routelake.cli.output.terminal import visible
from routelake.errors import StorageError
from routelake.lake.store import open_store
from routelake.lake.store.check import check_store


def check(lake: LakeUrl) -> None:
    """Try all that a lake needs of this store, and clean up. Exits with 1 if anything is lacking."""
    store, lacking = open_store(lake), []
    for finding in check_store(store):
        if finding.problem is None:
            print(f"ok       {finding.need}")
        else:
            print(visible(f"LACKING  {finding.need}: {finding.problem}"))
            lacking.append(finding.need)
    if lacking:
        raise StorageError(f"{store.url} cannot hold a lake; it lacks: {'; '.join(lacking)}")
    print(visible(f"{store.url} can hold a lake."))
