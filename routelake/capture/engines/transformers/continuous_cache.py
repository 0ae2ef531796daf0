"""The paged cache of transformers' continuous batching, whose insides differ between releases 5.17 and 5.27."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from routelake.errors import InputError
from routelake.models.patches import wrap

_FULL = "full_attention"


@dataclass(frozen=True)
class PagedCache:
    """One full-attention group of layers. A sliding group reuses its KV slots while a request is still running."""

    allocator: Any  # its `block_table` maps request ids to blocks
    page_size: int
    num_blocks: int
    num_host_blocks: int
    host_blocks: Callable[[str], list[int]]  # of a request that is swapped out
    mark_complete: str  # the cache's method that registers full blocks for sharing


def watch_cache(
    processor: Any,
    model_name: str,
    allocated: Callable[[list[int]], None],
    copied: Callable[[list[int], list[int]], None],
) -> PagedCache:
    """Describe the processor's cache, and report its allocations and copies from now on."""
    watch = _watch_sectors if hasattr(processor.cache, "cache_allocators") else _watch_groups
    cache = watch(processor.cache, processor.offloading_manager, allocated, copied)
    if cache is None:
        raise InputError(
            f"cannot capture the routing of {model_name} under continuous batching: it has no full-attention layer, "
            "so its KV slots are reused within a request; use record_generate"
        )
    return cache


def _watch_sectors(cache: Any, swap: Any, allocated: Any, copied: Any) -> PagedCache | None:
    """Each kind of attention numbers its own blocks, cut from shared sectors."""
    allocator = cache.cache_allocators.get(_FULL)
    if allocator is None:
        return None

    def get_free_blocks(original: Any, index: int, num_blocks: int) -> Any:
        blocks = original(index, num_blocks)
        if index == allocator.index:
            allocated(blocks)
        return blocks

    wrap(cache.pool, "get_free_blocks", get_free_blocks)
    wrap(allocator, "copy_blocks", _reporting(copied))
    return PagedCache(
        allocator,
        allocator.tokens_per_page,
        (cache.pool.num_sectors + cache.pool.num_reserved_sectors) * allocator.blocks_per_sector,
        swap._num_cpu_sectors * allocator.blocks_per_sector,
        lambda request_id: swap._request_id_to_cpu_blocks[request_id].get(_FULL, []),
        "mark_complete_blocks",
    )


def _watch_groups(cache: Any, swap: Any, allocated: Any, copied: Any) -> PagedCache | None:
    """All groups of layers draw on one pool of blocks."""
    if not hasattr(cache, "group_cache_managers"):
        raise InputError("this release of transformers is not supported: its paged cache has an unknown layout")
    groups = cache.group_cache_managers
    index = next((index for index, group in enumerate(groups) if not hasattr(group, "sliding_window")), None)
    if index is None:
        return None

    def get_free_blocks(original: Any, *args: Any, **kwargs: Any) -> Any:
        blocks = original(*args, **kwargs)
        allocated(blocks or [])
        return blocks

    def host_blocks(request_id: str) -> Any:
        counts = swap._request_id_to_group_block_counts[request_id]
        return swap._request_id_to_cpu_blocks[request_id][sum(counts[:index]) : sum(counts[: index + 1])]

    wrap(cache._block_manager, "get_free_blocks", get_free_blocks)
    wrap(cache, "copy_cache", _reporting(copied))
    # Where a whole prompt is cached, this release computes its last token again into the shared block, over another
    # request's row. Like later releases, we keep that token out of the search.
    wrap(cache, "search_prefix_match", lambda original, request_id, prompt: original(request_id, prompt[:-1]))
    mark_complete = "mark_shareable_blocks_as_complete"
    return PagedCache(
        groups[index], cache.block_size, cache.num_blocks, swap._num_cpu_blocks, host_blocks, mark_complete
    )


def _reporting(copied: Callable[[list[int], list[int]], None]) -> Callable[..., None]:
    def copy(original: Any, sources: list[int], targets: list[int]) -> None:
        original(sources, targets)
        copied(sources, targets)

    return copy
