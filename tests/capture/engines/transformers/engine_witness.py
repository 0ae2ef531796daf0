"""Watches transformers' continuous batching without the recorder, also under CUDA graphs."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from transformers.generation.continuous_batching import input_outputs, model_runner


@dataclass
class Pass:
    experts: list
    sampled: bool  # this pass's logits gave the next token


class Witness:
    """Adds noise to every router's input, so that no two passes over a token agree, and notes each pass."""

    def __init__(self, model, monkeypatch):
        self.passes = defaultdict(list)  # by (the engine's request id, position)
        self.replays = 0
        self.after_step = lambda: None
        routers = [layer.mlp for layer in model.model.layers if hasattr(layer.mlp, "experts")]
        routers = [getattr(block, "gate", None) or block.router for block in routers]
        seen = torch.zeros((512, len(routers), 2), dtype=torch.int64, device=model.device)
        batch = []

        def keep(layer):
            def hook(module, args, output):
                (ids,) = [value for value in output if not value.is_floating_point()]
                seen[: len(ids), layer] = ids  # queued on the device, so a graph replays it

            return hook

        for layer, router in enumerate(routers):
            router.register_forward_pre_hook(lambda module, args: (args[0] + 2 * torch.randn_like(args[0]),))
            router.register_forward_hook(keep(layer))
        prepare, compute = (
            input_outputs.ContinuousBatchingIOs.prepare_batch_tensors,
            model_runner.ModelRunner.compute_batch,
        )

        def prepare_batch_tensors(io, requests_in_batch, *args, **kwargs):
            batch[:] = [
                (
                    one.state.request_id,
                    one.state.position_offset + index,
                    one.has_new_token and index == one.query_length - 1,
                )
                for one in requests_in_batch
                for index in range(one.query_length)
            ]
            prepare(io, requests_in_batch, *args, **kwargs)

        def compute_batch(runner, *args):
            self.replays += runner.pad_inputs and runner.inputs_and_outputs.get_graph() is not None
            compute(runner, *args)
            if model.device.type == "cuda":
                torch.cuda.synchronize()
            for (request_id, position, sampled), experts in zip(batch, seen[: len(batch)].tolist(), strict=True):
                self.passes[request_id, position].append(Pass(experts, sampled))
            self.after_step()

        monkeypatch.setattr(input_outputs.ContinuousBatchingIOs, "prepare_batch_tensors", prepare_batch_tensors)
        monkeypatch.setattr(model_runner.ModelRunner, "compute_batch", compute_batch)

    def check(self, outputs, routings):
        """Assert every row, and return how many were borrowed from other requests and how many were recomputed."""
        outputs = {output.request_id: output for output in outputs.values()}
        sequences = {name: output.prompt_ids + output.generated_tokens for name, output in outputs.items()}
        borrowed = recomputed = 0
        for (name, tokens), routing in zip(sequences.items(), routings, strict=True):
            assert routing.token_ids.tolist() == tokens
            assert routing.valid.tolist() == [True] * (len(tokens) - 1) + [False]
            assert routing.sampled.sum() == len(outputs[name].generated_tokens)
            for position, row in enumerate(routing.experts[:-1].tolist()):
                own = self.passes[name, position]
                recomputed += len(own) > 1
                if position >= len(outputs[name].prompt_ids) - 1:
                    assert row == [one for one in own if one.sampled][-1].experts, (name, position)
                elif len(own) == 1 and len(self.passes[name, len(outputs[name].prompt_ids) - 1]) == 1:
                    assert row == own[0].experts, (name, position)
                else:
                    borrowed += not own
                    same = [
                        other for other, theirs in sequences.items() if theirs[: position + 1] == tokens[: position + 1]
                    ]
                    assert row in [one.experts for other in same for one in self.passes[other, position]], (
                        name,
                        position,
                    )
        return borrowed, recomputed
