"""Forcing recorded experts in a transformers model, and proving that it happened.

Letters: B rows, S positions, T = B x S tokens, L layers, K top-k.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from routelake.errors import InputError
from routelake.lake.shape import ModelShape
from routelake.train.data.batch import Batch, check_batch
from routelake.train.patches import Override, checkpoint_signs, in_backward, never_compiled
from routelake.train.replaying.report import ReplayReport, compare
from routelake.train.replaying.routers import CHECKPOINT_FUNCTIONS, Forcing, Site, find_routers, forcing_for, unwrap

_ACTIVE: set[Site] = set()  # of the models that are inside a block


@contextmanager
def replay(model: nn.Module, batch: Batch) -> Iterator["Replay"]:
    """Inside the block, every forward pass of `model` must be over `batch`, and takes its recorded experts.

    Gate weights come from the model's own router logits, and positions that are not valid route natively.
    The backward pass may follow inside the block or after it.
    """
    state = Replay(model, check_batch(batch))
    with state._active():
        yield state
    state._check_taken()


class Replay:
    """Made by `replay`. It describes the block's last forward pass."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        inner = unwrap(model)
        routers = find_routers(inner)
        _check_shape(routers.shape, batch)
        self._decoder, self._sites = inner.get_submodule(routers.decoder_name), routers.sites
        self._entrances = {model, inner, self._decoder}
        self._batch = batch
        device = next(routers.sites[0].router.parameters(), batch.experts).device
        device = batch.experts.device if device.type in ("cpu", "meta") else device  # the weights may be offloaded
        self._experts = batch.experts.flatten(0, 1).to(device, non_blocking=True)
        self._valid = batch.valid.reshape(-1, 1).to(device, non_blocking=True)
        self._columns = {layer: column for column, layer in enumerate(batch.layers)}
        self._native: dict[int, torch.Tensor] = {}  # by layer that took its routing
        self._altered: dict[int, torch.Tensor] = {}  # by layer, whether its ids changed on the way to the experts
        self._forcing: dict[int, Forcing] = {}  # by layer, from its router's call to its experts'
        self._checked_ids: torch.Tensor | None = None
        # The layers that are now inside a checkpoint whose recomputation comes back to us, and its signs.
        self._bound: dict[int, tuple[bool, object]] = {}
        self._loose = False  # some layer may be inside a checkpoint that does not
        self._loose_now = False  # in the current forward pass: an earlier one may only have had no gradients
        self._open = False

    @property
    def native_experts(self) -> torch.Tensor:
        """[B, S, L, K]: what each of the model's routers would have chosen, given the routing of the layers before."""
        self._check_taken()
        native = [self._native[site.layer.number].to(self._experts.device) for site in self._sites]
        return torch.stack(native, 1).unflatten(0, self._batch.valid.shape)  # type: ignore[no-any-return, no-untyped-call]

    def report(self) -> ReplayReport:
        """How often the model would have chosen otherwise. Only this call waits for the device."""
        layers = [site.layer.number for site in self._sites]
        recorded = self._experts
        if tuple(layers) != self._batch.layers:
            recorded = recorded[:, [self._columns[layer] for layer in layers]]
        return compare(self.native_experts.flatten(0, 1), recorded, self._valid[:, 0], layers)

    @contextmanager
    def _active(self) -> Iterator[None]:
        if _ACTIVE.intersection(self._sites):
            raise InputError("this model is already inside a replay block: give each micro-batch a block of its own")
        with ExitStack() as stack:
            stack.enter_context(self._forced(self._sites))
            for module in self._entrances:
                stack.enter_context(module.register_forward_pre_hook(self._before_forward, with_kwargs=True))
            stack.enter_context(self._decoder.register_forward_hook(self._after_forward))
            stack.callback(setattr, self, "_open", False)
            stack.callback(_ACTIVE.difference_update, self._sites)
            self._open = True
            _ACTIVE.update(self._sites)
            yield

    @contextmanager
    def _forced(self, sites: Iterable[Site]) -> Iterator[None]:
        checkpointed: dict[tuple[nn.Module, str], list[Site]] = defaultdict(list)
        with ExitStack() as stack:
            for site in sites:
                stack.enter_context(Override(site.router, "forward", partial(self._route, site)))
                stack.enter_context(Override(site.layer.experts, "forward", partial(self._dispatch, site)))
                for module, name in product(site.enclosing, CHECKPOINT_FUNCTIONS):
                    if name in vars(module):
                        checkpointed[module, name].append(site)
            for (module, name), inside in checkpointed.items():
                stack.enter_context(Override(module, name, partial(self._checkpoint, inside)))
            yield

    def _checkpoint(
        self, sites: list[Site], checkpoint: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kw: Any
    ) -> Any:
        """The function that autograd keeps for recomputation carries this batch along, so no order binds them."""

        def bound(*args: Any, **kwargs: Any) -> Any:
            numbers = [site.layer.number for site in sites]
            outer = {number: self._bound.pop(number) for number in numbers if number in self._bound}
            self._bound.update(dict.fromkeys(numbers, checkpoint_signs()))
            try:
                with self._forced(sites):
                    return function(*args, **kwargs)
            finally:
                for number in numbers:
                    del self._bound[number]
                self._bound.update(outer)

        return checkpoint(function if self._is_anothers(sites[0].layer.number) else bound, *args, **kw)

    def _route(self, site: Site, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        number = site.layer.number
        if self._is_anothers(number):
            return forward(*args, **kwargs)
        signs = checkpoint_signs()
        if number not in self._bound:
            self._loose_now |= any(signs)
            self._loose |= any(signs)
        elif signs != self._bound[number]:
            raise InputError(f"layer {number} has a checkpoint of its own inside the model's: remove one of the two")
        recorded = self._experts[:, self._columns[number]]
        self._forcing[number] = forcing_for(site.router, recorded, self._valid, self._batch.shape.num_experts)
        with self._forcing[number]:
            return forward(*args, **kwargs)

    def _dispatch(self, site: Site, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """See that the ids that reach the experts are the forced ones."""
        number = site.layer.number
        if self._is_anothers(number):
            return forward(*args, **kwargs)
        forcing, ids = self._forcing.pop(number, None), site.layer.ids(args, kwargs)
        if forcing is not None and forcing.num_rows not in (None, self._experts.shape[0]):
            raise InputError(f"layer {number} routes {forcing.num_rows} tokens, but {self._described()}")
        if forcing is None or forcing.forced is None or forcing.native is None or ids.numel() != forcing.forced.numel():
            raise InputError(
                f"layer {number} did not take its routing: {type(site.router).__name__} chose its experts "
                f"without a top-{self._batch.shape.top_k} over [tokens, {self._batch.shape.num_experts}] scores"
            )
        untouched = ids is forcing.forced and not ids.is_inference() and ids._version == 0
        if not untouched:  # in a recomputation too, for checkpoints that match its operations with the first pass's
            recorded = self._experts[:, self._columns[number]].to(ids.device)
            altered = ((ids.reshape(recorded.shape) != recorded) & self._valid.to(ids.device)).any()
        if not in_backward():
            self._native[number] = forcing.native
            if not untouched:
                self._altered[number] = altered
        return forward(*args, **kwargs)

    def _is_anothers(self, layer: int) -> bool:
        """Whether this call recomputes a forward pass that was not replayed."""
        return layer not in self._bound and not self._loose and in_backward()

    @never_compiled
    def _before_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if in_backward():
            return
        ids = kwargs.get("input_ids", args[0] if args else None)
        given = ids if ids is not None else kwargs.get("inputs_embeds")
        if isinstance(given, torch.Tensor) and given.shape[:2] != self._batch.valid.shape:
            raise InputError(f"the model's input has shape {list(given.shape[:2])}, but {self._described()}")
        if isinstance(ids, torch.Tensor) and not ids.is_floating_point() and ids is not self._checked_ids:
            _check_tokens(ids, self._batch)
        self._checked_ids = None if module is self._decoder else ids
        self._native.clear()
        self._loose_now = False

    @never_compiled
    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        if in_backward():
            return
        self._check_taken()
        hidden = next(iter(output.values() if isinstance(output, Mapping) else output))
        if self._loose_now and isinstance(hidden, torch.Tensor) and hidden.requires_grad:
            hidden.register_hook(self._check_open)  # type: ignore[no-untyped-call]

    def _check_open(self, gradient: torch.Tensor) -> None:
        if not self._open:
            raise InputError(
                "this model is checkpointed by other means than gradient_checkpointing_enable or torch's "
                "checkpoint_wrapper: call backward inside the replay block of its own batch"
            )

    def _check_taken(self) -> None:
        if not self._native:
            raise InputError("no layer took its routing: the model ran no forward pass inside the replay block")
        if idle := [site.layer.number for site in self._sites if site.layer.number not in self._native]:
            raise InputError(f"layer {idle[0]} did not take its routing: its experts never ran")
        altered, self._altered = self._altered, {}
        if altered:
            flags = torch.stack([flag.to(self._experts.device) for flag in altered.values()]).tolist()
            if any(flags):
                number = list(altered)[flags.index(True)]
                raise InputError(f"layer {number} did not take its routing: the ids changed after its router")

    def _described(self) -> str:
        return f"the batch has routing for {list(self._batch.valid.shape)}"


def _check_shape(shape: ModelShape, batch: Batch) -> None:
    recorded = batch.shape
    sizes = {(each.num_layers, each.num_experts, each.top_k) for each in (shape, recorded)}
    if len(sizes) > 1 or not set(shape.moe_layers) <= set(recorded.moe_layers):
        raise InputError(f"the model has {shape}, but the routing was recorded for {recorded}")
    if absent := sorted(set(shape.moe_layers) - set(batch.layers)):
        raise InputError(f"the batch has no routing for the model's layer {absent[0]}: it has {list(batch.layers)}")
    expected = (*batch.valid.shape, len(batch.layers), shape.top_k)
    if batch.experts.shape != expected or batch.input_ids.shape != batch.valid.shape:
        raise InputError(
            f"the batch's tensors do not fit each other: input_ids {list(batch.input_ids.shape)}, "
            f"valid {list(batch.valid.shape)}, experts {list(batch.experts.shape)}"
        )


def _check_tokens(ids: torch.Tensor, batch: Batch) -> None:
    """It waits for the device, unless the ids are the batch's own tensor."""
    if ids is batch.input_ids:
        return
    recorded = batch.input_ids.to(ids.device)
    differs = (ids != recorded) & (recorded >= 0) & ~batch.padding_mask.to(ids.device)
    if differs.any():
        row, column = differs.nonzero()[0].tolist()
        request = row
        if batch.cu_seqlens is not None:
            num_ranks = int(batch.cu_seqlens[-1]) // ids.shape[1]
            request = int((batch.cu_seqlens[1:] <= column * num_ranks).sum())
        raise InputError(
            f"request {batch.request_ids[request]!r}, position {int(batch.position_ids[row, column])}: the model was "
            f"given token {int(ids[row, column])}, but the routing was recorded for {int(recorded[row, column])}"
        )
