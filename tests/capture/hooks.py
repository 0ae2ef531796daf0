"""An independent view of a model's routing: hooks on the routers' outputs, which the recorder never looks at."""

import re
from contextlib import contextmanager

import torch


@contextmanager
def router_outputs(model):
    """Yields a list that gains, at every forward pass, a dict of layer number to ids [tokens, K]."""
    passes, handles = [], []

    def watch(layer):
        def hook(module, args, output):
            (ids,) = [value for value in output if isinstance(value, torch.Tensor) and not value.is_floating_point()]
            if not passes or layer in passes[-1]:
                passes.append({})
            passes[-1][layer] = ids.clone()

        return hook

    for name, module in model.named_modules():
        if match := re.fullmatch(r"model\.layers\.(\d+)\.(mlp|block_sparse_moe)\.(gate|router)", name):
            handles.append(module.register_forward_hook(watch(int(match[1]))))
    try:
        yield passes
    finally:
        for handle in handles:
            handle.remove()


def stacked(one_pass):
    """[tokens, L, K]"""
    return torch.stack([one_pass[layer] for layer in sorted(one_pass)], 1).cpu()
