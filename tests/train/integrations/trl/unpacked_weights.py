"""vLLM on a CPU packs its weights once, and cannot take new ones. Importing this gives it plain matrix products."""

import torch
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts


class Extension:
    """For `--worker-extension-cls`, so that a server's worker imports this module."""


def apply(self, *, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
    output.zero_()
    for expert in topk_ids.unique().tolist():
        tokens, slots = (topk_ids == expert).nonzero(as_tuple=True)
        gate, up = (hidden_states[tokens] @ w1[expert].T).chunk(2, 1)
        output[tokens] += (torch.nn.functional.silu(gate) * up) @ w2[expert].T * topk_weights[tokens, slots, None]


utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(layer, "cpu_linear", torch.nn.functional.linear)
CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None
CPUUnquantizedExperts.apply = apply
