"""Small GRPO jobs, and hooks of the tests' own that see which experts each pass used."""

import re
from collections import defaultdict
from dataclasses import dataclass

import datasets
import numpy as np
import tokenizers
import torch
import transformers
import trl

import routelake
from routelake.trl import GRPOTrainer
from tests.s3_server import free_port
from tests.tiny_models import EOS, PAD, VOCAB_SIZE, tiny_model

PROMPTS = [" ".join(f"w{3 + (7 * n + 3 * word) % 50}" for word in range(2 + n % 4)) for n in range(16)]


def tokenizer():
    vocabulary = {f"w{n}": n for n in range(VOCAB_SIZE)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w2"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token=f"w{PAD}", eos_token=f"w{EOS}")


def save_model(folder, family="qwen3_moe"):
    tiny_model(family).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def even_tokens(completion_ids, **_):
    return [float(np.mean(np.array(ids) % 2 == 0)) for ids in completion_ids]


def make_trainer(model, folder, *, settings=None, arguments=(), trainer=GRPOTrainer, **config):
    defaults = {
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
        "report_to": "none",
        "disable_tqdm": True,
        "save_strategy": "no",
        "logging_steps": 1,
        "max_steps": 2,
        "learning_rate": 0.02,  # large, so that one update changes the routing
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 6,
        "gradient_checkpointing": False,
        "dataloader_pin_memory": False,
    }
    ours = {} if settings is None else {"routelake": settings}
    given = {"reward_funcs": even_tokens, "train_dataset": datasets.Dataset.from_dict({"prompt": PROMPTS})}
    return trainer(model, args=trl.GRPOConfig(str(folder), **defaults | config), **given | dict(arguments) | ours)


def rank_settings(num_ranks):
    """Each rank's environment, as torchrun would set it, on the loopback."""
    group = {"WORLD_SIZE": str(num_ranks), "LOCAL_WORLD_SIZE": str(num_ranks), "GLOO_SOCKET_IFNAME": "lo"}
    group |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(num_ranks)]


def run_of(folder):
    """The run that a trainer makes when it is given no settings."""
    return routelake.Lake(folder / "_routelake").run(folder.name)


def stored_metrics(run_folder):
    """{name: {step: value}}"""
    rows = routelake.connect(run_folder / "_routelake").sql("SELECT name, step, value FROM step_metrics").fetchall()
    metrics = defaultdict(dict)
    for name, step, value in rows:
        metrics[name][step] = value
    return metrics


@dataclass
class Sequence:
    step: int
    kind: str  # "generation", "update", "no gradients" or "evaluation"
    tokens: list
    used: np.ndarray  # [N, L, K], sorted: what the experts were called with
    own: np.ndarray  # what the routers' weights choose for the same hidden states
    prompt_tokens: int  # of a generation


class Witness:
    """Every sequence that goes through a model, without its padding. Generation's steps are joined."""

    def __init__(self, model, trainer):
        self.sequences, self.recomputed = [], 0
        self._trainer, self._layers, self._last = trainer, {}, {}
        for name, module in model.named_modules():
            if match := re.search(r"layers\.(\d+)\.(mlp|block_sparse_moe)\.experts$", name):
                block = model.get_submodule(name.rpartition(".")[0])
                module.register_forward_pre_hook(
                    self._hook(int(match[1]), getattr(block, "gate", None) or block.router)
                )
            elif re.search(r"(^|\.)layers$", name):
                decoder = model.get_submodule(name.rpartition(".")[0])
                decoder.register_forward_hook(self._after, with_kwargs=True)

    def of(self, kind):
        return of_kind(self.sequences, kind)

    def _hook(self, layer, router):
        def hook(module, args):
            hidden, ids = args[0].detach(), args[1].sort().values
            if torch._C._current_graph_task_id() != -1:
                assert torch.equal(ids, self._last[layer][0]), "a checkpoint recomputed with other experts"
                self.recomputed += 1
                return
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x), torch.no_grad():
                weight = getattr(router, "base_layer", router).weight
                own = (hidden.to(weight.dtype) @ weight.T).topk(ids.shape[1]).indices.sort().values
            self._layers[layer] = ids, own

        return hook

    def _after(self, decoder, args, kwargs, output):
        tokens, mask = kwargs["input_ids"], kwargs.get("attention_mask")
        self._last, self._layers = self._layers, {}
        used, own = (
            torch.stack(each, 1).unflatten(0, tokens.shape).cpu().numpy()
            for each in zip(*self._last.values(), strict=True)
        )
        if kwargs.get("use_cache") and tokens.shape[1] == 1:  # no prompt is so short
            for row, sequence in enumerate(self.sequences[-len(tokens) :]):
                if tokens[row] == EOS:
                    self._ended.add(row)
                if row in self._ended:
                    continue
                sequence.tokens += tokens[row].tolist()
                sequence.used = np.concatenate([sequence.used, used[row]])
                sequence.own = np.concatenate([sequence.own, own[row]])
            return
        self._ended = set()
        kind = "generation" if kwargs.get("use_cache") else "update" if torch.is_grad_enabled() else "no gradients"
        kind = kind if self._trainer.model.training else "evaluation"
        for row, real in enumerate((torch.ones_like(tokens) if mask is None else mask).bool().cpu().numpy()):
            step = self._trainer.state.global_step + 1
            self.sequences.append(
                Sequence(step, kind, tokens[row, real].tolist(), used[row, real], own[row, real], real.sum())
            )


def of_kind(sequences, *kinds):
    return [sequence for sequence in sequences if sequence.kind in kinds]


def assert_replayed(trained, generated):
    """Each trained sequence used the experts with which a rollout of the same tokens was sampled, turn by turn."""

    def first_prompt(sequence):
        prompts = (turn.tokens[: turn.prompt_tokens] for turn in generated)
        return min(len(prompt) for prompt in prompts if prompt == sequence.tokens[: len(prompt)])

    def follows(sequence, start):
        """From `start` on. A turn answers for the positions that no earlier turn ran."""
        length = len(sequence.tokens) - 1
        return start >= length or any(
            (start < turn.prompt_tokens if start else turn.prompt_tokens <= first_prompt(sequence))
            and turn.tokens[:stop] == sequence.tokens[:stop]
            and np.array_equal(turn.used[start:stop], sequence.used[start:stop])
            and follows(sequence, stop)
            for turn in generated
            if (stop := min(len(turn.tokens), length)) > start
        )

    assert trained
    for sequence in trained:
        assert follows(sequence, 0), sequence


def routed_natively(sequences):
    assert sequences
    return all(np.array_equal(sequence.used, sequence.own) for sequence in sequences)
