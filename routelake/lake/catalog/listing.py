"""The one listing that shows how far a run has come."""

from dataclasses import dataclass

from routelake.errors import NotFoundError
from routelake.lake.format import keys
from routelake.lake.format.keys import RunKeys
from routelake.lake.store import Store


@dataclass(frozen=True)
class Listing:
    """What lies at the top of a run's commits."""

    heads: list[int]  # the numbers of the checkpoints, in order
    attempts: list[int]  # those that have a file, in order
    writers: list[str]  # those that have a folder
    markers: dict[str, int]  # by writer, the number that none of its commits is above. Not every writer has one.
    upgraded: bool  # an upgrade from version 1 has at least begun
    deleted: bool

    @classmethod
    def read(cls, store: Store, run_keys: RunKeys) -> "Listing":
        return cls.of(store.list_names(run_keys.area("commits"), run_keys.uid), run_keys)

    @classmethod
    def of(cls, names: list[str], run_keys: RunKeys) -> "Listing":
        """From names in order, among which may be those of deleted runs of the same name."""
        names = [name for name in names if name.startswith(run_keys.uid)]
        highest = dict(filter(None, map(keys.parse_marker, names)))
        return cls(
            heads=list(filter(None, map(keys.parse_checkpoint, names))),
            attempts=list(filter(None, map(keys.parse_attempt, names))),
            writers=list(filter(keys.is_writer, names)),
            markers={writer: sequence for writer, sequence in highest.items() if sequence != keys.ANY_SEQUENCE},
            upgraded=run_keys.upgrader in names,
            deleted=run_keys.tombstone_name in names,
        )

    def unless_deleted(self, name: str) -> "Listing":
        if self.deleted:
            raise NotFoundError(f"run {name!r} was deleted")
        return self
