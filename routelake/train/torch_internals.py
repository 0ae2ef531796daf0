"""What replay has to know of PyTorch's insides: whether a checkpoint is what calls it, and how to stay uncompiled."""

import torch

# Compiled code would keep one batch's routing, so torch.compile has to stop at our functions and call out. Unlike
# torch.compiler.disable, this does not load the compiler into every process that only reads batches.
never_compiled = torch._compile._disable_dynamo


def in_backward() -> bool:
    """Whether autograd is running, so that a forward pass now is a checkpoint's recomputation."""
    return bool(torch._C._current_graph_task_id() != -1)


def checkpoint_signs() -> tuple[bool, object]:
    """A reentrant checkpoint runs its function without gradients, and the other kind under a hook of its own."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(True) or (None, None)
    return not torch.is_grad_enabled(), pack if "checkpoint" in getattr(pack, "__module__", "") else None
