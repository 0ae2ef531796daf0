"""Independent views of a job: vLLM's own capture of routing, and hooks on the inputs of the trainer's experts.

Every process of a job imports it, and appends pickles to a file of its own in the folder ROUTELAKE_WITNESS.
"""

import os
import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from routelake.plugins.verl import AfterImport


def note(kind, **fields):
    with open(Path(os.environ["ROUTELAKE_WITNESS"]) / f"{kind}-{os.getpid()}.pickle", "ab") as file:
        pickle.dump(fields, file)


def take(kind):
    """This process's notes since the last call."""
    folder = Path(os.environ["ROUTELAKE_WITNESS"])
    [notes] = read(folder, kind, os.getpid())
    (folder / f"{kind}-{os.getpid()}.pickle").unlink()
    return notes


def read(folder, kind, process="*"):
    """Each process's notes, in order."""
    processes = []
    for path in sorted(Path(folder).glob(f"{kind}-{process}.pickle")):
        with open(path, "rb") as file:
            processes.append([])
            while file.peek():
                processes[-1].append(pickle.load(file))
    return processes


def joined(ranks):
    """The notes of a sequence-parallel group, as if one process had run the whole rows."""
    axes = {"input_ids": 1, "position_ids": 1, "ids": 0, "native": 0}
    return [
        parts[0] | {key: np.concatenate([part[key] for part in parts], axis) for key, axis in axes.items()}
        for parts in zip(*ranks, strict=True)
    ]


def routed(note):
    """For each token of a layer's pass: its sequence up to and with it, its experts, and whether those are the best."""
    mask = np.ones_like(note["input_ids"]) if note["mask"] is None else note["mask"]
    columns = note["input_ids"].flatten().tolist(), note["position_ids"].flat, mask.flat, note["ids"], note["native"]
    prefix = ()
    for token, position, real, ids, native in zip(*columns, strict=True):
        prefix = (*prefix, token) if position else (token,)
        if real:
            yield prefix, ids, native


def compare(notes, expected, layers=(0, 2, 3)):
    """A token whose prefix has `expected` rows must have got one of them, and any other its router's own choice.

    A sequence's last token predicts nothing, so it may have got either, and is not counted.
    """
    counts = SimpleNamespace(forced=0, changed=0, native=0)
    for note in notes:
        tokens = list(routed(note))
        for (prefix, ids, native), (following, _, _) in zip(tokens, [*tokens[1:], ((), 0, 0)], strict=True):
            if following[:-1] != prefix:
                continue
            if prefix in expected:
                choices = [row[layers.index(note["layer"])].tolist() for row in expected[prefix]]
                assert ids.tolist() in choices, (prefix, note["layer"])
                counts.forced += 1
                counts.changed += not native
            else:
                assert native, (prefix, note["layer"])
                counts.native += any(prefix)  # verl's padding samples are all EOS, which is 0
    return counts


def watch_engine(module):
    generate = module.AsyncLLM.generate

    async def watched(engine, *args, **kwargs):
        async for output in generate(engine, *args, **kwargs):
            if output.finished and output.outputs and output.outputs[0].token_ids:
                reply = output.outputs[0]
                prompt = list(output.prompt_token_ids)
                note("reply", prompt=prompt, tokens=prompt + list(reply.token_ids), experts=reply.routed_experts)
            yield output

    module.AsyncLLM.generate = watched


def watch_model(model, name):
    """Notes each forward pass, and each recomputation of a layer: the ids that the experts got, and the best K."""
    now = {}

    def begin(module, args, kwargs):
        inputs = {key: kwargs[key].numpy().copy() for key in ("input_ids", "position_ids")}
        mask = kwargs.get("attention_mask")
        now.update(inputs, mask=None if mask is None else mask.numpy().copy(), training=module.training)
        now.update(forward=now.get("forward", -1) + 1, seen=set())

    def scored(module, args, output):
        now["logits"] = output[0].detach().float()

    def dispatched(layer):
        def hook(module, args):
            ids = args[1].numpy().copy()
            logits = now["logits"]
            # With ties, any K of the best scores are the router's own choice.
            native = (logits.gather(1, args[1]).min(1).values >= logits.topk(ids.shape[1]).values[:, -1]).numpy()
            fields = {key: now[key] for key in ("input_ids", "position_ids", "mask", "training", "forward")}
            note("layer", model=name, layer=layer, ids=ids, native=native, again=layer in now["seen"], **fields)
            now["seen"].add(layer)

        return hook

    model.model.register_forward_pre_hook(begin, with_kwargs=True)
    for path, module in model.named_modules():
        if match := re.fullmatch(r"model\.layers\.(\d+)\.mlp\.experts", path):
            module.register_forward_pre_hook(dispatched(int(match[1])))
            model.get_submodule(path.removesuffix("experts") + "gate").register_forward_hook(scored)


def watch_trainer(module):
    build = module.FSDPEngine._build_module

    def watched(engine):
        model = build(engine)
        watch_model(model, "reference" if engine.engine_config.forward_only else "actor")
        return model

    module.FSDPEngine._build_module = watched


AfterImport("vllm.v1.engine.async_llm", watch_engine)
AfterImport("verl.workers.engine.fsdp.transformer_impl", watch_trainer)
