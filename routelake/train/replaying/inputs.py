"""Making a model see each sequence of a batch as the engine saw it: alone, and with its images' positions.

Letters: T tokens in a packed row, B sequences, S positions in the longest.
"""

import logging
from collections.abc import Callable, MutableMapping
from functools import cache
from typing import Any

import torch

from routelake.errors import InputError
from routelake.train.data.batch import BOUNDARIES, Batch
from routelake.train.replaying.sites import Sites

logger = logging.getLogger("routelake.train")

_MEDIA = ("pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw", "mm_encoder_outputs")


class Rows:
    """A packed row's sequences, each in a row of its own and padded on the right. No causal model can mix those."""

    def __init__(self, widths: list[int]) -> None:
        self.shape = (len(widths), max(widths))
        self._places = (torch.arange(max(widths)) < torch.tensor(widths)[:, None]).flatten().nonzero()[:, 0]

    def spread(self, packed: torch.Tensor, dim: int = 0) -> torch.Tensor:
        """From [1, T] to [B, S], at `dim` and the dimension after it. Padding is 0."""
        packed = packed.squeeze(dim)
        rows = packed.new_zeros(*packed.shape[:dim], self.shape[0] * self.shape[1], *packed.shape[dim + 1 :])
        rows = rows.index_copy(dim, self._places.to(packed.device), packed)
        return rows.view(*packed.shape[:dim], *self.shape, *packed.shape[dim + 1 :])

    def pack(self, rows: torch.Tensor) -> torch.Tensor:
        """From [B, S, ...] to [1, T, ...]."""
        return rows.flatten(0, 1)[None, self._places.to(rows.device)]


class Inputs:
    """Fits the keywords of a forward pass over `batch` to the model."""

    def __init__(self, batch: Batch, sites: Sites, places_images: bool) -> None:
        """A model that `places_images` gives their tokens positions in three dimensions, unless it is given others."""
        self._batch, self._sites, self._places_images = batch, sites, places_images
        self._widths = [] if batch.cu_seqlens is None else batch.cu_seqlens.diff().tolist()
        # Under context parallelism a rank holds slices, and it is the trainer's own attention that joins them.
        self.packed = len(self._widths) > 1 and sum(self._widths) == batch.valid.shape[1]
        self.rows: Rows | None = None  # once the model has been given rows in place of the packed one

    def may_change(self) -> bool:
        return self.packed or self._places_images

    def fit(self, given: dict[str, Any]) -> dict[str, Any]:
        positions, media = given.get("position_ids"), any(given.get(name) is not None for name in _MEDIA)
        flat = positions is None or positions.dim() == 2
        own_positions = media and self._places_images and flat
        if own_positions:
            self._check_placeable(given)
        if self.packed:
            given = self._keep_apart(given, media and flat)
        elif own_positions and given.get("attention_mask") is None:
            given = given | {"attention_mask": (~self._batch.padding_mask).long().to(given["input_ids"].device)}
        return given | {"position_ids": None} if own_positions else given

    def restore(self, output: Any) -> Any:
        """The text decoder's output, packed again."""
        if self.rows is None:
            return output
        if not isinstance(output, MutableMapping):
            return (self.rows.pack(output[0]), *output[1:])
        output["last_hidden_state"] = self.rows.pack(output["last_hidden_state"])
        if output.get("hidden_states"):
            output["hidden_states"] = tuple(map(self.rows.pack, output["hidden_states"]))
        return output

    def run_apart(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a recurrent module on one sequence after another, which needs no kernel that knows of boundaries."""
        hidden = args[0] if args else kwargs.pop("hidden_states")
        if hidden.shape[:2] != self._batch.valid.shape:
            return forward(hidden, *args[1:], **kwargs)
        kwargs = {name: value for name, value in kwargs.items() if name not in BOUNDARIES}
        outputs = [forward(part, *args[1:], **kwargs) for part in hidden.split(self._widths, 1)]
        if isinstance(outputs[0], tuple):
            return (torch.cat([output[0] for output in outputs], 1), *outputs[0][1:])
        return torch.cat(outputs, 1)

    def _keep_apart(self, given: dict[str, Any], media: bool) -> dict[str, Any]:
        batch, sites = self._batch, self._sites
        if sites.family == "doge":
            raise InputError("Doge's routers mix the tokens of a batch, so packed sequences cannot be kept apart")
        device = next(value.device for value in given.values() if isinstance(value, torch.Tensor))
        # transformers sees the sequences in the position ids, but only without a cache and without a padding mask.
        given = given | {"use_cache": False}
        if given.get("position_ids") is None:
            given["position_ids"] = batch.position_ids.to(device)
        if sites.packs and not media and self.rows is None:
            if getattr(given.get("attention_mask"), "ndim", None) == 2:
                given["attention_mask"] = None
            return given if given.get("cu_seq_lens_q") is not None else given | batch._boundaries(device)
        _warn_of_padding(sites.family, media)
        self.rows = rows = Rows(self._widths)
        given = {name: value for name, value in given.items() if name not in BOUNDARIES}
        for name, value in given.items():
            if isinstance(value, torch.Tensor) and name.endswith(("_ids", "_embeds", "_inputs")):
                given[name] = rows.spread(value, value.dim() - 2 if name == "position_ids" else 0)
        return given | {"attention_mask": rows.spread(~batch.padding_mask).long().to(device)}

    def _check_placeable(self, given: dict[str, Any]) -> None:
        batch = self._batch
        counts = torch.cat([torch.arange(length) for length in batch.lengths])
        if given.get("input_ids") is None or not torch.equal(batch.position_ids[~batch.padding_mask].cpu(), counts):
            raise InputError(
                "this model gives images positions in three dimensions, and can work them out only from the input_ids "
                "of whole sequences: pass position_ids of your own"
            )


@cache
def _warn_of_padding(family: str, media: bool) -> None:
    logger.warning(
        "%s cannot keep packed sequences apart%s, so replay runs them as padded rows. The results are right, "
        "but packing saves no time or memory.",
        family,
        " beside images" if media else "",
    )
