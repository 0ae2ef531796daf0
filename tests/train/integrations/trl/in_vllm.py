"""One rank of a job in vLLM's environment: in_vllm.py SETUP MODEL FOLDER [URL]

It keeps the routing that vLLM's own capture returns, which routelake never looks at.
"""

import base64
import importlib
import io
import pickle
import sys
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import peft
import safetensors.torch
import torch
import transformers
import vllm
from trl.generation import vllm_client, vllm_generation

from routelake import InputError
from tests.train.integrations.trl.jobs import Sequence, Witness, make_trainer
from tests.train.integrations.trl.tools import with_tools

ON_GPU = torch.cuda.is_available()
generated = []


def keep(prompt, completion, experts):
    used = np.sort(experts[:, [0, 2, 3]])  # the model's second layer is dense
    generated.append(Sequence(None, "generation", [*prompt, *completion][:-1], used, None, len(prompt)))


class WatchedLLM(vllm.LLM):
    def generate(self, *args, **kwargs):
        outputs = super().generate(*args, **kwargs)
        for output in outputs:
            keep(output.prompt_token_ids, output.outputs[0].token_ids, output.outputs[0].routed_experts)
        return outputs


def watch_replies(post):
    def watched(client, url, **kwargs):
        reply = post(client, url, **kwargs)
        for choice in reply.get("choices", ()):
            prompt = choice.get("prompt_token_ids") or kwargs["json"]["token_ids"]
            keep(prompt, choice["token_ids"], np.load(io.BytesIO(base64.b64decode(choice["routed_experts"]))))
        return reply

    return watched


def weights_by_file(folder):
    """TRL sends a server its weights over NCCL, which takes two GPUs."""

    def update_named_params(client, metadata, weights):
        (path := folder / "weights").mkdir(exist_ok=True)
        safetensors.torch.save_file({name: weight.clone() for name, weight in weights}, path / "model.safetensors")
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
        client.session.post(f"{client.base_url}/collective_rpc", json=call).raise_for_status()

    return update_named_params


def with_empty_images(generate):
    """Images and sampling masks take another route of the server, and on a CPU only this leads there."""
    return lambda self, prompts, images, **options: generate(self, prompts, [[] for _ in prompts], **options)


def refusal(model, folder, config):
    """A trainer whose run is not the server's."""
    try:
        make_trainer(model, folder, settings={"run": "other"}, **config).train()
    except InputError as error:
        return str(error)


def main(setup, model, folder, url=None):
    folder, refused = Path(folder), None
    config = {"use_vllm": True, "vllm_max_model_length": 256, "vllm_gpu_memory_utilization": 0.05}
    config |= {"num_iterations": 2, "gradient_accumulation_steps": 2, "max_steps": 4, "learning_rate": 2e-3}
    config |= {"eval_strategy": "steps", "eval_steps": 4, "per_device_eval_batch_size": 4, "temperature": 0.8}
    arguments = {"eval_dataset": datasets.Dataset.from_dict({"prompt": ["w5 w6", "w7 w8"]})}
    if url:
        config |= {"vllm_mode": "server", "vllm_server_base_url": url}
        vllm_client.VLLMClient._post = watch_replies(vllm_client.VLLMClient._post)
        vllm_client.VLLMClient.init_communicator = lambda *_, **__: None
        vllm_client.VLLMClient.update_named_params = weights_by_file(folder)
    else:
        own = {"enable_return_routed_experts": True, "kv_cache_memory_bytes": 2**27}
        vllm_generation.LLM = partial(
            WatchedLLM, **own, **({} if ON_GPU else {"dtype": "float32", "enforce_eager": True})
        )
        if not ON_GPU:
            importlib.import_module(f"{__package__}.unpacked_weights")
        config |= {"vllm_mode": "colocate", "vllm_enable_sleep_mode": ON_GPU}
    if "tensor_parallel" in setup:
        config |= {"vllm_tensor_parallel_size": 2}
    if "lora" in setup:
        arguments |= {"peft_config": peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_alpha=256)}
    if "other_route" in setup:
        vllm_generation.VLLMGeneration.generate = with_empty_images(vllm_generation.VLLMGeneration.generate)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, eos_token="w0", pad_token="w0")
    arguments |= {"processing_class": tokenizer}
    if "tools" in setup:
        arguments |= with_tools(tokenizer, setattr)
        arguments["eval_dataset"] = arguments["train_dataset"].select([0, 1])
        config |= {"max_completion_length": 24, "generation_kwargs": {"max_tokens": 4}}
    if setup == "server_other_route":
        refused = refusal(model, folder, config | {"arguments": arguments})
    trainer = make_trainer(model, folder, arguments=arguments, **config)
    witness = Witness(trainer.model, trainer)
    trainer.train()
    seen = witness.sequences + generated, trainer.state.log_history, refused
    (folder / f"rank-{trainer.accelerator.process_index}.pickle").write_bytes(pickle.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
