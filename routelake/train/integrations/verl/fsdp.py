"""Replay in verl's FSDP engine: routing laid out as each micro-batch's tokens are."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from routelake.errors import InputError
from routelake.lake.routing import Routing
from routelake.lake.shape import ModelShape
from routelake.models.layers import unwrap
from routelake.models.patches import Wrapper, wrapped
from routelake.train import measure, replay
from routelake.train.data.batch import Batch
from routelake.train.data.collation import collate
from routelake.train.data.resizing import blank, resized
from routelake.train.integrations.job.metrics import Tally
from routelake.train.integrations.verl import internals
from routelake.train.replaying.sites import find_sites

_ROW = "routelake_row"  # verl shuffles and splits a batch, and this column goes along


class FsdpReplay:
    def __init__(self, engine: Any, shape: ModelShape, replays: bool) -> None:
        internals.check("fsdp")
        if (found := find_sites(unwrap(engine.module)).shape) != shape:
            raise InputError(f"the policy has {found}, but the run is for {shape}")
        self._engine, self._replays = engine, replays
        mesh = engine.ulysses_device_mesh
        self._sequence_parallel = (0, 1) if mesh is None else (mesh["sp"].get_local_rank(), mesh["sp"].size())

    def skip(self, data: Any) -> None:
        pass

    @contextmanager
    def over(self, data: Any, routings: list[Routing], tally: Tally | None) -> Iterator[None]:
        if tally is None and not self._replays:
            yield
            return
        data[_ROW] = torch.arange(len(routings))
        # A block lasts until the next begins, so it holds its backward pass. Activation offloading needs that.
        block = ExitStack()

        def prepare(original: Wrapper, micro_batch: Any) -> Any:
            block.close()
            inputs, layout = original(micro_batch)
            rows = [routings[row] for row in micro_batch[_ROW].tolist()]
            batch = lay_out(rows, layout.get("pad_size"), *self._sequence_parallel)
            block.enter_context(self._block(batch.to(inputs["input_ids"].device), tally))
            return inputs, layout

        def run(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
            with block:
                return original(*args, **kwargs)

        with (
            wrapped(self._engine, "prepare_model_inputs", prepare),
            wrapped(self._engine, "forward_backward_batch", run),
        ):
            yield

    @contextmanager
    def _block(self, batch: Batch, tally: Tally | None) -> Iterator[None]:
        with (replay if self._replays else measure)(self._engine.module, batch) as block:
            yield
        if tally is not None:
            tally.add_routing(replace(batch, lengths=()), block.report(), self._replays)


def lay_out(routings: list[Routing], pad_size: int | None, rank: int = 0, size: int = 1) -> Batch:
    """Padded on the right if there is no `pad_size`. Else one row with that padding at its end, or a rank's part of it.

    It has no boundaries, so replay leaves verl's inputs as they are. Its `padding_mask` is set on every token that
    predicts nothing, since a part of a row cannot tell where its sequences end.
    """
    if pad_size:
        routings = [*routings, resized(blank("padding", routings[0].shape), pad_size)]
    batch = collate(routings, layout="right" if pad_size is None else "packed")
    idle = batch.padding_mask | (batch.input_ids < 0)
    idle = idle | idle.roll(-1) | (batch.position_ids.roll(-1) == 0)
    batch = replace(batch, cu_seqlens=None, padding_mask=idle)
    return batch if size == 1 else batch._map(lambda tensor: tensor.chunk(size, 1)[rank])
