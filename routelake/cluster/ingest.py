"""Ingesting files, with a task for each stretch of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from routelake.cluster.tasks import cut, num_cpus, on_ray
from routelake.ingest.files.listing import Item
from routelake.ingest.files.store_files import Options, Report, ingest_items
from routelake.lake.run import Run


def ingest(run: Run, items: Sequence[Item], options: Options) -> Iterator[tuple[int, Report]]:
    """The bytes and the report of each part. Every node must see the files at the same paths."""
    items = [replace(item, path=item.path.absolute()) for item in items]
    sizes = [item.size for item in items]
    # Each task reads the run's catalog to skip repeats, so there are few of them.
    parts = cut(sizes, sum(sizes) // (2 * num_cpus()))
    reports = on_ray(partial(ingest_items, run, options=options), [items[part] for part in parts])
    return zip((sum(sizes[part]) for part in parts), reports, strict=True)
