"""The ways in which `engines.py` runs verl's FSDP engine: options of the model, of the engine, and of routelake."""

_PADDED = {"use_remove_padding": False, "override_config": {"attn_implementation": "sdpa"}}
_FIXED_SIZES = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2, "infer_micro_batch_size_per_gpu": 4}
_SEQUENCE_PARALLEL = {"ulysses_sequence_parallel_size": 2}

SETUPS = {
    "fsdp": ({}, {}, {}),
    "fsdp2": ({}, {"strategy": "fsdp2"}, {}),
    "padded": (_PADDED | {"enable_gradient_checkpointing": False}, _FIXED_SIZES, {}),
    "sequence_parallel": ({}, _SEQUENCE_PARALLEL, {}),
    "buckets": ({}, _SEQUENCE_PARALLEL | {"strategy": "fsdp2", "pad_to_length": True, "pad_to_length_bucket": 7}, {}),
    "lora": ({"lora_rank": 4, "target_modules": ["q_proj", "v_proj"]}, {}, {}),
    "bypass": ({}, {}, {}),
    "measure": ({}, {}, {"mode": "measure"}),
    "stop": ({}, {}, {"missing": "stop"}),
    "activation_offload": ({"enable_activation_offload": True}, {}, {}),
    # Last, since verl changes the model's class for good.
    "fused_kernels": ({"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "torch"}}, {}, {}),
}
