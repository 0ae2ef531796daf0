"""A lake: the runs under one folder or URL."""

import logging
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Literal

from routelake import validation
from routelake.errors import InputError, NotFoundError, RouteLakeError, StorageError
from routelake.lake.catalog.each_run import each_run
from routelake.lake.catalog.manifests import create_manifest, read_manifest, read_manifest_and_names, run_folders
from routelake.lake.format import keys
from routelake.lake.format.manifest import Manifest
from routelake.lake.run import Run
from routelake.lake.shape import ModelShape
from routelake.lake.store import open_store
from routelake.lake.upkeep import hot_removal
from routelake.lake.upkeep.delete import delete_run
from routelake.lake.upkeep.gc import GcReport, collect

logger = logging.getLogger("routelake")


class Lake:
    """`url` is a folder, s3://bucket/prefix, or any fsspec URL. The store is first touched when a run is.

    `hot_tier` is the address of a cache in front of it. The default is ROUTELAKE_HOT_TIER, and "" is none.
    """

    def __init__(self, url: str | os.PathLike[str], *, hot_tier: str | None = None) -> None:
        self._store = open_store(url, hot_tier)

    def __repr__(self) -> str:
        return f"Lake({self.url!r})"

    @property
    def url(self) -> str:
        return self._store.url

    def create_run(
        self,
        name: str,
        shape: ModelShape,
        *,
        partitioning: Literal["bucket", "request"] | None = None,
        buckets: int | None = None,
        keep_order: bool | None = None,
        ranked: bool | None = None,
        rollup_labels: Iterable[str] | None = None,
        model: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        share_prefixes: bool | None = None,
    ) -> Run:
        """Create a run, or open it if it exists with this shape and the options that are given.

        A new run has partitioning="bucket", buckets=4, keep_order=True, ranked=False and no rollup labels.
        `share_prefixes=True` only saves space, so a run that exists without it, or in format version 1, opens as it is.
        """
        options: dict[str, Any] = {
            "partitioning": partitioning,
            "buckets": buckets,
            "keep_order": keep_order,
            "ranked": ranked,
            "rollup_labels": rollup_labels,
            "model": model,
            "share_prefixes": share_prefixes,
        }
        given = {option: value for option, value in options.items() if value is not None}
        wanted = Manifest(name, shape, metadata=metadata or {}, **given)
        stored = read_manifest(self._store, wanted.keys.folder) or create_manifest(self._store, wanted)
        if stored is None:
            raise StorageError(f"run {name!r} was gone from {self.url} as soon as it was created")
        if stored.name != name:
            raise InputError(f"this store cannot tell run {name!r} from the existing run {stored.name!r}")
        if stored.shape != shape:
            raise InputError(f"run {name!r} exists with another shape: it has {stored.shape}, not {shape}")
        for option in given:
            if option == "share_prefixes" and share_prefixes:
                continue
            if getattr(stored, option) != getattr(wanted, option):
                raise InputError(
                    f"run {name!r} exists with {option}={getattr(stored, option)!r}, not {getattr(wanted, option)!r}"
                )
        return Run(self._store, stored)

    def run(self, name: str, *, attempt: int | None = None) -> Run:
        """With `attempt`, the run as that attempt left it, for reading."""
        manifest, names = read_manifest_and_names(self._store, keys.run_folder(validation.text("a run's name", name)))
        if manifest is None or manifest.name != name:
            raise NotFoundError(f"there is no run {name!r} in {self.url}")
        run = Run(self._store, manifest)
        run._catalog.expect(names)
        return run if attempt is None else run._as_of(attempt)

    def runs(self) -> list[Run]:
        """All runs, by name. One whose manifest is damaged or of a newer format is left out, with a warning."""
        return each_run(self._store, partial(Run, self._store)).warned()

    def delete_run(self, name: str) -> None:
        """Remove a run at once. Its name is free again, and `gc` frees its space."""
        delete_run(self._store, self.run(name)._manifest)

    def clear_hot_tier(self, run: str | None = None) -> None:
        """Empty the hot tier of one run's requests, or of this lake's. The lake keeps them all."""
        hot_removal.clear(self._store, "" if run is None else self.run(run)._manifest.uid)

    def gc(self, run: str | None = None, *, grace: float = 3600, dry_run: bool = False) -> GcReport:
        """Remove the files that nothing has referred to for `grace` seconds, in one run or in all.

        A run that fails does not stop the others: its error is raised at the end.
        """
        report, failures = self._gc(run, grace, dry_run)
        for name, error in list(failures.items())[1:]:
            logger.warning("gc failed in run %r too: %s", name, error)
        if failures:
            raise next(iter(failures.values()))
        return report

    def _gc(self, run: str | None, grace: float, dry_run: bool) -> tuple[GcReport, dict[str, RouteLakeError]]:
        folders = run_folders(self._store)
        if run is not None:
            folder = keys.run_folder(validation.text("a run's name", run))
            if folder not in folders:
                raise NotFoundError(f"there is no run {run!r} in {self.url}")
            folders = [folder]
        return collect(self._store, folders, validation.seconds("grace", grace), dry_run)
