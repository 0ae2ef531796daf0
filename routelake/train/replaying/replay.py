"""Forcing recorded experts in a transformers model, and proving that it happened.

Letters: B rows, S positions, T = B x S tokens, L layers, K top-k.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from routelake.errors import InputError
from routelake.models.layers import Branch, unwrap
from routelake.models.patches import Patch, Wrapper, wrapped_all
from routelake.train.data.batch import Batch, check_batch
from routelake.train.replaying.checks import check_input, check_shape, described
from routelake.train.replaying.forcing import Forcing, forcing_for
from routelake.train.replaying.inputs import Inputs
from routelake.train.replaying.report import ReplayReport, compare
from routelake.train.replaying.sites import Site, find_sites
from routelake.train.torch_internals import checkpoint_signs, in_backward, never_compiled

# Where transformers' layers and torch's CheckpointWrapper keep the function that checkpoints them.
_CHECKPOINT_FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")

# Up to this many ids are widened at once. That saves two launches a layer, which only so small a batch can feel.
_WIDE_IDS = 2**22

_ACTIVE: set[nn.Module] = set()  # the decoders that are inside a block

# One role for all, because a recomputation for one batch may come inside another batch's block.
_patched = partial(wrapped_all, role="replay", traceable=False)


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
        found = find_sites(inner)
        check_shape(found.shape, batch)
        self._model, self._batch, self._layers = model, batch, found.shape.moe_layers
        self._entrances = [inner.get_submodule(name) for name in found.entrances]  # the last is the decoder
        self._inputs = Inputs(batch, found, any(hasattr(each, "get_rope_index") for each in self._entrances))
        self._sites = [site for site in found.sites if site.moe or self._inputs.packed]
        device = next(found.sites[0].enclosing[-1].parameters(), batch.experts).device
        device = batch.experts.device if device.type in ("cpu", "meta") else device  # the weights may be offloaded
        self._recorded = batch.experts.to(device, non_blocking=True), batch.valid.to(device, non_blocking=True)
        self._lay_out(*self._recorded)
        self._native: dict[int, torch.Tensor] = {}  # by layer that took its routing
        self._altered: list[tuple[int, torch.Tensor]] = []  # whether a layer's ids changed on the way to the experts
        self._forcing: dict[Branch, Forcing] = {}  # from a router's call to its experts'
        self._is_image: dict[int, torch.Tensor | None] = {}  # [T], by layer that has experts for images
        # How far the current forward pass has come: its tokens are checked, and its keywords fitted.
        self._checked = self._fitted = False
        # The layers that are now inside a checkpoint whose recomputation comes back to us, and its signs.
        self._bound: dict[int, tuple[bool, object]] = {}
        self._loose = False  # some layer may be inside a checkpoint that does not
        self._loose_now = False  # in the current forward pass: an earlier one may only have had no gradients
        self._open = False

    @property
    def native_experts(self) -> torch.Tensor:
        """[B, S, L, K]: what each of the model's routers would have chosen, given the routing of the layers before."""
        self._check_taken()
        rows = self._inputs.rows
        native = torch.stack([self._native[layer].to(self._valid.device) for layer in self._layers], 1)
        native = native.to(self._batch.experts.dtype)
        native = native.view(*(rows.shape if rows else self._batch.valid.shape), *native.shape[1:])
        return rows.pack(native) if rows else native

    def report(self) -> ReplayReport:
        """How often the model would have chosen otherwise. Only this call waits for the device."""
        recorded, valid = (each.flatten(0, 1) for each in self._recorded)
        if self._layers != self._batch.layers:
            recorded = recorded[:, [self._batch.layers.index(layer) for layer in self._layers]]
        return compare(self.native_experts.flatten(0, 1), recorded, valid, self._layers)

    def _lay_out(self, experts: torch.Tensor, valid: torch.Tensor) -> None:
        """As the routers see the tokens: [T, K] by layer, and [T, 1]."""
        experts = experts.flatten(0, 1)
        if experts.numel() <= _WIDE_IDS:
            experts = experts.long()
        self._experts, self._valid = dict(zip(self._batch.layers, experts.unbind(1), strict=True)), valid.reshape(-1, 1)

    @contextmanager
    def _active(self) -> Iterator[None]:
        decoder = self._entrances[-1]
        if decoder in _ACTIVE:
            raise InputError("this model is already inside a replay block: give each micro-batch a block of its own")
        entrances = [(each, "forward", partial(self._forward, each)) for each in {self._model, *self._entrances}]
        with self._forced(self._sites), _patched(entrances):
            self._open = True
            _ACTIVE.add(decoder)
            try:
                yield
            finally:
                self._open = False
                _ACTIVE.discard(decoder)

    # The model's forward pass

    def _forward(self, module: nn.Module, forward: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        """The caller may enter at the wrapper, the model or its decoder. The first of them to be called prepares."""
        outer = self._checked, self._fitted
        try:
            args, kwargs = self._before_forward(module, forward, args, kwargs)
            output = forward(*args, **kwargs)
            return self._after_decoder(output) if module is self._entrances[-1] else output
        finally:
            self._checked, self._fitted = outer

    @never_compiled
    def _before_forward(
        self, module: nn.Module, forward: Wrapper, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if not self._checked and not in_backward():
            ids, embeddings = kwargs.get("input_ids", args[0] if args else None), kwargs.get("inputs_embeds")
            check_input(ids, embeddings, self._batch)
            self._checked = isinstance(ids, torch.Tensor) or module in self._entrances
            self._native.clear()
            self._loose_now = False
        if not self._fitted and module in self._entrances and self._inputs.may_change():
            self._fitted = True
            names = inspect.signature(forward).parameters if args else ()
            args, kwargs = (), self._inputs.fit(dict(zip(names, args, strict=False)) | kwargs)
            if rows := self._inputs.rows:
                self._lay_out(*map(rows.spread, self._recorded))
        return args, kwargs

    @never_compiled
    def _after_decoder(self, output: Any) -> Any:
        if not in_backward():
            self._check_taken()
            hidden = next(iter(output.values() if isinstance(output, Mapping) else output))
            if self._loose_now and isinstance(hidden, torch.Tensor) and hidden.requires_grad:
                hidden.register_hook(self._check_open)  # type: ignore[no-untyped-call]
        return self._inputs.restore(output)

    # Its layers, in the forward pass and when a checkpoint recomputes them

    def _forced(self, sites: Iterable[Site]) -> wrapped_all:
        checkpointed: dict[tuple[nn.Module, str], list[Site]] = defaultdict(list)
        patches: list[Patch] = []
        step, route, dispatch = self._step, self._route, self._dispatch
        for site in sites:
            number, moe = site.number, site.moe
            for module in site.recurrent if self._inputs.packed else ():
                patches.append((module, "forward", partial(step, number, self._run_apart)))
            if moe and len(moe.branches) > 1:
                patches.append((moe.block, "forward", partial(step, number, self._split)))
            for branch in moe.branches if moe else ():
                for router in branch.routers:
                    patches.append((router, branch.method, partial(step, number, partial(route, branch, router))))
                if branch.experts is not None:
                    patches.append((branch.experts, "forward", partial(step, number, partial(dispatch, branch))))
            for module in site.enclosing:
                for name in _CHECKPOINT_FUNCTIONS:
                    if name in module.__dict__:
                        checkpointed[module, name].append(site)
        patches += [(*place, partial(self._checkpoint, inside)) for place, inside in checkpointed.items()]
        return _patched(patches)

    @never_compiled
    def _checkpoint(self, sites: list[Site], checkpoint: Wrapper, function: Wrapper, /, *args: Any, **kw: Any) -> Any:
        """The function that autograd keeps for recomputation carries this batch along, so no order binds them."""

        def bound(*args: Any, **kwargs: Any) -> Any:
            numbers = [site.number for site in sites]
            outer = {number: self._bound.pop(number) for number in numbers if number in self._bound}
            self._bound.update(dict.fromkeys(numbers, checkpoint_signs()))
            try:
                with self._forced(sites):
                    return function(*args, **kwargs)
            finally:
                for number in numbers:
                    del self._bound[number]
                self._bound.update(outer)

        return checkpoint(function if self._is_anothers(sites[0].number) else bound, *args, **kw)

    @never_compiled
    def _step(self, number: int, step: Wrapper, forward: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs) if self._is_anothers(number) else step(number, forward, *args, **kwargs)

    def _note_checkpoints(self, number: int) -> None:
        signs = checkpoint_signs()
        if number not in self._bound:
            if any(signs):
                self._loose_now = self._loose = True
        elif signs != self._bound[number]:
            raise InputError(f"layer {number} has a checkpoint of its own inside the model's: remove one of the two")

    def _run_apart(self, number: int, forward: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        self._note_checkpoints(number)
        return self._inputs.run_apart(forward, *args, **kwargs)

    def _split(self, number: int, forward: Wrapper, hidden: torch.Tensor, moe_mm_token_type_ids: Any = None) -> Any:
        self._is_image[number] = None if moe_mm_token_type_ids is None else moe_mm_token_type_ids.flatten().bool()
        return forward(hidden, moe_mm_token_type_ids)

    def _tokens_of(self, number: int, branch: Branch) -> torch.Tensor | None:
        """Which tokens go to this branch, unless all do."""
        is_image = self._is_image.get(number)
        return None if is_image is None else (is_image == branch.for_images).to(self._valid.device)

    def _route(self, branch: Branch, router: nn.Module, number: int, forward: Wrapper, /, *args: Any, **kw: Any) -> Any:
        self._note_checkpoints(number)
        recorded, valid = self._experts[number], self._valid
        if self._is_image and (tokens := self._tokens_of(number, branch)) is not None:
            recorded, valid = recorded[tokens], valid[tokens]
        self._forcing[branch] = forcing = forcing_for(router, recorded, valid, self._batch.shape.num_experts)
        output = forcing.run(forward, args, kw)
        if branch.experts is None:
            self._take(number, branch, forcing.forced)
        return output

    def _dispatch(self, branch: Branch, number: int, forward: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        self._take(number, branch, branch.ids(args, kwargs))
        return forward(*args, **kwargs)

    def _take(self, number: int, branch: Branch, ids: Any) -> None:
        """See that the ids that the layer goes on with are the forced ones."""
        forcing = self._forcing.pop(branch, None)
        if forcing is not None and forcing.num_rows not in (None, forcing.size[0]):
            raise InputError(f"layer {number} routes {forcing.num_rows} tokens, but {described(self._batch)}")
        forced = None if forcing is None else forcing.forced
        if (
            not forcing
            or forced is None
            or forcing.native is None
            or (ids is not forced and ids.numel() != forced.numel())
        ):
            raise InputError(
                f"layer {number} did not take its routing: {type(branch.routers[0]).__name__} chose its experts "
                f"without a top-{self._batch.shape.top_k} over [tokens, {self._batch.shape.num_experts}] scores"
            )
        untouched = ids is forced and not forced.is_inference() and forced._version == 0
        if not untouched:  # in a recomputation too, for checkpoints that match its operations with the first pass's
            differs = ids.reshape(forcing.recorded.shape) != forcing.recorded.to(ids.device)
            altered = (differs & forcing.valid.to(ids.device)).any()
        if in_backward():
            return
        if not untouched:
            self._altered.append((number, altered))
        if (tokens := self._tokens_of(number, branch)) is None:
            self._native[number] = forcing.native
        else:
            whole = self._native.setdefault(number, torch.empty_like(self._experts[number]))
            whole[tokens] = forcing.native.to(whole.device)

    def _is_anothers(self, layer: int) -> bool:
        """Whether this call recomputes a forward pass that was not replayed."""
        return layer not in self._bound and not self._loose and in_backward()

    def _check_open(self, gradient: torch.Tensor) -> None:
        if not self._open:
            raise InputError(
                "this model is checkpointed by other means than gradient_checkpointing_enable or torch's "
                "checkpoint_wrapper: call backward inside the replay block of its own batch"
            )

    def _check_taken(self) -> None:
        if not self._native:
            raise InputError("no layer took its routing: the model ran no forward pass inside the replay block")
        if idle := [layer for layer in self._layers if layer not in self._native]:
            raise InputError(f"layer {idle[0]} did not take its routing: its experts never ran")
        altered, self._altered = self._altered, []
        if altered:
            flags = torch.stack([flag.to(self._valid.device) for _, flag in altered]).tolist()
            if any(flags):
                number, _ = altered[flags.index(True)]
                raise InputError(f"layer {number} did not take its routing: the ids changed after its router")
