"""Where a transformers model chooses its experts, and where the choice can be seen."""

import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from routelake.errors import InputError
from routelake.models.families import EXPERT_COUNTS, TOP_KS, looped_layers

_WRAPPED = ("module", "_fsdp_wrapped_module", "_orig_mod")
_IDS_PARAMETER = re.compile(r"index|indices|_idx|_ids|selected_experts")
_ROUTER_CLASS = re.compile("Router|Gate$|Gating$")
_ROUTING_METHOD = "route_tokens_to_experts"  # of a block whose router only scores


@dataclass(frozen=True, eq=False)
class Branch:
    """A set of experts, and what chooses among them."""

    block: nn.Module  # holds both
    routers: tuple[nn.Module, ...]  # more than one where an adapter keeps a copy
    method: str  # of a router: the one that takes the top-k
    # The module that is called with the router's own ids. Without one, the ids exist only inside the router.
    experts: nn.Module | None
    ids_argument: tuple[int, str]  # their place and their name in that call
    for_images: bool

    def ids(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The expert ids among the arguments of a call to `experts`."""
        place, name = self.ids_argument
        return args[place] if len(args) > place else kwargs.get(name)


@dataclass(frozen=True, eq=False)
class MoeLayer:
    number: int  # among all the decoder's layers, dense ones included
    # With two branches (ERNIE-VL), the block's second argument says which tokens are an image's.
    block: nn.Module
    branches: tuple[Branch, ...]
    num_experts: int  # that the router chooses among
    top_k: int
    hashed: bool  # its experts are looked up by token id, so it makes no choice

    @property
    def experts(self) -> nn.Module | None:
        return self.branches[0].experts


def unwrap(model: Any) -> Any:
    """The transformers model inside DDP, FSDP, torch.compile or PEFT."""
    if hasattr(type(model), "get_base_model"):
        return unwrap(model.get_base_model())
    for name in _WRAPPED if isinstance(model, nn.Module) else ():
        if name in model._modules:
            return unwrap(model._modules[name])
    return model


def decoder_layers(model: Any) -> nn.ModuleList:
    if not isinstance(model, nn.Module) or not hasattr(model, "get_decoder") or not hasattr(model, "config"):
        raise refusal(model, "it is not a transformers model")
    if getattr(model.config, "is_encoder_decoder", False):
        raise refusal(model, "it is an encoder-decoder")
    decoder = model.get_decoder()  # type: ignore[operator]
    decoder = getattr(decoder, "model", decoder)  # Llama 4 names itself as its decoder
    stacks = [child for child in decoder.children() if isinstance(child, nn.ModuleList)]
    if not stacks:
        raise refusal(model, "its decoder has no list of layers")
    return max(stacks, key=len)


def moe_layers(model: nn.Module, *, hashed: bool = False) -> list[MoeLayer]:
    """The text decoder's layers that choose experts, and with `hashed` also those that look them up."""
    inner = unwrap(model)
    stack = decoder_layers(inner)
    config = inner.config.get_text_config()
    try:
        if problem := looped_layers(vars(config), len(stack)):
            raise InputError(problem)
        found = [moe for number, layer in enumerate(stack) if (moe := _describe(number, layer, config))]
    except InputError as error:
        raise refusal(inner, str(error)) from None
    if not (found := [layer for layer in found if hashed or not layer.hashed]):
        raise refusal(inner, "no layer has a router that chooses experts, so it is dense or routes in a way of its own")
    return found


def refusal(model: object, why: str) -> InputError:
    return InputError(f"cannot capture the routing of {type(model).__name__}: {why}")


def _describe(number: int, layer: nn.Module, config: Any) -> MoeLayer | None:
    blocks = list(_blocks(layer))
    if not blocks:
        return None
    outer = next((each for each in layer.modules() if "vision_moe" in each._modules), blocks[0])
    images = set(outer.get_submodule("vision_moe").modules()) if outer is not blocks[0] else set()
    if len(blocks) != 1 + bool(images):
        raise InputError(f"layer {number} has {len(blocks)} sets of experts")

    block = blocks[0]
    routers, _ = _routers(block)
    declared = _first_integer([config], EXPERT_COUNTS)
    held = _first_integer(_within_experts(block), EXPERT_COUNTS)
    if held and declared and held < declared:
        raise InputError(f"expert parallelism renumbers its experts ({held} of {declared} are on this rank)")
    held = held or declared
    # LongCat's and Zaya's routers also choose among experts that compute nothing. The real experts never see those ids.
    num_experts = _first_integer(routers, ("num_router_classes", "n_routed_experts")) or held
    top_k = _first_integer([*routers, *block.children(), block, config], ("top_k", *TOP_KS))
    if num_experts is None or top_k is None:
        raise InputError("neither its modules nor its config give the number of experts and the top-k")
    branches = tuple(
        Branch(each, *_routers(each), *(_experts(each) if num_experts == held else (None, (0, ""))), each in images)
        for each in blocks
    )
    hashed = any(getattr(router, "tid2eid", None) is not None for router in routers)
    return MoeLayer(number, outer, branches, num_experts, top_k, hashed)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    if type(module).__name__.endswith("Attention"):  # JetMoE's has experts too, and a shape has one router a layer
        return
    if module._modules.get("experts") is not None or module._modules.keys() & {"router", "router_gate"}:
        yield module
    else:
        for child in module.children():
            yield from _blocks(child)


def _routers(block: nn.Module) -> tuple[tuple[nn.Module, ...], str]:
    """The innermost owners of the choice, so that a checkpoint's or an adapter's wrapper is outside of them."""

    def named(module: nn.Module) -> list[nn.Module]:
        if _ROUTER_CLASS.search(type(module).__name__):
            return [module]
        return [router for child in module.children() for router in named(child)]

    if hasattr(block, _ROUTING_METHOD):
        return (block,), _ROUTING_METHOD
    children = sorted(block.named_children(), key=lambda child: child[0] not in ("gate", "router"))
    return tuple(next(filter(None, (named(child) for _, child in children)), [block])), "forward"


def _experts(block: nn.Module) -> tuple[nn.Module | None, tuple[int, str]]:
    if "down_embed" in block._modules:  # Doge's experts are rows of two embeddings
        return block.get_submodule("down_embed"), (0, "input")
    for module in _within_experts(block):
        parameters = list(inspect.signature(type(module).forward).parameters)
        if len(parameters) > 2 and _IDS_PARAMETER.search(parameters[2]):
            return module, (1, parameters[2])
        if type(module).__name__.endswith("Experts"):  # all before it were wrappers, as LoRA's are
            break
    return None, (0, "")


def _within_experts(block: nn.Module) -> Iterable[nn.Module]:
    experts = block._modules.get("experts")
    return () if experts is None else experts.modules()


def _first_integer(owners: Iterable[object], names: Iterable[str]) -> int | None:
    values = (getattr(owner, name, None) for owner in owners for name in names)
    return next((value for value in values if isinstance(value, int)), None)
