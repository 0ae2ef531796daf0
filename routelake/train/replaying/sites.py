"""The places in a transformers model where replay steps in."""

import re
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import nn

from routelake.lake.shape import ModelShape
from routelake.models.families import can_pack, family_of
from routelake.models.layers import MoeLayer, decoder_layers, moe_layers
from routelake.models.moe import shape_of

_RECURRENT_CLASS = re.compile(r"(GatedDeltaNet|DeltaAttention|Mamba\d?(Mixer|Layer)|ShortConv)$")


@dataclass(frozen=True, eq=False)
class Site:
    """One of the decoder's layers."""

    number: int
    moe: MoeLayer | None
    recurrent: tuple[nn.Module, ...]  # these carry a state from token to token, and know nothing of position ids
    enclosing: tuple[nn.Module, ...]  # the modules from the layer down to its routers and recurrent modules


@dataclass(frozen=True)
class Sites:
    shape: ModelShape
    family: str
    packs: bool  # it can take several sequences in one row
    sites: tuple[Site, ...]
    entrances: tuple[str, ...]  # the names of the modules from the model down to its text decoder
    # What some modules held when the sites were found. Adapters and pipeline stages change that.
    children: tuple[tuple[nn.Module, tuple[nn.Module | None, ...]], ...]


_FOUND: WeakKeyDictionary[nn.Module, Sites] = WeakKeyDictionary()


def find_sites(model: nn.Module) -> Sites:
    """Walking a model's modules takes about as long as replay may add to a step, so the result is kept."""
    known = _FOUND.get(model) if isinstance(model, nn.Module) else None
    if known is not None and all(held == tuple(module._modules.values()) for module, held in known.children):
        return known
    layers, stack = {layer.number: layer for layer in moe_layers(model)}, decoder_layers(model)
    paths = {module: name.split(".") for name, module in model.named_modules()}
    family = family_of(getattr(model.config.get_text_config(), "model_type", None))  # type: ignore[operator, union-attr]
    decoder = model.get_submodule(".".join(paths[stack][:-1]))
    # A model's own code, which comes with its checkpoint, may share nothing but the name with transformers'.
    packs = any(each.__module__.startswith("transformers.models") for each in type(decoder).mro()) and can_pack(family)
    sites = []
    for number, layer in enumerate(stack):
        moe = layers.get(number)
        recurrent = [each for each in layer.modules() if packs and _RECURRENT_CLASS.search(type(each).__name__)]
        routers = [router for branch in moe.branches for router in branch.routers] if moe else []
        names = [name for each in routers + recurrent for name in _prefixes(paths[each])[len(paths[layer]) :]]
        if names:
            sites.append(Site(number, moe, tuple(recurrent), tuple(map(model.get_submodule, dict.fromkeys(names)))))
    watched = [stack, *(module for site in sites for module in site.enclosing)]
    _FOUND[model] = Sites(
        shape_of(model, list(layers.values())),
        family,
        packs,
        tuple(sites),
        tuple(_prefixes(paths[decoder] if decoder is not model else [])),
        tuple((module, tuple(module._modules.values())) for module in watched),
    )
    return _FOUND[model]


def _prefixes(path: list[str]) -> list[str]:
    return [".".join(path[:length]) for length in range(len(path) + 1)]
